"""Builds and scripts the stand-in for NVIDIA's management library."""

import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from support.jobs import need

MIB = 1024 * 1024


def build(folder):
    compiler = need("cc", "gcc")
    try:
        header = next(file for file in metadata.files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvml.h: pip install nvidia-nvml-dev")
    source = Path(__file__).with_name("nvml_stand_in.c")
    for driver, flags in {"new": [], "old": ["-DOLD_DRIVER"]}.items():
        (folder / driver).mkdir()
        library = folder / driver / "libnvidia-ml.so.1"
        options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{Path(header).parent}", *flags]
        subprocess.run([compiler, *options, source, "-o", library], check=True)
    return folder


def uuid(index):
    """As torch gives it, without NVML's prefix."""
    return f"{index + 1:08x}-aaaa-bbbb-cccc-0123456789ab"


def h100(index, **changes):
    """An H100 under load. A field that is None is one that the card doesn't support."""
    return {
        "uuid": f"GPU-{uuid(index)}",
        "name": "NVIDIA H100 80GB HBM3",
        "utilization_percent": 97,
        "total_bytes": 81559 * MIB,
        "used_bytes": 19818 * MIB,
        "reserved_bytes": 479 * MIB,
        "power_mw": 629450,
        "celsius": 59 + index,
        "sm_mhz": 1980,
        "max_sm_mhz": 1980,
        "driver": "590.48.01",
        "clock_reasons": 0,
        "recovery_action": 0,
        "power_limit_mw": 700000,
        "energy_mj": 5_400_000_250,
        "ecc_corrected": 0,
        "ecc_uncorrected": 0,
        "rows_correctable": 0,
        "rows_uncorrectable": 0,
        "pcie_generation": 5,
        "pcie_width": 16,
        "pcie_replays": 9,
        "nvlink_sent_kib": 9_000_000_000,
        "nvlink_received_kib": 8_000_000_000,
        "sm_active_percent": 87.5,
        "tensor_active_percent": 50.0,
    } | changes


def h100_under_mig(index, instance, **changes):
    lacks = dict.fromkeys(("utilization_percent", "rows_correctable", "sm_active_percent"))
    return h100(index, mig_uuid=f"MIG-{uuid(instance)}", **lacks | changes)


def rtx4080(index, **changes):
    """It has no ECC, no row remapping, no NVLink and no GPM."""
    lacks = ("ecc_corrected", "ecc_uncorrected", "rows_correctable", "nvlink_sent_kib", "nvlink_received_kib")
    own = {
        "name": "NVIDIA GeForce RTX 4080 SUPER",
        "total_bytes": 16376 * MIB,
        "used_bytes": 1474 * MIB,
        "reserved_bytes": 434 * MIB,
        "power_mw": 290000,
        "power_limit_mw": 320000,
        "sm_mhz": 2805,
        "max_sm_mhz": 3165,
        "pcie_generation": 4,
        "sm_active_percent": None,
    }
    return h100(index, **dict.fromkeys(lacks) | own | changes)


def idle(index):
    return h100(index, utilization_percent=0, used_bytes=4 * MIB, clock_reasons=0x1, power_mw=71000, sm_mhz=345)


def play(library, path, cards, driver="new"):
    """Write the cards' answers, and return the variables under which a process gets them."""
    rows = [(index, *item) for index, card in enumerate(cards) for item in card.items() if item[1] is not None]
    path.with_suffix(".draft").write_text("".join(f"{index} {name} {value}\n" for index, name, value in rows))
    path.with_suffix(".draft").replace(path)
    return {"LD_LIBRARY_PATH": str(library / driver), "NVML_STAND_IN": str(path)}
