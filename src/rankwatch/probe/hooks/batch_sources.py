"""Times the code that makes the batches where no `DataLoader` does, and reads their size from the model's input.

`timing/line_follower.py` does both by following the script's lines. That costs time, so this hook decides after a step
whether the next one needs it, when to search for the model again, and when to give up.
"""

import atexit
from threading import get_ident

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.line_follower import LineFollower
from rankwatch.probe.timing.strides import next_multiple, stride_for
from rankwatch.probe.timing.timeline import NEVER

MAX_COSTLY_PASSES = 8  # Give up after this many forward passes in a row before which too many lines ran.
# The most calls to search through. The first search begins as the optimizer is built, so it may run into other setup.
FIRST_SEARCH_EVENTS, SEARCH_EVENTS = 100_000, 2_000_000
MAX_MISSES = 3  # Searches that find no model, or steps that don't call it. Each search waits 4 times longer.
MIN_STEP_SECONDS = 0.005  # Following costs some tens of microseconds a step, which is over 1% of a shorter one.
REVIEW_STEPS, REVIEW_SECONDS = 8, 0.25  # The least time between looks at whether to begin following a job.
PREPARING_SHARE = 0.1  # Follow a job with a `DataLoader` if this much of a step lies between the fetch and the model.


def install(context: HookContext, hook: Hook) -> None:
    follower = LineFollower(context, hook)
    policy = _FollowPolicy(context, hook, follower)
    hook.bracket(torch.optim.Optimizer, "add_param_group", lambda *_: True, lambda *_: policy.see_optimizer())
    hook.bracket(torch.utils.data.DataLoader, "__init__", lambda *_: policy.see_loader())
    hook.bracket(torch.utils.data.DataLoader, "_get_iterator", lambda *_: policy.see_loader())
    context.when_imported("torch._dynamo.eval_frame", hook, follower.see_dynamo)
    context.full_steps.append(policy.next_step)
    context.on_fork += [follower.reset, policy.reset]
    context.on_close.append(lambda _failed: follower.lines.stop())
    atexit.register(follower.lines.stop)


class _FollowPolicy:
    def __init__(self, context: HookContext, hook: Hook, follower: LineFollower) -> None:
        self._context, self._hook, self._follower = context, hook, follower
        self.reset()

    def reset(self) -> None:
        timeline = self._timeline = self._context.timeline
        self._inputs = self._context.inputs
        timeline.review, timeline.review_at = self._hook.guarded(self._review), 1
        self._inputs.on_first_rollout = self._hook.guarded(self._search_early)
        self._has_loader = self._prepares = self._follows = False
        self._searches = self._search_at = self._misses = 0
        self._reviewed = (0, 0.0)  # The step and the time.

    def next_step(self) -> int:
        return self._timeline.steps + 1 if self._follows else NEVER

    def see_optimizer(self) -> None:
        if not self._has_loader:
            self._search_early()

    def see_loader(self) -> None:
        self._has_loader = True
        if self._may_search_early():
            self._follower.lines.stop()

    def _may_search_early(self) -> bool:
        return self._follower.path is None and not self._timeline.steps and get_ident() == self._timeline.thread

    def _search_early(self) -> None:
        """Search before the first step has ended, so that its samples are counted too."""
        if self._may_search_early():
            self._follower.search(FIRST_SEARCH_EVENTS)

    def _review(self) -> None:
        """After a step: decide whether to follow the next one, and recover if this one was lost."""
        timeline, follower = self._timeline, self._follower
        if timeline.on_training is not None:  # A search looks for a call with gradients on, which inference lacks.
            timeline.review_at = REVIEW_STEPS
            if timeline.steps >= REVIEW_STEPS:
                self._give_up("in a job with no optimizer")
            return
        (step, at), self._reviewed = self._reviewed, (timeline.steps, timeline.clock.at)
        seconds = timeline.clock.at - at if 0 < step < timeline.steps else None
        step_seconds = seconds and seconds / (timeline.steps - step)
        if seconds and timeline.batches.preparing_seconds > PREPARING_SHARE * seconds:
            self._prepares = True
        timeline.batches.preparing_seconds = 0.0
        has_called = follower.end_step(step_seconds)
        is_wanted = self._follows = self._is_wanted(step_seconds)
        timeline.is_routine &= not is_wanted
        stride = max(stride_for(REVIEW_SECONDS, step_seconds or REVIEW_SECONDS), REVIEW_STEPS)
        timeline.review_at = next_multiple(timeline.steps, 1 if is_wanted else stride)
        self._misses = 0 if has_called else self._misses + is_wanted
        is_intact = is_wanted and follower.lines.is_intact()
        has_moved = self._misses >= (1 if is_intact else MAX_MISSES)  # The script has gone on to another loop.
        if not is_wanted:
            follower.lines.stop()
            self._inputs.on_forward = None
        elif follower.costly_passes >= MAX_COSTLY_PASSES:
            self._give_up("following its lines would slow it")
        elif follower.path is not None and (not has_moved or timeline.steps < self._search_at):
            if not is_intact:
                follower.follow()
        elif follower.path is None and self._searches == MAX_MISSES:
            self._give_up("no call of a module was seen, or Python can't be traced here")
        elif timeline.steps >= self._search_at:
            self._search_at = timeline.steps + 4**self._searches
            self._searches += 1
            follower.search(SEARCH_EVENTS)
        else:
            follower.lines.stop()

    def _is_wanted(self, step_seconds: float | None) -> bool:
        batches = self._timeline.batches
        if not batches.last_passes:
            return False
        if not self._inputs.is_wrapped:  # Then nothing else sees the model's input.
            return not batches.last_claimed or batches.needs_inputs
        is_long = step_seconds is None or step_seconds >= MIN_STEP_SECONDS
        return is_long and (not batches.last_claimed or self._prepares)

    def _give_up(self, reason: str) -> None:
        timeline = self._timeline
        self._follower.lines.stop()
        timeline.review_at, self._follows = NEVER, False
        if not timeline.batches.last_claimed and "data" not in self._context.info.sections:
            has_size = self._inputs.is_wrapped or timeline.on_training is not None
            count = "" if has_size else ", and report its size with rankwatch.count()"
            self._context.say_once(
                "unseen-batches",
                f"can't time the code that makes the batches ({reason}), so it counts as forward or other. "
                f'Wrap it in rankwatch.section("data"){count}.',
            )
