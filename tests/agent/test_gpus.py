"""Through the real binding, which loads its library once, so each reading is made in a process of its own."""

import json
import os
import subprocess
import sys

import pytest
from support import nvml
from support.jobs import python_path

from rankwatch.agent.gpus import Cards

READ = """
import time, msgspec
from rankwatch.agent import gpus
gpus.STALE_SECONDS = {stale}
watch = gpus.GpuWatch()
while not (watch.latest().readings or watch.latest().problem):
    time.sleep(0.01)
print(msgspec.json.encode(watch.latest()).decode())
"""


@pytest.fixture
def read(nvml_library, tmp_path):
    def run(cards, driver="new", stale=60, **variables):
        env = os.environ | nvml.play(nvml_library, tmp_path / "gpus", cards, driver) | {"PYTHONPATH": python_path()}
        command = [sys.executable, "-c", READ.format(stale=stale)]
        return json.loads(subprocess.check_output(command, env=env | variables, timeout=60))

    return run


@pytest.mark.parametrize(("driver", "used_mib"), [("new", 19818), ("old", 19818 + 479)])
def test_readings_are_in_base_units(read, driver, used_mib):
    assert read([nvml.h100(0), nvml.h100(1)], driver)["readings"][1] == {
        "index": 1,
        "uuid": f"GPU-{nvml.uuid(1)}",
        "name": "NVIDIA H100 80GB HBM3",
        "utilization_ratio": 0.97,
        "memory_used_bytes": used_mib * nvml.MIB,
        "memory_total_bytes": 81559 * nvml.MIB,
        "power_watts": 629.45,
        "temperature_celsius": 60.0,
        "sm_clock_hertz": 1.98e9,
        "slowed_by": [],
    }


def test_what_a_card_lacks_is_unknown_and_mig_maps_to_its_parent(read):
    mig = nvml.h100(1, utilization_percent=None, total_bytes=None, mig_uuid=f"MIG-{nvml.uuid(9)}")
    found = read([nvml.h100(0), mig])
    reading = found["readings"][1]
    assert (reading["utilization_ratio"], reading["memory_used_bytes"], reading["power_watts"]) == (None, None, 629.45)
    cards = Cards(indices=found["indices"])
    asked = [nvml.uuid(9), nvml.uuid(0), f"GPU-{nvml.uuid(1)}", "1", "2", nvml.uuid(5), None]
    assert [cards.index_of(gpu) for gpu in asked] == [1, 0, 1, 1, None, None, None]


@pytest.mark.parametrize("driver", ["new", "old"])
def test_heat_slows_a_clock_and_the_power_cap_is_routine(read, driver):
    readings = read([nvml.h100(0, clock_reasons=0x4), nvml.h100(1, clock_reasons=0x4 | 0x20)], driver)["readings"]
    assert [reading["slowed_by"] for reading in readings] == [[], ["heat"]]


def test_no_driver(read):
    assert read([], NVML_STAND_IN="/nonexistent")["problem"] == "there is no NVIDIA driver"


def test_a_call_that_hangs_stops_nothing_else(read):
    assert read([nvml.h100(0, power_mw="hang")], stale=0.2)["problem"] == "NVML has stopped answering"
