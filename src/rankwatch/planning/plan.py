"""A plan, and how it is printed."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from rankwatch.base.text import plural, printable, size
from rankwatch.planning import blocks
from rankwatch.planning.blocks import Block, Segment

_Model = TypeVar("_Model", bound=nn.Module)
_LISTED_SEGMENTS = 12  # With the rest of the plan, they fit one screen.
_SAME_RATIO = 0.03  # An alternative whose recompute ratio is this close to the plan's is not shown.


@dataclass(frozen=True, repr=False)
class Plan:
    """Which blocks of a model to recompute, and the memory that this saves.

    `baseline_bytes` and `planned_bytes` are the peak of one forward and backward pass. They exclude the weights, their
    gradients and the inputs.
    """

    baseline_bytes: int
    planned_bytes: int
    recompute_ratio: float  # The share of the forward pass's work that runs twice, from 0 to 1.
    segments: tuple[Segment, ...]
    budget: float | None
    weight_bytes: int
    gradient_bytes: int
    alternatives: tuple[tuple[float, int], ...]  # Other ratios, with their estimated bytes.
    model_name: str
    is_training: bool
    has_cache: bool
    unmeasured_layers: tuple[str, ...] = ()  # Layers whose kernels take much memory that the peaks don't include.

    @property
    def warning(self) -> str | None:
        """Why the peaks can't be trusted for this model, or None if they can."""
        if not self.unmeasured_layers:
            return None
        first, *others = self.unmeasured_layers
        return (
            f"This plan can't be trusted: {first}{f' and {len(others)} more' if others else ''} may take ten times "
            "the predicted memory, in a workspace that the planner can't see. Measure the real peak with "
            "rankwatch.benchmark."
        )

    def apply(self, model: _Model) -> _Model:
        """Make the model follow this plan and no earlier one. It is changed in place, and returned."""
        blocks.install(blocks.unwrap(model), self.segments)
        return model

    def remove(self, model: _Model) -> _Model:
        """Undo `apply`."""
        blocks.remove(blocks.unwrap(model))
        return model

    def __repr__(self) -> str:
        lines = [f"{self.model_name}: {self._verdict()}"]
        if self.warning:
            lines.append(f"  {self.warning}")
        if self.segments or self.budget is not None:
            lines += self._trade_off()
        if self.segments:
            lines += self._segment_lines()
        lines.append(
            f"  Not counted: {size(self.weight_bytes)} of weights, {size(self.gradient_bytes)} of gradients, "
            "the optimizer's state and the inputs."
        )
        if not self.is_training:
            lines.append("  The model is in eval mode. For training's figures, call model.train() and plan again.")
        if self.has_cache:
            lines.append("  The model returns a key-value cache, which no plan can free. Try use_cache=False.")
        return "\n".join(map(printable, lines))

    def _verdict(self) -> str:
        baseline = size(self.baseline_bytes)
        if self.segments:
            return (
                f"activations peak at {size(self.planned_bytes)} instead of {baseline}, "
                f"for running {self.recompute_ratio:.0%} of the forward pass twice"
            )
        if self.budget is not None:
            return f"activations peak at {baseline}, which fits the budget, so nothing is recomputed"
        return f"nothing can be saved by recomputing its submodules. Activations peak at {baseline}."

    def _trade_off(self) -> list[str]:
        rows = [(self.recompute_ratio, self.planned_bytes, "this plan")]
        if self.segments:
            rows.append((0.0, self.baseline_bytes, ""))
        for ratio, estimate in self.alternatives:
            more_work = ratio > self.recompute_ratio
            is_trade = more_work == (estimate < self.planned_bytes) and (self.budget is not None or not more_work)
            if is_trade and abs(ratio - self.recompute_ratio) > _SAME_RATIO:
                rows.append((ratio, estimate, "estimated"))
        lines = [f"  {ratio:>10.0%}  {size(peak):>11}  {remark}".rstrip() for ratio, peak, remark in sorted(rows)]
        return ["  recomputed  activations", *lines]

    def _segment_lines(self) -> list[str]:
        count = sum(map(len, self.segments))
        lines = [f"  {plural(count, 'block')} in {plural(len(self.segments), 'segment')}:"]
        for segment in self.segments[:_LISTED_SEGMENTS]:
            first, last = _name(segment[0]), _name(segment[-1])
            lines.append(f"    {first} to {last} ({len(segment)} blocks)" if len(segment) > 1 else f"    {first}")
        if len(self.segments) > _LISTED_SEGMENTS:
            lines.append(f"    and {len(self.segments) - _LISTED_SEGMENTS} more, in plan.segments")
        return lines


def _name(block: Block) -> str:
    return f"{block.name} [call {block.turn + 1}]" if block.turns > 1 else block.name
