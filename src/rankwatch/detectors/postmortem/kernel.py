"""Judges kernel logs: which GPU errors are the hardware's, and whether the kernel killed a rank for its memory."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from rankwatch.base.text import plural, size
from rankwatch.detectors.hardware.gpu_fault import HARDWARE_XIDS
from rankwatch.detectors.liveness.endings import explain_ending
from rankwatch.detectors.postmortem.kernel_times import When, when_of
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.logs import GpuError, Log, OomKill

# From NVIDIA's Xid catalogue: what an application causes, when nothing else is wrong with the GPU.
PROGRAM_XIDS = {
    13: "a fault in a kernel, such as an address out of range",
    31: "an access to memory that isn't mapped",
    43: "a program that the GPU stopped after its fault",
    45: "the cleanup after a program was ended",
    68: "a fault in the video decoder",
}
NVLINK_XIDS = range(144, 151)  # Hardware only if the line says `Fatal`.
RECOVERY_XID = 154  # The driver's own verdict after another Xid.
LISTED = 4  # The most rows of GPUs in a finding, and the most Xids in a note.
# Torch names its threads, and Ray its workers. The kernel shows that name in place of the program's.
_TRAINING_PROCESS = re.compile(r"python|pt_|torchrun|ray::|deepspeed|accelerate|train")
_ADVICE = "Exclude that node until its GPU is reset and tested, and resume from a checkpoint before the fault."
_CHECK_TIME = "Check that it happened during your job: a kernel log goes back to the last boot."
_UNRELATED_ADVICE = "It didn't happen when this job failed. Have that GPU reset and tested, unless that has been done."


def judge_kernel(logs: Sequence[Log], failures: Sequence[str]) -> tuple[list[Finding], list[str]]:
    """The findings and the notes, with one `gpu_fault` for each node. `failures` are the times when the job failed."""
    stamps: dict[tuple[str | None, str], list[str]] = {}
    faults: dict[tuple[str | None, str], Counter[GpuError]] = {}
    harmless: Counter[int] = Counter()
    for log in logs:
        for error, count in log.gpu_errors.items():
            if _fault(error) is not None:
                file = "" if error.host or len(logs) == 1 else log.file
                faults.setdefault((error.host, file), Counter())[error] += count
                stamps.setdefault((error.host, file), []).extend(filter(None, [log.gpu_error_times.get(error)]))
            elif error.xid is not None and not error.on_switch:
                harmless[error.xid] += count
    uuids = {key: uuid for log in logs for key, uuid in log.gpu_uuids.items()}
    findings = [
        _dated(_gpu_fault(*key, errors, uuids), when_of(stamps[key], failures)) for key, errors in faults.items()
    ]
    kills = [kill for log in logs for kill in log.oom_kills]
    ranks = [kill for kill in kills if _TRAINING_PROCESS.search(kill.name)]
    notes = [] if findings else _about_xids(harmless)
    if kills and not ranks:
        notes.append(
            f"The kernel killed {_named(kills[-1])} for lack of memory. That is no name of a training process."
        )
    return findings + ([_out_of_memory(ranks)] if ranks else []), notes


def _fault(error: GpuError) -> tuple[str, str] | None:
    """The cause and the description, if the error is the hardware's."""
    if error.xid is None:
        return "lost", "has fallen off the bus"
    if error.on_switch:
        return ("xid", f"reported SXid {error.xid} (a fatal error)") if error.is_fatal else None
    if error.xid in HARDWARE_XIDS:
        return "xid", f"reported Xid {error.xid} ({HARDWARE_XIDS[error.xid]})"
    if error.is_fatal and error.xid in NVLINK_XIDS:
        return "xid", f"reported Xid {error.xid} (a fatal NVLink error)"
    return (
        ("recovery", "needs a reset or a reboot, says its driver")
        if error.is_fatal and error.xid == RECOVERY_XID
        else None
    )


