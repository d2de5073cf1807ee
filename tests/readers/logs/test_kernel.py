import pytest
from support.logs import XID_79, oom_kill, write

from rankwatch.detectors.hardware.gpu_fault import HARDWARE_XIDS
from rankwatch.readers.analysis import analyze

PREFIXES = {
    "[  812.345678] ": (),
    "[Sun Mar  1 10:00:00 2026] ": (),
    "kern  :warn  : 2026-03-01T10:00:00,123456+00:00 ": (),
    "4,812,812345678,-;": (),
    "Mar 01 10:00:00 gpu-7 kernel: ": ("gpu-7",),
    "2026-03-01T10:00:00+0000 gpu-7 kernel: [  812.345678] ": ("gpu-7",),
    "gpu-7: [  812.345678] ": ("gpu-7",),
}


def xid(number, text="pid=7, name=python, Ch 00000008"):
    return f"[ 5.000000] NVRM: Xid (PCI:0000:3b:00): {number}, {text}"


def found(tmp_path, lines):
    return [(each.kind.value, each.cause) for each in analyze(write(tmp_path / "dmesg", lines)).findings]


@pytest.mark.parametrize(("prefix", "nodes"), PREFIXES.items())
def test_every_prefix(tmp_path, prefix, nodes):
    quiet = [f"{prefix}eth0: link up", f"{prefix}usb 1-1: new device"]
    assert found(tmp_path, quiet) == []
    [finding] = analyze(write(tmp_path / "dmesg", [*quiet, prefix + XID_79, prefix + XID_79])).findings
    assert (finding.kind.value, finding.cause, finding.nodes) == ("gpu_fault", "xid", nodes)
    assert "0000:3b:00" in finding.summary and "2 times" in finding.summary


def test_the_hardware_xids_are_the_live_detectors(tmp_path):
    [finding] = analyze(write(tmp_path / "dmesg", map(xid, range(1, 170)))).findings
    assert set(finding.evidence["gpus"][0]["xids"]) == set(HARDWARE_XIDS)


def test_a_programs_xids_are_a_note(tmp_path):
    analysis = analyze(write(tmp_path / "dmesg", [xid(13), xid(13), xid(43)]))
    assert analysis.findings == []
    assert "bug in the program: 2 of Xid 13" in analysis.notes[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (xid(149, "NETIR Fatal XC0 i0 Link 02"), [("gpu_fault", "xid")]),
        (xid(145, "RLW Nonfatal XC0 i0 Link 02"), []),
        (
            xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"),
            [("gpu_fault", "recovery")],
        ),
        (xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"), []),
        ("nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 3", [("gpu_fault", "xid")]),
        ("nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 79, Non-fatal, Link 3", []),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", [("gpu_fault", "lost")]),
        (oom_kill(7), [("rank_lost", "oom")]),
        (oom_kill(7, "chrome"), []),
    ],
)
def test_a_line(tmp_path, line, expected):
    assert found(tmp_path, [line]) == expected


def test_each_node_has_one_finding(tmp_path):
    lines = [f"Mar 01 10:00:00 {host} kernel: {xid(number)}" for host in ("a1", "b1") for number in (48, 79)]
    assert [each.nodes for each in analyze(write(tmp_path / "syslog", lines)).findings] == [("a1",), ("b1",)]


@pytest.mark.parametrize(
    "form",
    [
        "0: [  812.345678] {}",
        "[pod/debug-0/shell] [  812.345678] {}",
        "    [  812.345678] {}",
        "\x1b[32m[  812.345678] \x1b[0m{}",
    ],
)
def test_a_kernel_log_that_came_through_a_launcher_or_a_terminal(tmp_path, form):
    quiet = [form.format("eth0: link up"), form.format("usb 1-1: new device")]
    assert found(tmp_path, quiet) == []
    coloured = XID_79.replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m")  # As `dmesg --color=always` prints it.
    assert found(tmp_path, [*quiet, form.format(coloured)]) == [("gpu_fault", "xid")]
