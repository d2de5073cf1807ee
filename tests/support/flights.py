"""Plays a tensor- and data-parallel job on NCCL's rules until it hangs, and gives each rank's Flight Recorder dump."""

import random

STEP = (
    ("tensor", "_all_gather_base"),
    ("tensor", "_reduce_scatter_base"),
    ("data", "all_reduce"),
    ("all", "all_reduce"),
)
FAULTS = ("blocked", "device", "lone call", "other call", "other shape", "transport")


def play(fault, culprit, *, tensor=2, data=3, seed=0, only_pending=False):
    """The fault strikes in the fourth step. Each host runs a random way ahead of its device."""
    rng, size = random.Random(seed), tensor * data
    groups = {"0": range(size)}
    groups |= {f"1{n}": range(n * tensor, (n + 1) * tensor) for n in range(data)}
    groups |= {f"2{n}": range(n, size, tensor) for n in range(tensor)}
    groups["3"] = range(size)
    at = 3 * len(STEP) + rng.randrange(len(STEP))
    programs = []
    for rank in range(size):
        names = {"all": "0", "tensor": f"1{rank // tensor}", "data": f"2{rank % tensor}"}
        program = [(names[group], name, 64, 10 + line) for _ in range(12) for line, (group, name) in enumerate(STEP)]
        if rank == culprit:
            group, name, length, line = program[at]
            program[at:] = {
                "blocked": [],
                "lone call": [("3", "all_reduce", 1, 99), *program[at:]],
                "other call": [(group, "all_reduce_barrier", 1, 99), *program[at + 1 :]],
                "other shape": [(group, name, length + 1, line), *program[at + 1 :]],
            }.get(fault, program[at:])
        programs.append(program)
    done = [0] * size

    def complete_one():
        for name, members in groups.items():
            calls = {programs[rank][done[rank]] if done[rank] < len(programs[rank]) else None for rank in members}
            struck = culprit in members and done[culprit] == at
            if len(calls) == 1 and None not in calls and calls.pop()[0] == name:
                movers = [rank for rank in members if not (struck and fault == "device" and rank == culprit)]
                if not (struck and fault == "transport") and len({done[rank] for rank in members}) == 1:
                    for rank in movers:
                        done[rank] += 1
                    return True
        return False

    while complete_one():
        pass
    return [
        _dump(program[: done[rank] + rng.randint(1, 9)], done[rank], groups, rank, only_pending)
        for rank, program in enumerate(programs)
    ]


def _dump(calls, done, groups, rank, only_pending):
    counts, entries = {}, []
    for number, (group, name, length, line) in enumerate(calls):
        counts[group] = counts.get(group, 0) + 1
        entries.append(
            {
                "process_group": (group, "undefined"),
                "collective_seq_id": counts[group],
                "profiling_name": f"nccl:{name}",
                "input_sizes": [[length, 8]],
                "input_dtypes": ["BFloat16"],
                "state": "completed" if number < done else "scheduled",
                "retired": number < done,
                "is_p2p": False,
                "frames": [
                    {"name": name, "filename": "/usr/lib/python3.12/site-packages/torch/c10d.py", "line": 1},
                    {"name": "train", "filename": "/src/train.py", "line": line},
                ],
            }
        )
    config = {name: {"name": name, "ranks": str([*ranks])} for name, ranks in groups.items() if rank in ranks}
    completed = [sum(call[0] == name for call in calls[:done]) for name in sorted(config, key=int)]
    status = {str(number): {"last_completed_collective": count} for number, count in enumerate(completed)}
    return {
        "version": "2.10",
        "pg_config": config,
        "pg_status": status,
        "entries": entries[done if only_pending else 0 :],
    }


def with_batches(dump, batches=2, size=2, state="completed", only_pending=False):
    """Put `batch_isend_irecv` calls before a dump's entries, as torch records them.

    Each send and receive stays `scheduled`. Only the `coalesced` entry after them has the batch's state.
    """
    entries = []
    for number in range(1, batches + 1):
        shared = {"process_group": ("0", "undefined"), "collective_seq_id": 0, "p2p_seq_id": number, "is_p2p": True}
        for name in ("send 0->1", "recv 0<-1")[:size]:
            entries.append(shared | {"profiling_name": f"nccl:{name}", "state": "scheduled", "retired": False})
        if not (only_pending and state == "completed"):
            entries.append(shared | {"profiling_name": "nccl:coalesced", "state": state, "retired": False})
    return dump | {"entries": entries + dump["entries"]}
