"""A simulated CUDA device, whose work completes after it is queued.

It is as awkward as a real one. The host blocks only in a read-back or on a full queue. A collective makes a
stream wait, and never the host. An event that was never recorded counts as complete, `elapsed_time` raises
if one isn't, and to touch an event during graph capture, or to read one from another thread, is an error. Only
the thread that answers in a hang may, and it must have selected the device, or it makes a context on GPU 0.

With `single_queue`, as under CUDA_DEVICE_MAX_CONNECTIONS=1, a timing event waits for all earlier work on every stream.
"""

import mmap
import os
import threading
import time
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch._dynamo  # It checks the classes of torch.cuda as it is imported, so that must come before `install`.

from rankwatch.probe import cuda
from rankwatch.probe.background import stack_responder

MAX_QUEUED = 256
MAX_COLLECTIVES = 100_000


class RealTime:
    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)


class VirtualTime:
    """Passes only when someone sleeps, but for a nanosecond at each reading."""

    def __init__(self):
        self._now = 1000.0

    def now(self):
        self._now += 1e-9
        return self._now

    def sleep(self, seconds):
        self._now += seconds

    def spend(self, _phase, seconds):
        self.sleep(seconds)


class Fabric:
    """Where the devices of several processes meet: when each reached each collective."""

    def __init__(self, path, rank, world_size):
        with path.open("a+b") as file:
            file.truncate(8 * MAX_COLLECTIVES * world_size)
            self._arrivals = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._rank, self._world_size = rank, world_size

    def __call__(self, number, arrived_at):
        row = self._arrivals[number * self._world_size : (number + 1) * self._world_size]
        row[self._rank] = arrived_at
        return max(row) if all(row) else None


