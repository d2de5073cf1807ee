"""Tracks the collectives that are in flight under CUDA_DEVICE_MAX_CONNECTIONS=1, where timing them would slow the job.

With that setting all streams share one hardware queue, and a timing event holds the queue up. The compute behind the
event then no longer overlaps with the collective before it (pytorch/pytorch#143890, PaddlePaddle/Paddle#57574). The
first report is of events on NCCL's stream. Nothing shows that the compute stream is safe, as it has the same queue. So
the probe records no timing event from the launch of a collective until the compute stream has waited for it.
"""

from weakref import ref


class InFlight:
    """True while a collective may still be running beside the compute stream."""

    def __init__(self) -> None:
        # By id, for this step and for the one before. A strong reference would keep a collective's tensors alive.
        self._handles: dict[int, ref[object]] = {}
        self._earlier: dict[int, ref[object]] = {}
        self._until_step_end = False

    def __bool__(self) -> bool:
        return bool(self._handles or self._earlier or self._until_step_end)

    def add(self, handle: object) -> None:
        """Note a collective that the script will wait for through `handle`."""
        self._handles[id(handle)] = ref(handle)

    def remove(self, handle: object) -> None:
        self._handles.pop(id(handle), None)
        self._earlier.pop(id(handle), None)

    def add_untracked(self) -> None:
        """Note collectives whose ends can't be followed, such as DDP's and FSDP's. They end before the step does."""
        self._until_step_end = True

    def end_step(self) -> None:
        """Forget the collectives that were waited for unseen: their handles are gone, or are over a step old."""
        self._earlier = {key: handle for key, handle in self._handles.items() if handle() is not None}
        self._handles = {}
        self._until_step_end = False
