"""The time that the checks add to a 50 ms step of a model with 100 million parameters, in 5,000 tensors or fewer.

A CPU can't train that model in 50 ms. So every parameter is in DDP and in the optimizer, one layer computes, and the
rest of the step reads through memory, which leaves the probe's code as cold as real work does. The process is one of
two ranks of torch's fake process group, so that no peer's noise is in the figure.

The cost is far below the noise of a step, so it is timed where it is spent: as the CPU time of each call into the
probe. The loss is read in every other step, and its cost is what that adds to the hook on the backward pass.
It runs without the C extension, whose short path skips the hooks that are timed here. Long steps never take that path.
"""

import argparse
import hashlib
import importlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from statistics import median

PARAMETERS, BATCH = 100_000_000, 32
STEP_SECONDS = 0.050
WARM_UP_STEPS = 128
EVICTED_BYTES = 64 << 20
BACKWARD = "run_backward"
EXTENSION = "rankwatch.probe.native._native"


class Stopwatch:
    def __init__(self) -> None:
        self.steps: list[Counter] = [Counter()]
        self._running: set[str] = set()

    def timed(self, name, function, detail=None):
        def call(*arguments):
            if name in self._running or threading.current_thread() is not threading.main_thread():
                return function(*arguments)
            self._running.add(name)
            started = time.thread_time()
            result = function(*arguments)
            seconds = time.thread_time() - started
            self._running.remove(name)
            self.steps[-1].update({name: seconds, detail: seconds})
            return result

        return call


def work(steps: int, tensors: int) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.utils.data import DataLoader

    sys.modules[EXTENSION] = None  # Its import then fails, as if it hadn't been built.
    importlib.import_module("rankwatch.probe.native")
    del sys.modules[EXTENSION]
    import rankwatch
    from rankwatch import api
    from rankwatch.probe.guard import Hook
    from rankwatch.schema.checks import LISTED_BATCHES, CheckLive

    layers = tensors // 2
    width = round((PARAMETERS / layers) ** 0.5)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers[0](x)

    stopwatch = Stopwatch()
    bracket, guarded = Hook.bracket, Hook.guarded

    def timed_bracket(hook, owner, name, before, after=None, disguise=None):
        after = after and stopwatch.timed("probe", after)
        bracket(hook, owner, name, stopwatch.timed("probe", before, name), after, disguise)

    Hook.bracket = timed_bracket
    Hook.guarded = lambda hook, function: stopwatch.timed("probe", guarded(hook, function))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    rankwatch.init()
    model = nn.parallel.DistributedDataParallel(Model(), init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    ballast, context = torch.ones(EVICTED_BYTES // 4), api._probe and api._probe.context
    if context:
        data, skips = context.checks.data, context.checks.skips
        for owner, name in ((data, "take"), (data, "hold_batch"), (data, "hold_input"), (skips, "see_pass")):
            setattr(owner, name, stopwatch.timed("checks", getattr(owner, name)))
        context.timeline.check = stopwatch.timed("checks", context.timeline.check, "round")
    loader = DataLoader(torch.randn(BATCH * (WARM_UP_STEPS + steps), width), BATCH, shuffle=True)
    began = ended = time.perf_counter()
    for step, batch in enumerate(loader, 1):
        if context:
            context.checks.reads_losses = step % 2 == 0
        with model.no_sync():  # Copying 400 MB of gradients into buckets would take longer than the step.
            loss = model(batch).square().mean()
        optimizer.zero_grad()
        ballast.sum()
        loss.backward()
        ballast.sum()
        time.sleep(max(ended + STEP_SECONDS - time.perf_counter(), 0.0) if context else 0.0)
        optimizer.step()
        ended += STEP_SECONDS if time.perf_counter() - ended < 2 * STEP_SECONDS else time.perf_counter() - ended
        stopwatch.steps.append(Counter())
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
    seconds = (time.perf_counter() - began) / steps
    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().numpy())
    print(weights.hexdigest())
    if context:
        if context.info.broken_hooks or context.slot.live[CheckLive.WRITTEN] < WARM_UP_STEPS:
            raise SystemExit("the checks didn't run")
        if not all(step[BACKWARD] for step in stopwatch.steps[:-1]):
            raise SystemExit("some steps didn't go through the hooks that are timed")
        millions = sum(p.numel() for p in model.parameters()) / 1e6
        print(f"parameters              {millions:6.1f} million, in {2 * layers:,} tensors")
        print(f"step                    {seconds * 1e3:6.1f} ms")
        once = sum(step["checks"] for step in stopwatch.steps[:WARM_UP_STEPS])
        print(f"the first {WARM_UP_STEPS} steps     {once * 1e3:6.1f} ms in all, apart from naming the parameters")
        report("while samples are listed", stopwatch.steps[WARM_UP_STEPS:LISTED_BATCHES], seconds)
        report("afterwards", stopwatch.steps[LISTED_BATCHES:-1], seconds)


def report(title: str, steps: list[Counter], step_seconds: float) -> None:
    rounds = [step["round"] for step in steps[1::2] if step["round"]]
    in_rounds = sum(step["checks"] for step in steps) / len(steps)
    pairs = zip(steps[::2], steps[1::2], strict=False)
    losses = median(read[BACKWARD] - unread[BACKWARD] for unread, read in pairs)
    others = median(step["probe"] for step in steps[::2])
    print(f"{title}:")
    print(f"a round                 {median(rounds) * 1e6:6.0f} µs, in one step of {len(steps) / len(rounds):.0f}")
    for name, seconds in (
        ("rounds and batches", in_rounds),
        ("losses", losses),
        ("all checks", in_rounds + losses),
        ("the probe's other hooks", others),
    ):
        print(f"{name:<23} {seconds * 1e6:6.1f} µs a step  {seconds / step_seconds:.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=768, help="after the warm-up; at least 512")
    parser.add_argument("--tensors", type=int, default=5000)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 512 or options.tensors < 2:
        parser.error("it needs at least 512 steps and 2 tensors")
    if options.work:
        work(options.steps, options.tensors)
        return
    outputs = []
    with tempfile.TemporaryDirectory() as folder:
        for off in ("false", "true"):
            settings = {"RANKWATCH_DIR": folder, "RANKWATCH_LISTEN": "127.0.0.1:0", "RANKWATCH_DISABLE": off}
            settings["RANKWATCH_LISTEN_AGENTS"] = "127.0.0.1:0"
            command = [sys.executable, __file__, "--work", f"--steps={options.steps}", f"--tensors={options.tensors}"]
            done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            outputs.append(done.stdout.splitlines())
    print(*outputs[0][1:], sep="\n")
    if outputs[0][0] != outputs[1][0]:
        raise SystemExit("the weights differ from those of an unwatched run")
    print("weights                 bit for bit those of an unwatched run")


if __name__ == "__main__":
    main()
