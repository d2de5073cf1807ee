"""Distinguishes a job that was stopped or killed from outside from one in which a rank failed first.

Even when every process gets the signal, one rank dies first, and its peers may report broken connections. That rank
must not be blamed.
"""

import signal

from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind, RankExit

# A rank's exit is put down to a signal to its node if it is seen from this long before the signal to this long after.
# Before, since the sender signals processes one by one and the agent checks only once per report. After, since a rank
# needs seconds to free its GPU memory.
BEFORE_SECONDS, AFTER_SECONDS = 2.0, 10.0
TOGETHER_SECONDS = 1.0  # If the launcher's exit is unknown, SIGKILLs this close together count as one.
# A job that makes steps for longer than this after a signal has ignored it. It is the grace period of Slurm and
# Kubernetes, so a script that means to stop does so sooner.
OBEY_SECONDS = 30.0


def present_ends(job: Job) -> list[RankExit]:
    """The abnormal exits of the ranks' current processes, earliest first."""
    ends = [
        end
        for rank, end in job.rank_exits.items()
        if end.kind is not ExitKind.FINISHED and rank in job.ranks and job.ranks[rank].report.ending is not None
    ]
    return sorted(ends, key=lambda end: end.at)


def job_signal(job: Job, ends: list[RankExit]) -> int | None:
    """The signal that every node received when the first rank exited, if that rank may have died of it."""
    first = ends[0]
    if first.ending.oom_killed:
        return None
    killed = first.ending.signal == signal.SIGKILL and not first.ending.failure
    if first.kind in (ExitKind.FAILED, ExitKind.TIMED_OUT) and not killed:
        return None
    agents = {record.agent for record in job.rank_records}
    if (killed or first.kind is not ExitKind.STOPPED) and all(_was_killed(job, agent, ends) for agent in agents):
        return signal.SIGKILL
    sent = {_stop_signal(job, agent, first) for agent in agents}
    if killed or len(sent) != 1 or first.stop_signal not in (None, *sent):
        return None
    return sent.pop()


def obeyed_signal(job: Job) -> int | None:
    """For a job whose ranks all exited cleanly: the SIGTERM or SIGINT that every node had, if training then stopped.

    A script's handler may only set a flag that ends its loop, so the ranks' exits look like a normal end.
    """
    records, numbers = job.rank_records, set()
    stepped_at = max(record.seen_at - record.report.step_age_seconds for record in records)
    left_at = max((end.at for end in job.rank_exits.values()), default=job.now)
    for agent in {record.agent for record in records}:
        if (node := job.nodes.get(agent)) is None or (received := node.report.stop_signal) is None:
            return None
        launcher = node.report.launcher_ending
        is_cleanup = launcher is not None and launcher.status == 0 and launcher.age_seconds > received.age_seconds
        signalled_at = node.seen_at - received.age_seconds
        if is_cleanup or not stepped_at - OBEY_SECONDS <= signalled_at <= left_at + BEFORE_SECONDS:
            return None
        numbers.add(received.number)
    return numbers.pop() if numbers in ({signal.SIGTERM}, {signal.SIGINT}) else None


def killed_with(job: Job, culprit: RankExit, ends: list[RankExit]) -> list[RankExit]:
    """The exits on the culprit's node, if one SIGKILL ended that node's launcher and all its ranks."""
    if culprit.ending.failure or culprit.ending.oom_killed or culprit.ending.signal not in (signal.SIGKILL, None):
        return []
    return [end for end in ends if end.agent == culprit.agent] if _was_killed(job, culprit.agent, ends) else []


def _was_killed(job: Job, agent: str, ends: list[RankExit]) -> bool:
    """Whether one SIGKILL ended this node's launcher and its ranks."""
    node, own = job.nodes.get(agent), [end for end in ends if end.agent == agent]
    if node is None or not own:
        return False
    launcher = node.report.launcher_ending
    if launcher is not None and (launcher.signal is not None or launcher.status is not None):
        return launcher.signal == signal.SIGKILL and _is_near(own[0], node.seen_at - launcher.age_seconds)
    signals = {end.ending.signal for end in own if end.ending.status is None}
    all_killed = all(end.ending.status is None for end in own) and signals - {None} == {signal.SIGKILL}
    return node.report.ended and len(ends) > 1 and all_killed and ends[-1].at - ends[0].at <= TOGETHER_SECONDS


def _stop_signal(job: Job, agent: str, first: RankExit) -> int | None:
    """The stop signal that this node received around the time of the first exit, if any."""
    node = job.nodes.get(agent)
    if node is None or (received := node.report.stop_signal) is None:
        return None
    return received.number if _is_near(first, node.seen_at - received.age_seconds) else None


def _is_near(end: RankExit, signalled_at: float) -> bool:
    return -BEFORE_SECONDS <= end.at - signalled_at <= AFTER_SECONDS
