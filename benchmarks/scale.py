"""One real hub on one core, fed over its real protocol by simulated agents on another.

The job trains at a step a second. Then a rank turns slow, recovers, and another hangs. /metrics is scraped throughout.
"""

import argparse
import asyncio
import gc
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.agents import CULPRIT_LINE, GPUS, Agent, Training
from support.jobs import LOCAL, free_port
from verdict import conclude

from rankwatch.detectors.liveness.hang_timeout import MIN_HANG_TIMEOUT_SECONDS
from rankwatch.hub.http.access import allow_many_connections

TOKEN = "the-simulated-jobs-token"
# The steady part is long enough for one round of consistency checks on 16,384 ranks.
JOIN_SECONDS, WARM_SECONDS, STEADY_SECONDS = 4, 15, 64
SCRAPE_SECONDS = 3  # Far more often than Prometheus scrapes, so that some scrapes meet the hub at its busiest.


@dataclass
class Result:
    cores: float = 0.0
    peak_bytes: int = 0
    steps_behind: int = 0
    straggler_seconds: float = 0.0
    hang_seconds: float = 0.0
    scrape_seconds: list = field(default_factory=list)
    series: int = 0
    findings: list = field(default_factory=list)


def fetch_metrics(port):
    started_at = time.monotonic()
    with LOCAL.open(f"http://127.0.0.1:{port}/metrics") as reply:
        text = reply.read()
    judged = float(text.partition(b"\nrankwatch_step_duration_seconds_count")[2][:100].split()[1])
    return time.monotonic() - started_at, text.count(b"\nrankwatch_"), int(judged)


async def scrape(prometheus, port, training, result):
    """Scrape /metrics repeatedly, from another process, so that the simulated agents' load isn't in the timing."""
    while True:
        step = training.step
        seconds, series, judged = await asyncio.wrap_future(prometheus.submit(fetch_metrics, port))
        result.scrape_seconds.append(seconds)
        result.series, result.steps_behind = max(result.series, series), max(result.steps_behind, step - judged)
        await asyncio.sleep(SCRAPE_SECONDS)


async def until_said(agent, words):
    """Wait until the job's console has printed these words, and return how long that took."""
    started_at = time.monotonic()
    while not any(words in text for text in agent.console):
        assert time.monotonic() - started_at < 90, f"the console never said {words}: {agent.console}"
        await asyncio.sleep(0.05)
    return time.monotonic() - started_at


async def until_found(session, **fields):
    started_at = time.monotonic()
    while not any(fields.items() <= finding.items() for finding in await findings(session)):
        assert time.monotonic() - started_at < 90, f"no finding with {fields}"
        await asyncio.sleep(0.25)
    return time.monotonic()


async def findings(session):
    async with session.get("/api/v1/findings") as reply:
        return (await reply.json())["findings"]


async def drive(tasks, prometheus, ranks, hub, http_port, agents_port):
    training, result = Training(ranks), Result()
    agents = [Agent(training, number) for number in range(ranks // GPUS)]
    gc.freeze()
    delays = [JOIN_SECONDS * number / len(agents) for number in range(len(agents))]
    address = "127.0.0.1", agents_port
    running = [tasks.create_task(agent.run(address, TOKEN, at)) for agent, at in zip(agents, delays, strict=True)]
    await asyncio.sleep(JOIN_SECONDS + 2)
    training.step_at = time.monotonic()
    running.append(tasks.create_task(training.run()))
    async with aiohttp.ClientSession(f"http://127.0.0.1:{http_port}") as session:
        await asyncio.sleep(WARM_SECONDS)
        running.append(tasks.create_task(scrape(prometheus, http_port, training, result)))
        cpu_seconds = sum(hub.cpu_times()[:2])
        await asyncio.sleep(STEADY_SECONDS)
        result.cores = (sum(hub.cpu_times()[:2]) - cpu_seconds) / STEADY_SECONDS

        training.slow, step = ranks // 3, training.step
        while training.step == step:  # The step under way is not slowed yet.
            await asyncio.sleep(0.01)
        began_at = training.step_at
        result.straggler_seconds = await until_found(session, kind="straggler", ranks=[training.slow]) - began_at
        await until_said(agents[0], f"{CULPRIT_LINE.file}:{CULPRIT_LINE.line}")
        training.slow = None
        await until_found(session, kind="straggler", state="resolved")

        training.stuck = 2 * ranks // 3
        found_at = await until_found(session, kind="hang", ranks=[training.stuck])
        result.hang_seconds = found_at - training.step_at - MIN_HANG_TIMEOUT_SECONDS
        await until_said(agents[0], "HANG")
        await asyncio.sleep(5)
        result.findings = [finding["id"] for finding in await findings(session)]
    result.peak_bytes = 1024 * int(Path(f"/proc/{hub.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    for task in running:
        task.cancel()
    return result


async def supervise(*arguments):
    with ProcessPoolExecutor(1) as prometheus:
        prometheus.submit(int).result()  # It forks now, while there is little to copy.
        async with asyncio.TaskGroup() as tasks:
            return await drive(tasks, prometheus, *arguments)


def measure(ranks, cores):
    http_port, agents_port = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TOKEN": TOKEN, "DIR": folder}
        settings |= {"LISTEN": f"127.0.0.1:{http_port}", "LISTEN_AGENTS": f"127.0.0.1:{agents_port}"}
        environment = os.environ | {f"RANKWATCH_{name}": value for name, value in settings.items()}
        os.sched_setaffinity(0, cores[-1:])
        hub = psutil.Popen([sys.executable, "-m", "rankwatch", "hub"], env=environment, stderr=-1)
        os.sched_setaffinity(0, cores[:-1])
        try:
            assert b"serving on" in hub.stderr.readline()
            return asyncio.run(supervise(ranks, hub, http_port, agents_port))
        finally:
            hub.kill()
            sys.stderr.buffer.write(hub.communicate()[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[205, 2048], help="the last is held to the targets")
    cores, results = sorted(os.sched_getaffinity(0)), []
    allow_many_connections()
    for nodes in parser.parse_args().nodes:
        results.append(last := measure(nodes * GPUS, cores))
        print(
            f"{nodes * GPUS:6,} ranks: {last.cores:.0%} of a core, {last.peak_bytes / 1e6:.0f} MB, "
            f"at most {last.steps_behind} steps behind, {last.series:,} series in at most "
            f"{max(last.scrape_seconds):.2f} s; straggler in {last.straggler_seconds:.1f} s, "
            f"hang {last.hang_seconds:.1f} s after the hang timeout",
            flush=True,
        )
    first = results[0]
    checks = {
        "keeps up on one core": last.cores < 1 and last.steps_behind <= 5,
        "stays within 1 GB": last.peak_bytes < 1e9,
        "names the straggler within 10 s": last.straggler_seconds < 10,
        "names the hang's culprit within 10 s of the hang timeout": last.hang_seconds < 10,
        "answers /metrics in under a second": max(last.scrape_seconds) < 1,
        f"finds nothing else: {last.findings}": last.findings == ["straggler-1", "hang-1"],
        f"CPU grows at most 12-fold: {last.cores / first.cores:.1f}": last.cores <= 12 * first.cores,
        f"memory too: {last.peak_bytes / first.peak_bytes:.1f}": last.peak_bytes <= 12 * first.peak_bytes,
    }
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