class Device:
    def __init__(self, clock=RealTime, meet=lambda _number, at: at, uuid="0" * 32, index=0, single_queue=False):
        """`meet` gives the time at which the last rank reaches a collective, or None if one hasn't yet."""
        self.clock, self._meet, self.uuid = clock, meet, uuid
        self.index, self.single_queue = index, single_queue
        self._selected = {threading.get_ident(): index}  # Each thread's current device. A new thread's is 0.
        self._current = None
        self.capturing = False
        self.events_made = 0
        self.misuses = []
        self._lock = threading.RLock()
        self._collectives = 0
        self._host = threading.get_ident()
        device = self

        class Stream:
            def __init__(self):
                self.queue = deque()
                self.done_at = 0.0
                self.ends = deque()

            def wait_event(self, event):
                device._follow(self, event)

            def wait_stream(self, other):
                self.wait_event(Event().record(other))

            def query(self):
                device._check("query")
                return not device._backlog(self)

            def synchronize(self):
                device._drain(self)

        class Event:
            def __init__(self, enable_timing=False):
                self.moment, self.timing = None, enable_timing
                device.events_made += enable_timing

            def record(self, stream=None):
                device._check("record")
                if self.timing and device.single_queue:
                    for other in device.streams:
                        device._follow(stream or device.stream, Event().record(other))
                moment = self.moment = SimpleNamespace(at=None)
                device._enqueue(stream or device.stream, lambda start: setattr(moment, "at", start) or start)
                return self

            def query(self):
                device._check("query")
                device.pump()
                return self.moment is None or (self.moment.at is not None and self.moment.at <= clock.now())

            def elapsed_time(self, other):
                if not all(event.timing and event.moment and event.query() for event in (self, other)):
                    raise RuntimeError("both events must be recorded and complete")
                return (other.moment.at - self.moment.at) * 1e3

            def synchronize(self):
                device.misuses.append("synchronize")

        self.Stream, self.Event = Stream, Event
        # The compute stream, NCCL's own, and one for the script to use.
        self.stream, self.side_stream, self.extra_stream = self.streams = Stream(), Stream(), Stream()
        if clock is RealTime:
            threading.Thread(target=self._keep_pumping, daemon=True).start()

    def install(self, setattr=setattr):
        memory = {
            "allocated_bytes": {"all": {"current": 300, "peak": 700}},
            "reserved_bytes": {"all": {"current": 900}},
        }
        for name, value in {
            "Event": self.Event,
            "Stream": self.Stream,
            "current_stream": lambda _index=None: self._current or self.stream,
            "set_device": self._select,
            "get_device_properties": lambda _index: SimpleNamespace(uuid=self.uuid),
            "memory_stats_as_nested_dict": lambda _index: memory,
            "synchronize": lambda *_: self.misuses.append("synchronize"),
        }.items():
            setattr(torch.cuda, name, value)
        setattr(cuda, "is_capturing", lambda: self.capturing)
        setattr(cuda, "index_of", lambda _tensor: self.index)
        if self.index:
            setattr(cuda, "contexts", lambda: [False] * self.index + [True])
        if self.single_queue:
            setattr(os, "environ", os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
        return self

    def play_nccl(self, setattr):
        """Make `all_reduce` run on this device as NCCL's does, for as many seconds as the tensor's value.

        Call it before the probe starts, in a gloo group of one rank.
        """
        dist, ends = torch.distributed, {}
        reduce, wait = dist.ProcessGroup.allreduce, dist.Work.wait

        def allreduce(group, tensors, options):
            work, end = reduce(group, tensors, options), self.collective(tensors[0].item())
            wait(work)
            if options.asyncOp:
                ends[id(work)] = end
                return work
            return self._follow(self._current or self.stream, end)

        setattr(dist.ProcessGroup, "allreduce", allreduce)
        setattr(dist.Work, "wait", lambda work: self._follow(self._current or self.stream, ends.pop(id(work))))

    @contextmanager
    def on(self, stream):
        """As `torch.cuda.stream`."""
        self._current = stream
        try:
            yield
        finally:
            self._current = None

    def spend(self, _phase, seconds):
        """Launch a kernel."""
        if not self.capturing:
            self._enqueue(self.stream, lambda start: start + seconds)
            while self._backlog(self.stream) > MAX_QUEUED:
                self.clock.sleep(0.0005)

    def collective(self, seconds=0.0):
        """Queue a collective behind the compute stream's work, and return the event of its end."""
        stream = self.side_stream
        number, self._collectives = self._collectives, self._collectives + 1
        stream.wait_stream(self.stream)
        self._enqueue(stream, lambda start: (met_at := self._meet(number, start)) and met_at + seconds)
        return self.Event().record(stream)

    def item(self):
        """Read a value back, which blocks the host until the compute stream has drained."""
        self._drain(self.stream)

    @contextmanager
    def capture(self):
        self.capturing = True
        try:
            yield
        finally:
            self.capturing = False

    def pump(self):
        with self._lock:
            while any(self._advance(stream) for stream in self.streams):
                pass

    def _drain(self, stream):
        while self._backlog(stream):
            self.clock.sleep(0.0005 if stream.queue else max(stream.done_at - self.clock.now(), 0.0))

    def _follow(self, stream, event):
        moment = event.moment
        self._enqueue(stream, lambda start: moment and moment.at and max(start, moment.at))

    def _select(self, index):
        self._selected[threading.get_ident()] = index
        self.use_from_this_thread()

    def use_from_this_thread(self):
        """Any call to CUDA makes a context on the thread's current device."""
        if (index := self._selected.get(threading.get_ident(), 0)) != self.index:
            self.misuses.append(f"a context on GPU {index}")

    def _advance(self, stream):
        moved = False
        while stream.queue:
            queued_at, operation = stream.queue[0]
            if not (done_at := operation(max(queued_at, stream.done_at))):
                break
            stream.queue.popleft()
            stream.done_at, moved = done_at, True
            stream.ends.append(done_at)
        while stream.ends and stream.ends[0] <= self.clock.now():
            stream.ends.popleft()
        return moved

    def _backlog(self, stream):
        with self._lock:
            self.pump()
            return len(stream.queue) + len(stream.ends)

    def _enqueue(self, stream, operation):
        with self._lock:
            stream.queue.append((self.clock.now(), operation))
            self.pump()

    def _check(self, action):
        self.use_from_this_thread()
        foreign = threading.get_ident() != self._host and threading.current_thread().name != stack_responder.THREAD
        if self.capturing or (action == "query" and foreign):
            self.misuses.append(action)
            raise RuntimeError(f"{action} is not permitted here")

    def _keep_pumping(self):
        while True:
            time.sleep(0.002)
            self.pump()


def nccl_comm_hook(device, bucket):
    """DDP's reduction as NCCL does it: enqueued at once, and waited for by the stream at the end of backward."""
    torch.distributed.all_reduce(torch.zeros(1), async_op=True)  # Only to count in the group's sequence.
    reduced = device.collective(0.001)
    torch.autograd.Variable._execution_engine.queue_callback(lambda: device.stream.wait_event(reduced))
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
