"""Groups optimizer calls into updates of the model, and ends a step at the last call of an update.

An update is a run of optimizer calls with no fetch, forward pass or backward pass beginning between them. DeepSpeed's
ZeRO makes one call for each parameter group, and a script may have an optimizer for each parameter.

Nothing marks a call as the last one, so an update is expected to have as many calls as the previous ones. If it has
more, the step is published again after each of them. If it has fewer, the step ends when the next one begins.
"""

from typing import Any

from rankwatch.probe.timing.timeline import Timeline

# After one backward pass, a script may update the same parameters this many more times within the step. If it goes on,
# its passes are of a kind that no hook sees, and each call is a step.
MAX_REPEATS = 3


class Updates:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.number = 0  # Of the current update.
        self.main_updates = 0  # How many updates have included the main optimizer.
        self._updated: set[int] = set()  # For each call of this update, the id of its first parameter.
        self._repeats_left = 0
        self._has_main = self._has_ended = False
        # Calls outside a backward pass: in this update, in the last one that was a step, and to be waited for.
        self._calls = self._expected_calls = 0
        self._last_calls: int | None = None

    @property
    def is_single(self) -> bool:
        """Whether this update has ended a step with one call after a backward pass, as the one before it did."""
        is_one_call = self._calls == self._expected_calls == self._last_calls == 1
        return self._has_ended and is_one_call and self._repeats_left == MAX_REPEATS

    def begin_call(self, groups: list[dict[str, Any]]) -> None:
        """Add a call that has updated these parameter groups to the current update, or begin another."""
        first = 0
        for group in groups:  # ZeRO-3 leaves all groups but one empty.
            if parameters := group["params"]:
                first = id(parameters[0])
                break
        timeline = self._timeline
        if timeline.passes == timeline.passes_at_update:
            self._repeats_left -= first in self._updated
            if self._repeats_left >= 0:
                self._updated.add(first)
                return
            timeline.end_due_step()
        if self._has_main:
            # The smaller of the last two counts, so that a rare extra call doesn't make the next step late.
            calls, last = self._calls, self._last_calls
            self._expected_calls = calls if last is None or calls < last else last
            self._last_calls = calls
        self.number += 1
        timeline.passes_at_update, self._updated = timeline.passes, {first}
        self._repeats_left = MAX_REPEATS if timeline.passed_backward and not timeline.captured_backward else 0
        self._has_main = self._has_ended = False
        self._calls = 0

    def end_call(self, is_main: bool, in_backward: bool) -> None:
        """End the step if this call completes an update that includes the main optimizer."""
        timeline = self._timeline
        self._calls += not in_backward
        if is_main and not self._has_main:
            self._has_main = True
            self.main_updates += 1
        if not self._has_main or timeline.ended_by_hand:
            return
        if self._has_ended:
            timeline.clock.publish(timeline.steps, timeline.rates)
        elif in_backward or self._calls < self._expected_calls:
            timeline.due_step, timeline.due_after_backward = self._end_step, in_backward and not self._expected_calls
        else:
            timeline.due_step = None
            self._end_step()

    def _end_step(self) -> None:
        self._has_ended = True
        self._timeline.end_step()
