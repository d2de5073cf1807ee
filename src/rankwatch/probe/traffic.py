"""Counts the bytes of the rank's collectives.

A collective's size is that of its whole buffer, as in nccl-tests: the output of an all-gather, and the input of a
reduce-scatter. The slot has a running total for each kind. The step records have the bus bytes, split by what the
transfer may overlap with, from which the hub works out the bus bandwidth.
"""

from dataclasses import dataclass
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary, ref

from rankwatch.probe import cuda
from rankwatch.probe.identity.groups import KnownGroup
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.collectives import COLLECTIVES, bus_factor
from rankwatch.schema.measurements import measurement_index
from rankwatch.schema.slot import COLLECTIVE_BYTES_AT

BLOCKING = measurement_index("blocking_bus_bytes")
BESIDE_BACKWARD = measurement_index("gradient_bus_bytes")
ASYNCHRONOUS = measurement_index("async_bus_bytes")
# Only a larger collective is checked for a side stream or thread. That takes about as long as moving this many bytes.
LARGE_BYTES = 256 * 1024
SETTLING_PASSES = 3  # DDP rebuilds its buckets after the first pass, or with a static graph after the second.


class _Factors(dict[int, float]):
    """A collective's `bus_factor`, by the group's size."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __missing__(self, ranks: int) -> float:
        return self.setdefault(ranks, bus_factor(self._name, ranks))


class Collective:
    """What is needed to count one kind of collective, worked out once so that a call only looks it up."""

    __slots__ = ("at", "factors", "is_one_share", "name", "position")

    def __init__(self, name: str) -> None:
        self.name = name
        self.at = COLLECTIVE_BYTES_AT + COLLECTIVES.index(name)
        # Which argument of a ProcessGroup's method shows the size. The group is 0, and outputs come before inputs.
        self.position = 2 if name in ("all_to_all", "gather", "reduce_scatter") else 1
        self.is_one_share = name in ("gather", "scatter")  # Only the root has the whole buffer.
        self.factors = _Factors(name)


BY_NAME = {name: Collective(name) for name in COLLECTIVES}
ALL_REDUCE_AT = BY_NAME["all_reduce"].at


@dataclass(slots=True, eq=False)
class Gradients:
    """What one DDP model reduces in a backward pass."""

    model: ref[Any]
    group: ref[Any]
    ranks: int
    size: int = 0
    bus_bytes: float = 0.0
    measurement: int = BESIDE_BACKWARD
    passes: int = 0  # Forward passes so far, up to `SETTLING_PASSES`.


class Traffic:
    __slots__ = ("_expected", "_gradients", "_timeline", "last")

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._gradients: WeakKeyDictionary[Any, Gradients] = WeakKeyDictionary()
        self._expected: list[Gradients] = []
        self.last: Gradients | None = None  # Of the model that was called last.

    @property
    def expected(self) -> list[Gradients]:
        """Those of the models that will reduce in the next backward pass.

        A routine step only sets a flag. Once that is turned into an entry here, the hooks must end the step.
        """
        if self._timeline.expects_gradients and self.last is not None:
            self._timeline.expects_gradients = self._timeline.is_routine = False
            self._expected.append(self.last)
        return self._expected

    def count_call(
        self, collective: Collective, args: tuple[Any, ...], group: KnownGroup | None, is_async: bool | None
    ) -> int:
        """Count a call of a ProcessGroup's method, on any thread, and return its bytes. `args` begin with the group."""
        size: int
        try:
            tensors = args[collective.position]
            size = (tensors[0] if type(tensors) is list and len(tensors) == 1 else tensors).nbytes
        except AttributeError:  # Several tensors, or a list of lists as in `all_gather`.
            size = size_of(tensors)
        except (IndexError, RuntimeError):  # Tensors passed by keyword, or sparse ones, which have no `nbytes`.
            return 0
        ranks = args[0].size() if group is None else group.ranks
        if collective.is_one_share:
            size *= ranks
        clock = self._timeline.clock
        clock.slot.live[collective.at] += size
        overlaps = is_async is not False or (size >= LARGE_BYTES and self._is_aside())
        clock.counts[ASYNCHRONOUS if overlaps else BLOCKING] += size * collective.factors[ranks]
        return size

    def count(self, collective: Collective, size: int, ranks: int, measurement: int) -> None:
        clock = self._timeline.clock
        clock.slot.live[collective.at] += size
        clock.counts[measurement] += size * collective.factors[ranks]

    def expect_gradients(self, model: Any) -> None:
        """Note the forward pass of a DDP model that will reduce its gradients, from C++, where no hook sees it."""
        if (gradients := self._gradients.get(model)) is None:
            group = model.process_group
            gradients = self._gradients[model] = Gradients(ref(model), ref(group), group.size())
        if gradients.passes < SETTLING_PASSES:
            gradients.passes += 1
            _read_buckets(model, gradients)
        if gradients not in self.expected:
            self.expected.append(gradients)
        self.last, self._timeline.is_routine = gradients, False

    def count_gradients(self) -> None:
        """Count DDP's buckets at the end of a backward pass. Several forward passes may have led to it."""
        clock, expected = self._timeline.clock, self.expected
        while expected:
            gradients = expected.pop()
            clock.slot.live[ALL_REDUCE_AT] += gradients.size
            clock.counts[gradients.measurement] += gradients.bus_bytes

    def _is_aside(self) -> bool:
        """Whether the caller runs beside the training: on another thread, or on a side stream, as FSDP does."""
        timeline = self._timeline
        if get_ident() != timeline.thread and not timeline.is_training_flow():
            return True
        device = timeline.clock.device
        return device is not None and cuda.current_stream(device.index) != device.stream


def size_of(tensors: Any) -> int:
    """The bytes of a tensor, or of nested lists of them. Anything else, a sparse tensor too, counts as 0."""
    if isinstance(tensors, list | tuple):
        return sum(map(size_of, tensors))
    try:
        return int(tensors.nbytes)
    except (AttributeError, RuntimeError):
        return 0


def _read_buckets(model: Any, gradients: Gradients) -> None:
    # A communication hook or a reducer in Python calls collectives that are counted like the script's own.
    if model._comm_hooks or model._use_python_reducer or model.logger is None:
        gradients.size = gradients.bus_bytes = 0
        return
    facts = model._get_ddp_logging_data()
    gradients.size = facts.get("total_parameter_size_bytes", 0)
    if "FP16_COMPRESS" in facts.get("comm_hook", ""):
        gradients.size = sum(2 * each.numel() for each in model._module_parameters if each.requires_grad)
    gradients.bus_bytes = gradients.size * bus_factor("all_reduce", gradients.ranks)
    # The last bucket is sent when the backward pass is over, so a single one overlaps with nothing.
    buckets = facts.get("rebuilt_bucket_sizes") or facts.get("bucket_sizes", "")
    gradients.measurement = BESIDE_BACKWARD if "," in buckets else BLOCKING
