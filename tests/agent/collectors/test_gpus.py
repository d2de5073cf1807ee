"""Through the real binding, which loads its library once, so each watch runs in a process of its own."""

import os
import subprocess
import sys
from contextlib import ExitStack

import msgspec
import pytest
from msgspec.structs import replace
from support import nvml
from support.jobs import python_path, wait_for
from support.metrics import Metrics
from support.reports import node, rank

from rankwatch.agent.collectors.gpus import CardHistory, Cards
from rankwatch.schema.report import GpuReading
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.views.metrics import render

SERVE = """
import sys, msgspec
from rankwatch.agent.collectors import gpus
gpus.STALE_SECONDS, gpus.READ_EVERY_SECONDS = {stale}, 0.11
watch = gpus.GpuWatch()
for _ in sys.stdin:
    print(msgspec.json.encode(watch.latest()).decode(), flush=True)
"""


@pytest.fixture
def watch(nvml_library, tmp_path):
    """Starts a watch, and gives a function that plays other cards and waits until a condition holds."""

    def start(cards, driver="new", stale=60, **variables):
        env = os.environ | nvml.play(nvml_library, tmp_path / "gpus", cards, driver) | {"PYTHONPATH": python_path()}
        command = [sys.executable, "-c", SERVE.format(stale=stale)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = stack.enter_context(subprocess.Popen(command, env=env | variables, **pipes))

        def until(condition, cards=cards):
            def look():
                process.stdin.write(b"\n")
                found = msgspec.json.decode(process.stdout.readline(), type=Cards)
                return len(found.readings) == len(cards) and condition(found) and found

            nvml.play(nvml_library, tmp_path / "gpus", cards, driver)
            return wait_for(look, "the readings")

        return until

    with ExitStack() as stack:
        yield start


def all_read(cards):
    return all(reading.power_watts for reading in cards.readings)


def series(reading):
    job = Job(Settings())
    job.apply(node(rank(0, 1, gpu=reading.index), gpus=(reading,)), 0.0)
    return {
        (s.name.removeprefix("rankwatch_gpu_"), *(s.labels[k] for k in s.labels.keys() - SERIES_LABELS)): s.value
        for s in Metrics(render(job, [], run="run", wall_time=0.0).decode()).samples
        if s.name.startswith("rankwatch_gpu_")
    }


def names(reading):
    return {name for name, *_ in series(reading)}


SERIES_LABELS = {"run", "node", "gpu", "uuid", "rank"}
GPM = {"sm_active_ratio", "tensor_active_ratio"}
WORN = {"ecc_corrected": 7, "ecc_uncorrected": 1, "rows_correctable": 3, "rows_uncorrectable": 2}
H100 = {
    ("utilization_ratio",): 0.97,
    ("memory_used_bytes",): 19818 * nvml.MIB,
    ("memory_limit_bytes",): 81559 * nvml.MIB,
    ("power_watts",): 629.45,
    ("power_limit_watts",): 700,
    ("energy_joules_total",): 5_400_000.25,
    ("temperature_celsius",): 59,
    ("sm_clock_hertz",): 1.98e9,
    ("sm_active_ratio",): 0.875,
    ("tensor_active_ratio",): 0.5,
    ("clock_event_active", "idle"): 0,
    ("clock_event_active", "applications_clocks"): 0,
    ("clock_event_active", "power_cap"): 1,
    ("clock_event_active", "hardware_slowdown"): 0,
    ("clock_event_active", "sync_boost"): 0,
    ("clock_event_active", "software_thermal"): 0,
    ("clock_event_active", "hardware_thermal"): 0,
    ("clock_event_active", "power_brake"): 0,
    ("ecc_errors_total", "corrected"): 7,
    ("ecc_errors_total", "uncorrected"): 1,
    ("remapped_rows", "correctable"): 3,
    ("remapped_rows", "uncorrectable"): 2,
    ("pcie_link_generation",): 5,
    ("pcie_link_width",): 16,
    ("pcie_replays_total",): 9,
    ("nvlink_sent_bytes_total",): 9_000_000_000 * 1024,
    ("nvlink_received_bytes_total",): 8_000_000_000 * 1024,
}


def test_series_are_in_base_units_and_what_a_card_lacks_has_none(watch):
    cards = [
        nvml.h100(0, clock_reasons=0x4, pids="11327 11328", **WORN),
        nvml.h100_under_mig(1, instance=9),
        nvml.rtx4080(2),
        nvml.h100(3, total_bytes=None, clock_reasons="error 999", energy_mj="error 4", tensor_active_percent="nan"),
    ]
    found = watch(cards)(lambda c: all_read(c) and c.readings[0].sm_active_ratio and c.readings[3].sm_active_ratio)
    whole, mig, consumer, odd = found.readings
    assert series(whole) == H100
    assert (whole.driver, whole.pids, whole.memory_driver_bytes) == ("590.48.01", (11327, 11328), 479 * nvml.MIB)
    assert names(whole) - names(mig) == {"utilization_ratio", "remapped_rows", *GPM}
    nvlink = {"nvlink_sent_bytes_total", "nvlink_received_bytes_total"}
    assert names(whole) - names(consumer) == {"ecc_errors_total", "remapped_rows", *nvlink, *GPM}
    memory = {"memory_used_bytes", "memory_limit_bytes"}
    assert names(whole) - names(odd) == {"clock_event_active", "energy_joules_total", "tensor_active_ratio", *memory}
    assert [(r.mig, r.lost) for r in found.readings] == [(False, False), (True, False), (False, False), (False, False)]
    asked = [nvml.uuid(9), nvml.uuid(0), f"GPU-{nvml.uuid(1)}", "1", "4", nvml.uuid(5), None]
    assert [found.index_of(gpu) for gpu in asked] == [1, 0, 1, 1, None, None, None]


def test_two_agents_on_a_node_do_not_double_a_counter():
    job, card = Job(Settings()), GpuReading(index=0, uuid="", energy_joules=5.0)
    for number in (0, 1):
        job.apply(replace(node(rank(number, 2), gpus=(card,)), agent=str(number)), 0.0)
    assert Metrics(render(job, [], run="run", wall_time=0.0).decode()).get("gpu_energy_joules_total") == 5


def test_an_old_driver_gives_what_it_has(watch):
    (reading,) = watch([nvml.h100(0, clock_reasons=0x4, **WORN)], "old")(all_read).readings
    expected = {key: value for key, value in H100.items() if key[0] not in {"remapped_rows", *GPM}}
    assert series(reading) == expected | {("memory_used_bytes",): (19818 + 479) * nvml.MIB}


def test_ailments_show_as_they_come(watch):
    until = watch([nvml.h100(0, **WORN), nvml.h100(1, clock_reasons=0x4), nvml.h100(2)])
    assert [(r.new_uncorrected_errors, r.slowed_by, r.xids) for r in until(all_read).readings] == [(0, (), ())] * 3
    ailing = [
        nvml.h100(0, ecc_uncorrected=3, xids="13 48 13"),
        nvml.h100(1, clock_reasons=0x4 | 0x20),
        nvml.h100(2, lost=1, xids="79"),
    ]

    def all_show(cards):
        worn, hot, lost = cards.readings
        errors = (worn.new_uncorrected_errors, worn.xids) == (2, ((13, 2), (48, 1)))
        return errors and hot.slowed_seconds and lost.xids and lost.lost and len(series(lost)) == 1

    found = until(all_show, ailing)
    assert [reading.slowed_by for reading in found.readings] == [(), ("heat",), ()]
    assert series(found.readings[2]) == {("xid_errors_total", "79"): 1}
    assert found.index_of(nvml.uuid(2)) == 2


def test_no_driver(watch):
    assert watch([], NVML_STAND_IN="/nonexistent")(lambda cards: cards.problem).problem == "there is no NVIDIA driver"


def test_a_call_that_hangs_stops_neither_other_cards_nor_its_own_xids(watch):
    stuck = nvml.h100(0, power_mw="hang", xids="119")
    until = watch([stuck, nvml.h100(1)], stale=0.5)
    until(lambda cards: cards.readings[0].silent_seconds and cards.readings[0].xids)
    found = until(lambda cards: cards.readings[1].temperature_celsius == 70, [stuck, nvml.h100(1, celsius=70)])
    assert (series(found.readings[0]), found.problem) == ({("xid_errors_total", "119"): 1}, None)
    assert (
        until(lambda cards: cards.problem, [stuck, nvml.h100(1, celsius="hang")]).problem
        == "NVML has stopped answering"
    )


def slowed_seconds(pattern):
    history, card = CardHistory(), GpuReading(index=0, uuid="")
    events = {"x": ("hardware_slowdown",), ".": ("power_cap",)}
    return [history.extend(replace(card, clock_events=events[c]), at).slowed_seconds for at, c in enumerate(pattern)]


def test_a_slowdown_that_comes_and_goes_is_one_and_a_blip_is_none():
    assert slowed_seconds("x." * 15)[-1] == 25
    assert not any(slowed_seconds("x......." * 5))
    assert slowed_seconds("x" * 20 + "." * 8)[-1] == 0


@pytest.mark.parametrize(("driver", "actions"), [("new", ["none", "reset", "reboot", None]), ("old", [None] * 4)])
def test_the_drivers_recovery_action(watch, driver, actions):
    cards = [nvml.h100(index, recovery_action=code) for index, code in enumerate((0, 1, 2, None))]
    assert [reading.recovery_action for reading in watch(cards, driver)(all_read).readings] == actions
