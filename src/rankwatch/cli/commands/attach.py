"""Say whether a running job is hung, and name the culprit and its line. The job needs no rankwatch."""

import argparse
import sys
from typing import TYPE_CHECKING

from rankwatch.base.errors import InputError
from rankwatch.base.text import name_ranks, plural, printable
from rankwatch.cli.output import print_json

if TYPE_CHECKING:
    from rankwatch.schema.finding import Finding
    from rankwatch.schema.observation import SeenJob

SECONDS = 20.0  # The shortest hang timeout of a watched job.
MIN_SECONDS, MAX_SECONDS = 4.0, 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--pid", type=int, help="the job's launcher or any of its ranks (default: every job on this node)"
    )
    which.add_argument("--slurm", metavar="JOBID", help="observe all nodes of this Slurm job, and give one verdict")
    parser.add_argument(
        "--seconds", type=float, default=SECONDS, help="how long a job must stand still to be hung (default: 20)"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--this-node", action="store_true", help=argparse.SUPPRESS)  # What --slurm runs on each node.


def execute(options: argparse.Namespace) -> int:
    from rankwatch.attach import slurm
    from rankwatch.detectors.liveness.unwatched import joined, judge
    from rankwatch.detectors.postmortem.verdict import numbered
    from rankwatch.schema.finding import Kind

    if not MIN_SECONDS <= options.seconds <= MAX_SECONDS:
        raise InputError(f"--seconds must be from {MIN_SECONDS:.0f} to {MAX_SECONDS:.0f}")
    notes: list[str] = []
    if options.this_node:
        print(slurm.as_lines(_observe_here(options, notes)))
        return 0
    if sys.stderr.isatty():
        print(f"Observing for up to {options.seconds:.0f} s. The job is not paused or changed.", file=sys.stderr)
    if options.slurm is not None:
        gathered = slurm.gather(options.slurm, options.seconds)
        if not (jobs := joined(gathered.jobs)):
            raise InputError(f"found no rank of a PyTorch job on the nodes of Slurm job {options.slurm}")
        if silent := gathered.nodes - gathered.answered:
            notes.append(f"{silent:,} of the job's {plural(gathered.nodes, 'node')} didn't answer.")
    elif not (jobs := _observe_here(options, notes)):
        raise InputError("found no rank of a PyTorch job on this node. Run this where the job runs, or give --pid")
    verdicts = [(job, judge(job)) for job in jobs]
    findings = numbered([finding for _, own in verdicts for finding in own])
    notes = [*(_note(job, own) for job, own in verdicts), *notes]
    if options.json:
        print_json({"findings": findings, "notes": notes})
    else:
        _print(verdicts, notes)
    return 2 if {finding.kind for finding in findings} == {Kind.NOT_MEASURING} else 0


def _observe_here(options: argparse.Namespace, notes: list[str]) -> "list[SeenJob]":
    from concurrent.futures import ThreadPoolExecutor

    from rankwatch.attach.discovery import find_jobs, jobs_of, read_processes
    from rankwatch.attach.observer import observe

    processes = read_processes()
    jobs = find_jobs(processes)
    if options.pid is not None:
        jobs = jobs_of(options.pid, jobs, processes)
    elif options.slurm is not None:
        # A rank whose variables may not be read is still this user's, and its stacks' being unread must be reported.
        jobs = [
            job for job in jobs if job.ranks[0].is_ours and (job.slurm_job == options.slurm or not job.ranks[0].env)
        ]
    elif (ours := [job for job in jobs if job.ranks[0].is_ours]) and len(ours) < len(jobs):
        notes.append(f"Left out {plural(len(jobs) - len(ours), 'job')} of other users.")
        jobs = ours
    if len(jobs) < 2:  # On this thread, so that Ctrl-C ends it at once.
        return [observe(job, options.seconds) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: observe(job, options.seconds), jobs))


def _note(job: "SeenJob", findings: "list[Finding]") -> str:
    """One line on what was observed, which says so if the job is healthy."""
    from rankwatch.schema.observation import Doing

    if not job.ranks:
        return f"{job.name} ended while it was observed."
    nodes = {rank.node for rank in job.ranks}
    size = f" of {job.world_size:,}" if job.world_size and job.world_size != len(job.ranks) else ""
    place = plural(len(nodes), "node") if len(nodes) > 1 else f"{job.ranks[0].node}, from pid {job.ranks[0].pid}"
    text = f"{job.name}: {name_ranks(rank.rank for rank in job.ranks)}{size} on {place}."
    if findings:
        return text
    idle = [rank for rank in job.ranks if rank.doing is Doing.BLOCKED]
    aside = f" Nobody waits for {name_ranks(rank.rank for rank in idle)}, idle in {idle[0].where}." if idle else ""
    return f"{text} It is making progress, and is not hung.{aside}"


def _print(verdicts: "list[tuple[SeenJob, list[Finding]]]", notes: list[str]) -> None:
    from rankwatch.views.report import render_findings
    from rankwatch.views.terminal import show

    for index, note in enumerate(notes):
        print(printable(note), flush=True)
        if index < len(verdicts) and verdicts[index][1]:
            show(render_findings(verdicts[index][1]))
