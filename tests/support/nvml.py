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
    } | changes


def play(library, path, cards, driver="new"):
    """Write the cards' answers, and return the variables under which a process gets them."""
    rows = [(index, *item) for index, card in enumerate(cards) for item in card.items() if item[1] is not None]
    path.with_suffix(".draft").write_text("".join(f"{index} {name} {value}\n" for index, name, value in rows))
    path.with_suffix(".draft").replace(path)
    return {"LD_LIBRARY_PATH": str(library / driver), "NVML_STAND_IN": str(path)}
