from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from rankwatch.profiling import libtorch, saved_trace
from rankwatch.profiling.events import NODE, Allocation, Kernel, copy_columns, read_events
from rankwatch.profiling.saved_trace import SavedTrace, read_trace

BASE = 1_790_000_000 * 10**9
needs_libtorch = pytest.mark.skipif(not libtorch.is_supported(), reason="this torch's traces aren't read")


def event(category, name, start, duration=0, thread=100, phase="X", arguments="", **fields):
    """As Kineto writes one. Times are whole microseconds."""
    lines = [f'"ph": "{phase}"', f'"cat": "{category}"', f'"name": "{name}"', f'"tid": {thread}', f'"ts": {start}.000']
    lines += [f'"{key}": {value}' for key, value in fields.items()]
    lines += [f'"dur": {duration}.000', f'"args": {{\n      {arguments}\n    }}']
    return "\n  {\n    " + ",\n    ".join(lines) + "\n  },"


def trace_text(*events):
    start = f'{{\n    "baseTimeNanoseconds": {BASE},\n    "traceEvents": [\n'
    return start + "".join(events) + '\n  {\n    "ph": "i"\n  }\n  ],"traceName": "/tmp/trace.json" }'


def read(save, ended_at=0):
    with closing(SavedTrace.written_by(save, ended_at)) as trace:
        return read_trace(trace)


def read_made_up(*events):
    return read(lambda path: Path(path).write_text(trace_text(*events)), at(100))


def at(microseconds):
    return BASE + 1000 * microseconds


@needs_libtorch
def test_a_real_trace_has_the_events_that_torch_gives_to_the_nanosecond(monkeypatch):
    monkeypatch.setattr(saved_trace, "PIECE_CHARACTERS", 1000)
    model = nn.TransformerEncoderLayer(8, 2, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        with torch.profiler.record_function('a "quoted", "ts": 1 name'):
            model(torch.ones(3, 8)).sum().backward()
        optimizer.step()
    results = profiler.profiler.kineto_results
    expected, found = read_events(copy_columns(results.events(), None)), read(results.save)

    own, system = expected.operations[0].thread, found.operations[0].thread
    threads = {own: system, 0: 0}
    operations = [
        op._replace(thread=system, node=op.node and (threads[op.node[0]], op.node[1])) for op in expected.operations
    ]
    allocations = [allocation._replace(thread=system) for allocation in expected.allocations]
    assert allocations and any(op.node and op.node[0] for op in operations)
    assert replace(found, operations=[op._replace(id=0) for op in found.operations]) == replace(
        expected, operations=operations, allocations=allocations
    )


def test_kernels_keep_their_launchers_and_those_of_the_next_step_are_left_out():
    events = read_made_up(
        event("cpu_op", "aten::mm", 1, 2, arguments='"External id": 11'),
        event("cuda_runtime", "cudaLaunchKernel", 2, 1, arguments='"External id": 11, "correlation": 1'),
        event("cuda_runtime", "cudaGraphLaunch", 90, 1, arguments='"correlation": 2'),
        event("cuda_driver", "cuLaunchKernel", 101, 1, arguments='"correlation": 3'),
        event("cpu_instant_event", "[memory]", 2, phase="i", arguments='"Bytes": -512, "Device Type": 1'),
        event("kernel", "gemm", 5, 9, 7, arguments='"External id": 11, "correlation": 1, "blocks per SM": inf'),
        event("gpu_user_annotation", "Optimizer.step#SGD.step", 5, 9, 7, arguments='"External id": 11'),
        event("gpu_memcpy", "Memcpy", 20, 1, 8, arguments='"External id": 11, "Process Group Name": ,'),
        # The GPU's clock may be a little ahead or behind, so it is the launch that decides.
        event("kernel", "replayed", 102, 1, 7, arguments='"correlation": 2'),
        event("kernel", "of the next step", 99, 1, 7, arguments='"correlation": 3'),
        event("kernel", "with no launch", 110, 1, 7, arguments='"correlation": 4'),
    )
    assert [(op.name, op.id) for op in events.operations] == [("aten::mm", 11)]
    assert events.allocations == [Allocation(at(2), 100, -512, True)]
    assert events.kernels == [
        Kernel("gemm", at(5), at(14), 7, 11),
        Kernel("Memcpy", at(20), at(21), 8, 11),
        Kernel("replayed", at(102), at(103), 7, 0),
    ]


def test_a_node_names_the_thread_that_made_it_though_two_threads_use_the_same_numbers():
    def passes(arrow, maker, thread):
        backward = f'"Sequence number": 5, "Fwd thread id": {maker}'
        return [
            event("cpu_op", "aten::mm", 1, 1, thread, arguments='"Sequence number": 5, "Fwd thread id": 0'),
            event("fwdbwd", "fwdbwd", 1, 0, thread, "s", id=arrow),
            event("cpu_op", NODE + "MmBackward0", 3, 1, 200, arguments=backward),
            event("cpu_op", "MmBackward0", 3, 1, 200, arguments=backward),
            event("fwdbwd", "fwdbwd", 3, 0, 200, "f", id=arrow),
        ]

    accumulate = event("cpu_op", NODE + "torch::autograd::AccumulateGrad", 5, 1, 200)
    events = read_made_up(*passes(1, 1, 100), *passes(2, 2, 200), accumulate)
    assert [op.node for op in events.operations if op.node] == [(100, 5), (200, 5), (0, -1)]


@pytest.mark.parametrize("characters", [None, 0, 60], ids=["missing", "empty", "cut short"])
def test_a_trace_that_was_not_written_whole_is_refused(characters):
    def save(path):
        if characters is not None:
            Path(path).write_text(trace_text()[:characters])

    with pytest.raises(OSError):
        SavedTrace.written_by(save, 0)
