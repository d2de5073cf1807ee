"""Parses the kernel's lines, from dmesg, journalctl, syslog or /dev/kmsg: GPU errors and out-of-memory kills."""

import re

from rankwatch.schema.logs import GpuError, Log, OomKill

HINT = re.compile(r"Xid \(|NVRM|Killed process")  # Every message here has one of these.
MAX_RECORDS = 256  # Of each sort, for one file. A node has a few GPUs, and each has a few kinds of error.

# How each tool starts a kernel's line.
_KERNEL_LINE = re.compile(
    r"(?:<\d{1,3}>)?\[ {0,8}\d{1,9}\.\d{6}\] "  # dmesg
    r"|\[\w{3} \w{3} {1,2}\d\d? \d\d:\d\d:\d\d \d{4}\] "  # dmesg -T
    r"|\[(?:\w{3} ?\d\d? \d\d:\d\d| {0,4}\+\d{1,6}\.\d{6})\] "  # dmesg -H
    r"|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{6}[+-]\d"  # dmesg --time-format iso
    r"|kern {0,4}:\w{1,6} {0,4}: "  # dmesg -x
    r"|\d{1,3},\d{1,12},\d{1,18},[-c+][^;]{0,40};"  # /dev/kmsg
    r"|.{0,100}? kernel: "  # journalctl and syslog
    r"|NVRM: |Linux version \d|pci [0-9a-f]{4}:[0-9a-f]{2}:"  # dmesg -t, which has no prefix
)
_HOST = re.compile(r"\d (?:[+-]\d{4} )?([A-Za-z][\w.-]{0,252}) kernel: |[Z\]] ([A-Za-z][\w.-]{0,252}) kernel: ")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d|[A-Z][a-z]{2} {1,2}\d\d? \d\d:\d\d:\d\d(?: \d{4}(?=\]))?")
_LABEL = re.compile(r"([a-z][a-z0-9.-]{0,63}): (?:\[|kern)")  # From pdsh or clush.
_PCI = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_XID = re.compile(rf"(NVRM: |S)Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (\d{{1,6}}),(.*)")
_FATAL = re.compile(r"(?<![-\w])Fatal\b|to 0x\w{1,8} \((?:GPU Reset|Node Reboot|OS Reboot)")
_OFF_THE_BUS = re.compile(rf"NVRM: GPU (?:at )?(?:PCI:)?{_PCI}.{{0,20}} has fallen off the bus")
_UUID = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}: (GPU-[0-9a-f-]{{36}})")
_OOM_KILL = re.compile(r"Killed process (\d{1,9}) \((.{1,32}?)\)(?:.{0,80}?anon-rss:(\d{1,15})kB)?")


def is_kernel_line(text: str, without_prefixes: str) -> bool:
    """Whether a line starts as the kernel's do, with or without the prefixes that `split_line` takes off.

    Both are tried, since some of the kernel's own timestamps look like a launcher's.
    """
    label = _LABEL.match(text)
    return bool(
        _KERNEL_LINE.match(text, label.end(1) + 2 if label else 0) or _KERNEL_LINE.match(without_prefixes.lstrip())
    )


def parse(text: str, log: Log) -> bool:
    """Adds what the line says to the log's records, and returns whether it said anything."""
    named = _HOST.search(text, 0, 400) or _LABEL.match(text)
    host = named[named.lastindex or 1] if named else None
    if match := _XID.search(text):
        error = GpuError(host, match[2].lower(), int(match[3]), bool(_FATAL.search(match[4])), match[1] == "S")
        _count(log, error, text[: match.start()])
    elif match := _OFF_THE_BUS.search(text):
        _count(log, GpuError(host, match[1].lower(), None, is_fatal=True), text[: match.start()])
    elif match := _UUID.search(text):
        if len(log.gpu_uuids) < MAX_RECORDS:
            log.gpu_uuids[f"{host} {match[1].lower()}"] = match[2]
    elif (match := _OOM_KILL.search(text)) and ("total-vm" in text or "ut of memory" in text):
        resident_bytes = int(match[3]) * 1024 if match[3] else None
        log.oom_kills.append(OomKill(host, int(match[1]), match[2], resident_bytes, "cgroup" in text))
        del log.oom_kills[:-MAX_RECORDS]
    else:
        return False
    return True


def _count(log: Log, error: GpuError, prefix: str) -> None:
    if error in log.gpu_errors or len(log.gpu_errors) < MAX_RECORDS * 64:  # A cluster's syslog has many nodes.
        log.gpu_errors[error] = log.gpu_errors.get(error, 0) + 1
        if time := _TIME.search(prefix):
            log.gpu_error_times[error] = time[0]
