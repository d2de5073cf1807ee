import random
import signal

import pytest
from support.reports import job_of, node, rank, record

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.ending import Ending, Failure
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import GpuReading

CLOSED = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer"
NCCL = "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"


def raised(error, age=5.0, **fields):
    return {"ending": Ending(age_seconds=age, failure=Failure(error=error), status=1, **fields), "leaving": True}


def killed(number, age=5.0, **fields):
    return {"ending": Ending(age_seconds=age, signal=number, **fields)}


def finished(age=5.0):
    return {"ending": Ending(age_seconds=age, status=0), "state": RankState.FINISHED, "phase": Phase.EXIT}


def findings(*ends):
    gone = {"alive": False, "state": RankState.FAILED}
    job = job_of(*(rank(number, len(ends), [record(1)], **gone | end) for number, end in enumerate(ends)))
    job.advance(job.now, final=True)
    return [change.after for change in DetectorRunner().judge(job, 0.0)]


def verdict(*ends):
    return [(finding.kind.value, finding.ranks, finding.cause) for finding in findings(*ends)]


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda age: raised("ValueError: bad", age), "exception"),
        (lambda age: raised("ConnectionResetError: [Errno 104] Connection reset by peer", age), "exception"),
        (lambda age: killed(signal.SIGSEGV, age), "signal"),
        (lambda age: killed(signal.SIGKILL, age), "signal"),
        (lambda age: killed(signal.SIGKILL, age, oom_killed=True), "oom"),
        (
            lambda age: raised(
                "RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed", age, oom_killed=True
            ),
            "oom",
        ),
        (lambda age: {"ending": Ending(age_seconds=age, status=3)}, "exit"),
    ],
)
def test_class_counts_before_time(end, cause):
    for seed in range(30):
        rng = random.Random(seed)
        bystanders = (lambda age: raised(CLOSED, age), lambda age: raised(NCCL, age), lambda age: killed(15, age))
        ends = [rng.choice(bystanders)(rng.uniform(4, 5)) for _ in range(rng.randint(2, 9))]
        culprit = rng.randrange(len(ends))
        ends[culprit] = end(rng.uniform(4, 5))
        assert verdict(*ends) == [("rank_lost", (culprit,), cause)]


@pytest.mark.parametrize(
    "ends",
    [
        [finished(), finished()],
        [killed(signal.SIGTERM), killed(signal.SIGTERM, 4.0)],
        [raised("KeyboardInterrupt"), raised(CLOSED, 4.9)],
        [killed(signal.SIGTERM, 35.0), killed(signal.SIGKILL)],
        [killed(None), killed(signal.SIGTERM, 4.99)],
        [raised("RuntimeError: preempted", asked_to_stop=True), killed(signal.SIGTERM)],
        [raised("RuntimeError: DataLoader worker (pid 5) is killed by signal: Terminated."), killed(signal.SIGTERM)],
    ],
    ids=["finished", "SIGTERM", "Ctrl-C", "grace ran out", "status missed", "own handler", "workers first"],
)
def test_an_interruption_is_no_failure(ends):
    assert verdict(*ends) == []


def test_the_first_of_two_errors_and_all_that_share_it():
    ends = raised("KeyError: 1", 4.0), raised("ValueError: 2", 5.0), raised("ValueError: 3", 4.5)
    assert verdict(*ends) == [("rank_lost", (1, 2), "exception")]


@pytest.mark.parametrize("first", [killed(None), killed(signal.SIGTERM)], ids=["status missed", "lone SIGTERM"])
def test_a_kill_that_a_neighbour_noticed(first):
    assert verdict(raised(CLOSED, 5.01), first, killed(signal.SIGTERM, 4.0)) == [("rank_lost", (1,), "signal")]


def test_a_silent_early_exit():
    assert verdict(raised(CLOSED, 4.0), finished()) == [("rank_lost", (1,), "exit")]


@pytest.mark.parametrize("error", ["NCCL operation timed out", "Operation timed out after 600012 ms"])
def test_a_rank_that_times_out_on_nccl2_was_waiting(error):
    ends = raised(f"torch.distributed.DistBackendError: {error}", 9.0), raised("ValueError: bad", 1.0)
    assert verdict(*ends) == [("hang", (1,), "blocked")]


def test_victims_alone_blame_nobody():
    assert verdict(raised(CLOSED), raised(CLOSED)) == [("rank_lost", (), "exception")]


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "Lower the batch"),
        ("RuntimeError: CUDA error: invalid device ordinal", "set_device"),
        ("RuntimeError: No CUDA GPUs are available", "nvidia-smi"),
        ("torch.AcceleratorError: CUDA error: unspecified launch failure", "Xid"),
        ("RuntimeError: CUDA error: device-side assert triggered", "bad index"),
    ],
)
def test_cudas_errors_come_with_the_gpus_last_readings(error, advice):
    gpu = GpuReading(index=3, uuid="GPU-a", name="H100", memory_used_bytes=79 << 30, memory_total_bytes=80 << 30)
    job = job_of()
    job.apply(node(rank(0, 1, gpu=3), gpus=(gpu,)), job.now)
    job.apply(node(rank(0, 1, gpu=3, alive=False, state=RankState.FAILED, **raised(error))), job.now)
    job.advance(job.now, final=True)
    (change,) = DetectorRunner().judge(job, 0.0)
    assert advice in change.after.advice
    assert dict(change.after.details)["gpu"] == "H100, last read at 79.0 of 80.0 GiB used"


def test_a_crash_and_its_restart_in_one_report_still_open_and_resolve():
    job, detectors = job_of(rank(0, 1, [record(1)])), DetectorRunner()
    old = rank(0, 1, alive=False, state=RankState.FAILED, **raised("ValueError: bad"))
    states = []
    for tick in range(8):
        job.apply(node(old, rank(0, 1, [record(1)], pid=555)), job.now)
        job.advance(1000 + tick / 2)
        states += [(change.after.id, change.after.state.value) for change in detectors.judge(job, 0.0)]
    assert sorted(set(states)) == [("rank_lost-1", "open"), ("rank_lost-1", "resolved")]


@pytest.mark.parametrize(
    ("number", "phase", "is_explained"),
    [(signal.SIGABRT, Phase.EXIT, True), (signal.SIGABRT, Phase.FORWARD, False), (signal.SIGKILL, Phase.EXIT, False)],
)
def test_an_abort_after_training_is_explained(number, phase, is_explained):
    (finding,) = findings(killed(number) | {"phase": phase}, finished())
    assert (finding.ranks, finding.cause) == ((0,), "signal")
    assert ("needed Python as it shut down" in finding.advice) is is_explained
