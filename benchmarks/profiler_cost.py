"""What a profile costs a real job beyond its profiled steps. The status is 1 if that is half a second or more.

The cost is the wall-clock time by which steps run longer than usual, from the profile's warm-up until the hub has saved
it. So it includes whatever other threads and processes take from the training thread.
"""

import json
import secrets
import sys
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from urllib.request import Request

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.jobs import LOCAL
from turns import launching
from verdict import conclude

from rankwatch.schema.profile import DEFAULT_STEPS, PROFILE_ROUTE, SETTLING_STEPS, WARM_UP_STEPS

LIMIT_SECONDS = 0.5
PROFILES = 5
QUIET_STEPS = 25  # The usual step is the mean of this many before a profile, and as many after it is saved.
PROFILE_FILES = "*/profile-step-*.json"
TOKEN = secrets.token_hex()


class Step(NamedTuple):
    wall: float
    thread_cpu: float
    process_cpu: float
    children_cpu: float
    profiles: int  # How many the hub has saved.
    resident_bytes: int


class Profile(NamedTuple):
    """All in seconds."""

    usual_step: float
    profiled_step: float
    cost: float
    pause: float  # The part of the cost that is in the last profiled step, at whose end the recording stops.
    blocked: float  # The part in which the training thread didn't run, as when it waited for the GIL or for a core.
    other_threads: float
    builder: float
    saved_after: float


def measure(steps, number, first):
    """The figures of the job's profile of this number, which begins at step `first`. `steps` has each by its number."""
    opened, last = first - WARM_UP_STEPS - 1, first + DEFAULT_STEPS - 1
    saved = next(index for index in steps if steps[index].profiles >= number)
    quiet = [steps[index + offset] for index in range(QUIET_STEPS) for offset in (opened - QUIET_STEPS, saved + 1)]
    profiled = [steps[index] for index in range(first, last)]
    around = [steps[index] for index in range(opened, saved + 1) if not first <= index <= last]

    def excess(clock):
        usual = len(around) * fmean(map(clock, quiet)) + median(map(clock, profiled))
        return sum(map(clock, [*around, steps[last]])) - usual

    profiled_step = median(step.wall for step in profiled)
    return Profile(
        usual_step=fmean(step.wall for step in quiet),
        profiled_step=profiled_step,
        cost=excess(lambda step: step.wall),
        pause=steps[last].wall - profiled_step,
        blocked=excess(lambda step: step.wall - step.thread_cpu),
        other_threads=excess(lambda step: step.process_cpu - step.thread_cpu),
        builder=sum(steps[index].children_cpu for index in range(last, saved + QUIET_STEPS)),
        saved_after=sum(steps[index + 1].wall for index in range(last, saved)),
    )


def take_quiet_steps(job):
    job.until_steps(job.status()["steps"] + QUIET_STEPS + SETTLING_STEPS)


def take_profile(job):
    """Ask for a profile as `rankwatch profile` does, and return its first step once it is saved."""
    earlier = set(job.runs.glob(PROFILE_FILES))
    url, headers = f"http://127.0.0.1:{job.port}{PROFILE_ROUTE}", {"Authorization": f"Bearer {TOKEN}"}
    LOCAL.open(Request(url, b"{}", headers | {"Content-Type": "application/json"})).close()
    job.until(lambda: set(job.runs.glob(PROFILE_FILES)) - earlier, "the profile")
    take_quiet_steps(job)
    table = json.loads(job.get(PROFILE_ROUTE))
    (window,) = table["windows"]
    if window["steps"] != DEFAULT_STEPS or not table["rows"]:
        raise SystemExit(f"the profile isn't whole: {table['notes']}")
    return window["first_step"]


def main():
    with launching() as jobs:
        job = jobs.start([sys.executable, Path(__file__).with_name("profiler_cost_job.py")], RANKWATCH_TOKEN=TOKEN)
        job.until_steps(2 * QUIET_STEPS)
        first_steps = [take_profile(job) for _ in range(PROFILES)]
        job.tell("stop")
        steps = {number: Step(*step) for number, step in enumerate(job.finish().saved("steps"), 1)}
    profiles = [measure(steps, number, first) for number, first in enumerate(first_steps, 1)]
    print("seconds".ljust(8), *(name.replace("_", " ").rjust(14) for name in Profile._fields))
    middle = Profile(*map(median, zip(*profiles, strict=True)))
    for title, profile in [*enumerate(profiles, 1), ("median", middle)]:
        print(str(title).ljust(8), *(f"{seconds:14.3f}" for seconds in profile))
    added = [step.resident_bytes - steps[QUIET_STEPS].resident_bytes for step in steps.values()]
    print(
        f"resident memory grew by {max(added) / 2**20:.0f} MiB at most, and by {added[-1] / 2**20:.0f} MiB at the end"
    )
    return conclude(
        {
            f"a profile costs under {LIMIT_SECONDS} s beyond its steps": middle.cost < LIMIT_SECONDS,
            f"no profile pauses the job for {LIMIT_SECONDS} s": max(one.pause for one in profiles) < LIMIT_SECONDS,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
