"""Describes how a rank's process ended. It is shared by `rank_lost` and by the findings from logs."""

import re
import signal

from rankwatch.schema.ending import Ending, signal_name

_SIGNAL_ADVICE: dict[int | None, str] = {
    signal.SIGKILL: "Something outside the process killed it: look at dmesg, and at the scheduler's limits and log.",
    signal.SIGTERM: "Something ended this rank alone, such as earlyoom or a person. Look at the node's log.",
    signal.SIGBUS: "Check that /dev/shm isn't full, and that no mapped file was cut short.",
    signal.SIGABRT: "Native code gave up. Its reason is in that rank's output above.",
}
_NATIVE_ADVICE = "Native code crashed. Rerun with PYTHONFAULTHANDLER=1 to see the line."
_ABORT_AT_EXIT_ADVICE = (
    'Training had ended. If that rank printed "terminate called without an active exception", a thread such as '
    "gloo's still needed Python as it shut down. Then end the script with a pause, such as time.sleep(1)."
)


def failure_signature(ending: Ending) -> object:
    """A key that is equal for ranks that failed in the same way: exception type and line, or signal and status."""
    failure = ending.failure
    return (failure.error.partition(":")[0], failure.where) if failure else (ending.signal, ending.status)


def explain_ending(
    ending: Ending, *, left_early: bool = False, vanished: bool = False, at_exit: bool = False
) -> tuple[str, str, str]:
    """The finding's cause, the words that complete "rank 3 ...", and the advice.

    `left_early` says that the rank exited cleanly while its peers trained on. `vanished` says that it is gone, and that
    neither its signal nor its status is known. `at_exit` says that it had finished training.
    """
    worker_killed = ending.failure and re.search(
        r"DataLoader worker .*(Killed|exited unexpectedly)", ending.failure.error
    )
    if ending.oom_killed and (worker_killed or (not ending.failure and ending.signal in (signal.SIGKILL, None))):
        what = "lost a loader worker to" if worker_killed else "was killed by"
        advice = "The host ran out of memory. Use fewer loader workers or less prefetching, or ask for more memory."
        return "oom", f"{what} the kernel's out-of-memory killer", advice
    if left_early:
        advice = "Give every rank the same number of batches, and make them agree before any stops early."
        return "exit", "left while its peers were still training,", advice
    if ending.failure is not None:
        name = re.split(r"[:\s]", ending.failure.error)[0].rpartition(".")[2]
        return "exception", f"raised {name}", "Mend that error. Any that other ranks printed follow from it."
    if ending.signal is not None:
        aborted_at_exit = at_exit and ending.signal == signal.SIGABRT
        advice = _ABORT_AT_EXIT_ADVICE if aborted_at_exit else _SIGNAL_ADVICE.get(ending.signal, _NATIVE_ADVICE)
        return "signal", f"was killed by {signal_name(ending.signal)}", advice
    if vanished:
        return "signal", "was killed", "The launcher's output above names the signal."
    status = f"status {ending.status}" if ending.status else "a failing status"
    return "exit", f"exited with {status}", "The script or a library ended the process. Read that rank's last output."
