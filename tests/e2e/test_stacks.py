"""The examples of real training stacks: each is counted right, is silent when healthy, and names a straggler."""

import re
import sys
from dataclasses import dataclass

import pytest
from support.jobs import ROOT, free_port, line_of, need, torchrun

EXAMPLES = ROOT / "examples" / "stacks"


@dataclass(frozen=True)
class Stack:
    script: str
    launcher: str = "torchrun"
    arguments: tuple = ()
    ranks: int = 2
    steps: int = 160  # Long enough for every detector of speed to have had its say.
    samples: int = 16  # In a step of the whole job.
    forward_seconds: float | None = 0.02  # That it sleeps in a step. Backward sleeps twice as long.
    evaluates: bool = False

    def start(self, jobs, **env):
        if self.launcher == "mpirun":
            local = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
            launcher = [need("mpirun", "openmpi-bin"), *local, "-n", self.ranks, sys.executable]
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        elif self.launcher == "own":
            launcher = [sys.executable]
        else:
            launcher = torchrun(self.ranks) + ["-m", "rankwatch.run"] * (self.launcher == "unchanged")
        env |= {"CUDA_VISIBLE_DEVICES": ""}
        return jobs.start([*launcher, EXAMPLES / f"{self.script}.py", *self.arguments], **{"STEPS": self.steps} | env)


STACKS = {
    "trainer": Stack("hf_trainer", "unchanged", steps=24, samples=8, forward_seconds=None, evaluates=True),
    "accelerate": Stack("hf_accelerate", steps=100, samples=32, forward_seconds=0.04, evaluates=True),
    "lightning": Stack("lightning_trainer", evaluates=True),
    "lightning-launcher": Stack("lightning_trainer", "own", evaluates=True),
    "compiled-model": Stack("compiled", arguments=("model",)),
    "compiled-optimizer": Stack("compiled", arguments=("optimizer",)),
    "compiled-step": Stack("compiled", arguments=("step",)),
    "fsdp2-tp": Stack("fsdp2_tp", ranks=4, steps=100),
    "pipeline": Stack("pipeline", ranks=4, steps=100),
    "mpirun": Stack("no_torchrun", "mpirun"),
}
CORE = ("accelerate",)


@pytest.mark.parametrize("name", STACKS)
def test_healthy(jobs, name):
    stack = STACKS[name]
    job = stack.start(jobs, RANKWATCH_LINGER=600)
    job.until(lambda: job.metrics().samples, "a scrape")
    for steps in range(4, stack.steps, 4):  # Each wait has a deadline of its own.
        job.until(lambda steps=steps: job.process.poll() is not None or job.status()["steps"] >= steps, "progress")
    job.until(lambda: job.process.poll() is not None and job.said("finished after"), "the end")
    report = job.report()
    assert job.process.returncode == 0 and not job.said("turned off"), job.console
    assert [finding for finding in report["findings"] if finding["severity"] != "info"] == [], job.console
    assert [rank["steps"] for rank in report["ranks"]] == [stack.steps] * stack.ranks
    assert job.metrics().get("job_samples_total") == stack.steps * stack.samples
    for phases in (rank["phase_seconds"] for rank in report["ranks"]):
        print(name, {phase: round(seconds * 1e3, 1) for phase, seconds in phases.items()})
        assert (phases["eval"] > 0) == stack.evaluates
        assert min(phases["data"], phases["optimizer"], phases["wait"]) > 0
        # Load only adds to a phase, so with time in the wrong one, another falls short of its sleep.
        least = stack.forward_seconds or 10 * phases["data"]
        assert phases["forward"] >= least and phases["backward"] >= (2 if stack.forward_seconds else 1) * least


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in STACKS])
def test_a_straggler(jobs, name):
    job = STACKS[name].start(jobs, STEPS=2000, SLOW_RANK=1)
    job.until(lambda: job.metrics().samples, "a scrape")
    for steps in range(4, 20, 4):  # Each wait has a deadline of its own, since a step of distilgpt2 can take 5 s.
        job.until(lambda steps=steps: job.findings(kind="straggler") or job.status()["steps"] >= steps, "progress")
    finding = job.until_finding(kind="straggler", severity="warning")
    assert (finding["ranks"], finding["phase"]) == ([1], "data"), job.console
    where = job.until(lambda: job.findings(id=finding["id"])[0]["where"], "the line")
    assert (where["file"], where["line"]) == (str(EXAMPLES / "toy.py"), line_of(EXAMPLES / "toy.py", "# Slow storage."))
    assert [found["id"] for found in job.findings() if found["severity"] != "info"] == [finding["id"]], job.console


@pytest.mark.parametrize("part", ["model", "optimizer", "step"])
def test_compiling_meets_no_added_break_recompile_or_warning(jobs, part):
    def compiled(disable):
        stack = Stack("compiled", arguments=(part, "aot_eager"), ranks=1, steps=20)
        console = stack.start(jobs, RANKWATCH_DISABLE=disable, TORCH_LOGS="recompiles").finish().console
        counts = re.search(r"(\d+) graphs, (\d+) graph breaks", console).groups()
        return *map(int, counts), console.count("Recompiling"), len(re.findall(r"Warning|\bW\d{4} ", console))

    (graphs, *troubles), (plain_graphs, *plain_troubles) = compiled("false"), compiled("true")
    assert graphs == plain_graphs > 0
    assert all(own <= plain for own, plain in zip(troubles, plain_troubles, strict=True)), (troubles, plain_troubles)
