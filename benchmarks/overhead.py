"""The time that the probe adds to a tiny step.

Two processes, one watched and one not, take turns at short bursts of steps on one core, so that both meet the
same noise.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

BURST_STEPS = 200


def work() -> None:
    import torch
    from torch.utils.data import DataLoader

    import rankwatch

    torch.set_num_threads(1)
    rankwatch.init()
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader([(torch.randn(8, 16), torch.randn(8, 1))] * BURST_STEPS, batch_size=None)
    cores, monitor_started = os.sched_getaffinity(0), False
    core = max(cores)
    for _ in sys.stdin:
        os.sched_setaffinity(0, {core} if monitor_started else cores)
        monitor_started = True  # It inherits the first burst's affinity.
        started = time.perf_counter()
        for x, y in loader:
            loss = torch.nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print((time.perf_counter() - started) / BURST_STEPS, flush=True)


def launch_pair(bursts: int, folder: str) -> list[list[float]]:
    environment = os.environ | {"RANKWATCH_DIR": folder, "RANKWATCH_LISTEN": "127.0.0.1:0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, __file__, "--work"], env=environment | {"RANKWATCH_DISABLE": off}, **pipes)
        for off in ("true", "false")
    ]
    times: list[list[float]] = [[], []]
    for _ in range(2 * bursts):
        for worker, own in zip(workers, times, strict=True):
            print(file=worker.stdin, flush=True)
            own.append(float(worker.stdout.readline()))
    consoles = [worker.communicate()[1] for worker in workers]
    if f"after {2 * bursts * BURST_STEPS:,} steps" not in consoles[1] or "turned off" in consoles[1]:
        raise SystemExit(f"the watched process wasn't watched:\n{consoles[1]}")
    return [own[bursts:] for own in times]  # The first half covers the start of the agent and the hub.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=9)
    parser.add_argument("--bursts", type=int, default=30)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work()
        return
    plain, added = [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.launches):
            off, on = launch_pair(options.bursts, folder)
            plain.append(statistics.median(off) * 1e6)
            added.append(statistics.median(b - a for a, b in zip(off, on, strict=True)) * 1e6)
    step, cost = statistics.median(plain), statistics.median(added)
    print(f"step without rankwatch  {step:6.1f} µs")
    print(f"added by rankwatch      {cost:6.1f} µs  ({min(added):.1f} to {max(added):.1f} over the launches)")
    print(f"ratio                   {1 + cost / step:6.3f}")


if __name__ == "__main__":
    main()