def _gpu_fault(host: str | None, file: str, errors: Counter[GpuError], uuids: dict[str, str]) -> Finding:
    faults = [(error, *fault) for error in errors if (fault := _fault(error))]
    faults.sort(key=lambda fault: ("xid", "lost", "recovery").index(fault[1]))
    with_xids = {error.pci_address for error, cause, _ in faults if cause == "xid"}
    on_host = f" on {host}" if host else ""
    texts = [
        f"the {'NVSwitch' if error.on_switch else 'GPU'} at PCI {error.pci_address}{on_host} {text}"
        + (f", {errors[error]:,} times" if errors[error] > 1 else "")
        for error, cause, text in faults
        if cause != "lost" or error.pci_address not in with_xids  # Xid 79 says the same.
    ]
    gpus: dict[str, list[int]] = {}
    for error, *_ in faults:
        gpus.setdefault(error.pci_address, []).extend([] if error.xid is None else [error.xid])
    uuid = uuids.get(f"{host} {faults[0][0].pci_address}")
    return Finding(
        kind=Kind.GPU_FAULT,
        severity=Severity.CRITICAL,
        nodes=(host,) if host else (),
        cause=faults[0][1],
        summary=texts[0],
        advice=f"{_ADVICE} {_CHECK_TIME}",
        details=(
            *([("uuid", uuid)] if uuid else []),
            *([("log", "/".join(PurePath(file).parts[-2:]))] if file else []),
            *(("also", text) for text in texts[1:LISTED]),
        ),
        evidence={
            "faults": sum(errors.values()),
            "gpus": [
                {"pci_address": address, "uuid": uuids.get(f"{host} {address}"), "xids": xids}
                for address, xids in gpus.items()
            ],
        },
    )


def _dated(fault: Finding, when: When | None) -> Finding:
    if when is None:
        return fault
    advice = _UNRELATED_ADVICE if when.is_unrelated else _ADVICE if when.is_compared else fault.advice
    evidence = fault.evidence | ({"at_another_time": True} if when.is_unrelated else {})
    return replace(fault, details=(("when", when.text), *fault.details), advice=advice, evidence=evidence)


def _about_xids(counts: Counter[int]) -> list[str]:
    notes = []
    if own := [f"{counts[xid]:,} of Xid {xid} ({text})" for xid, text in PROGRAM_XIDS.items() if counts[xid]]:
        notes.append(
            f"No Xid points to the hardware. These point to a bug in the program: {'; '.join(own)}. Rerun with "
            "CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer. Suspect a GPU only if many programs fail on it alone."
        )
    if others := sorted(set(counts) - set(PROGRAM_XIDS)):
        names = ", ".join(map(str, others[:LISTED]))
        notes.append(f"Xid {names} doesn't by itself mean that a GPU has failed. NVIDIA's Xid catalogue explains it.")
    return notes


def _out_of_memory(kills: list[OomKill]) -> Finding:
    last = kills[-1]
    cause, what, advice = explain_ending(Ending(oom_killed=True))
    details = [("limit", "its cgroup's, such as Slurm's --mem or a pod's" if last.by_cgroup else "the node's memory")]
    details += [("also", f"{plural(len(kills) - 1, 'earlier kill')} of such a process")] if len(kills) > 1 else []
    details.append(("missing", "The kernel knows no ranks. Put the job's log beside this one to get the rank."))
    return Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        nodes=(last.host,) if last.host else (),
        cause=cause,
        summary=f"{_named(last)} {what}",
        advice=advice,
        details=tuple(details),
        evidence={"processes": [{"host": kill.host, "pid": kill.pid} for kill in kills]},
    )


def _named(kill: OomKill) -> str:
    parts = [kill.host, f"pid {kill.pid}", size(kill.resident_bytes) if kill.resident_bytes else None]
    return f"{kill.name} ({', '.join(filter(None, parts))})"
