"""Events as a GPU gives them: autograd has a thread of its own, and kernels run after what launched them."""

import json
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import DeviceType

from rankwatch.profiling.events import NODE, Events, Operation, copy_columns, read_events
from rankwatch.profiling.spans import Key, Range, Spans
from rankwatch.profiling.table import add_up
from rankwatch.profiling.trace import write_trace
from rankwatch.schema.profile import RowKind

MS = 10**6
START = Operation("start", 0, 0, 1)


def event(name, start, end, thread=1, gpu=False, **fields):
    values = {
        "name": name,
        "start_ns": start * MS,
        "duration_ns": (end - start) * MS,
        "start_thread_id": thread,
        "device_type": DeviceType.CUDA if gpu else DeviceType.CPU,
        "device_resource_id": 7,
        "fwd_thread_id": 1,
        "is_user_annotation": False,
        "correlation_id": 0,
        "linked_correlation_id": 0,
    }
    return SimpleNamespace(**{key: (lambda value=value: value) for key, value in (values | fields).items()})


def marked(name, first_node=0, end_node=0, kind=RowKind.MODULE):
    return {name: (Key(kind, name, name), Range(kind, name, first_node, end_node))}


def test_kernels_and_gpu_memory_go_to_the_layer_that_launched_them():
    columns = copy_columns(
        [
            event("model", 1, 10),
            event("layer", 2, 8),
            event("aten::mm", 3, 4, correlation_id=11),
            event("cudaLaunchKernel", 3, 4, correlation_id=12, linked_correlation_id=11),
            event("[memory]", 3, 3, gpu=True, nbytes=4096),
            event("aten::add", 8, 9, correlation_id=12),
            event("cudaEventRecord", 10, 11, correlation_id=12),
            event("both passes", 11, 30),
            event(NODE + "AddBackward0", 12, 13, thread=2, sequence_nr=6),
            event(NODE + "MmBackward0", 13, 17, thread=2, sequence_nr=5),
            event("aten::mm", 14, 15, thread=2, correlation_id=13),
            event("[memory]", 16, 16, thread=2, gpu=True, nbytes=-4096),
            event(NODE + "torch::autograd::AccumulateGrad", 17, 19, thread=2, sequence_nr=-1),
            event("nccl:all_reduce", 18, 19, thread=2, correlation_id=14),
            event("gemm", 20, 50, gpu=True, linked_correlation_id=11),
            event("Optimizer.step#SGD.step", 20, 55, gpu=True, linked_correlation_id=11, is_user_annotation=True),
            event("add", 50, 55, gpu=True, linked_correlation_id=12),
            event("gemm", 55, 115, gpu=True, linked_correlation_id=13),
            event("ncclDevKernel_AllReduce", 115, 215, gpu=True, linked_correlation_id=14),
            event("replayed", 215, 217, gpu=True),
        ],
        DeviceType.CUDA,
    )
    events = read_events(columns)
    ranges = marked("model", 5, 7) | marked("layer", 5, 6) | marked("both passes", 7, 7, RowKind.SECTION)
    layers = add_up(Spans(events.operations, ranges, START, 40 * MS), events, 1)
    seconds = {
        (layer.name, layer.backward): [
            round(1e3 * value)
            for value in (
                layer.own.cpu_seconds,
                layer.total.cpu_seconds,
                layer.own.cuda_seconds,
                layer.total.cuda_seconds,
            )
        ]
        for layer in layers
    }
    assert seconds == {
        ("model", False): [3, 9, 5, 35],
        ("model", True): [1, 7, 0, 60],
        ("layer", False): [6, 6, 30, 30],
        ("layer", True): [6, 6, 60, 60],
        ("both passes", False): [12, 19, 0, 60],
        ("(nccl kernels)", False): [0, 0, 100, 100],
        ("(other)", False): [12, 12, 2, 2],
    }
    assert [layer.own.cuda_bytes for layer in layers if layer.name == "layer"] == [4096, -4096]
    assert {layer.calls for layer in layers} == {1}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 110), st.integers(0, 60), st.sampled_from("abc")), max_size=20))
def test_however_ranges_overlap_self_times_add_up_and_the_trace_nests(ranges):
    events = Events([Operation(name, start * MS, (start + length) * MS, 1) for start, length, name in ranges])
    known = marked("a") | marked("b") | marked("c", kind=RowKind.SECTION)
    spans = Spans(events.operations, known, START, 100 * MS)
    layers = add_up(spans, events, 1)
    assert sum(layer.own.cpu_seconds for layer in layers) == pytest.approx(0.1)
    assert all(layer.own.cpu_seconds <= layer.total.cpu_seconds < 0.1 + 1e-9 for layer in layers)
    trace, _ = write_trace(3, events, spans, {name: key for name, (key, _) in known.items()}, {1: 100 * MS}, 100)
    found = [event for event in json.loads(b"[%b]" % zlib.decompress(trace)) if event["ph"] == "X"]
    slices = [(event["ts"], event["ts"] + event["dur"]) for event in found]
    assert len(slices) == 1 + sum(start < 100 for start, _, _ in ranges)
    assert not any(a < c < b < d for a, b in slices for c, d in slices)
