"""Tells a job that was stopped or killed as a whole from one in which a rank failed first.

When every process gets a signal, one rank still dies first, and its peers may live to see their connections break.
"""

import signal

from rankwatch.state.job import Job
from rankwatch.state.rank_exit import Part, RankExit

# How long before and after a signal to the whole node a rank may be seen to end of it. The sender goes through the
# processes one by one, and an agent looks for signals once a report. A rank needs seconds to free its GPU's memory.
BEFORE_SECONDS, AFTER_SECONDS = 2.0, 10.0
TOGETHER_SECONDS = 1.0  # With no launcher to go by, SIGKILLs this close together are taken for one.


def present_ends(job: Job) -> list[RankExit]:
    """The abnormal ends of the ranks' latest processes, earliest first."""
    ends = [
        end
        for rank, end in job.rank_exits.items()
        if end.part is not Part.FINISHED and rank in job.ranks and job.ranks[rank].report.ending is not None
    ]
    return sorted(ends, key=lambda end: end.at)


def job_signal(job: Job, ends: list[RankExit]) -> int | None:
    """The signal that reached every node of the job as its first rank ended, if that rank may have died of it."""
    first = ends[0]
    if first.ending.oom_killed:
        return None
    killed = first.ending.signal == signal.SIGKILL and not first.ending.failure
    if first.part in (Part.FAILED, Part.TIMED_OUT) and not killed:
        return None
    agents = {record.agent for record in job.rank_records}
    if (killed or first.part is not Part.STOPPED) and all(_was_killed(job, agent, ends) for agent in agents):
        return signal.SIGKILL
    sent = {_stop_signal(job, agent, first) for agent in agents}
    if killed or len(sent) != 1 or first.stop_signal not in (None, *sent):
        return None
    return sent.pop()


def killed_with(job: Job, culprit: RankExit, ends: list[RankExit]) -> list[RankExit]:
    """The ranks of the culprit's node, if they were all killed with their launcher. Other nodes were not."""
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
    node = job.nodes.get(agent)
    if node is None or (received := node.report.stop_signal) is None:
        return None
    return received.number if _is_near(first, node.seen_at - received.age_seconds) else None


def _is_near(end: RankExit, signalled_at: float) -> bool:
    return -BEFORE_SECONDS <= end.at - signalled_at <= AFTER_SECONDS
