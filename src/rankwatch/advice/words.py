"""Phrases that the kinds of advice share."""

from rankwatch.advice.evidence import Evidence
from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.state.critical_path import Part


def per_step(evidence: Evidence, seconds: float) -> str:
    """A loss in the whole run, as `25 ms a step (35% of the time)`."""
    path = evidence.path
    return f"{duration(seconds / path.steps)} a step ({min(seconds / path.seconds, 1):.0%} of the time)"


def each_time(evidence: Evidence, part: Part) -> str:
    """A part that comes now and then, as `800 ms every 25 steps (41% of the time)`."""
    seconds, interval = evidence.seconds(part), evidence.interval_steps(part)
    if interval is None or interval == 1:
        return per_step(evidence, seconds)
    each = duration(seconds / evidence.path.part(part).occurrences)
    return f"{each} every {plural(interval, 'step')} ({min(seconds / evidence.path.seconds, 1):.0%} of the time)"


def on_ranks(ranks: tuple[int, ...]) -> str:
    return f" on {name_ranks(ranks)}, while the others wait" if ranks else ""


def loader_call(evidence: Evidence, **settings: object) -> str:
    """Code that gives the training loader these settings."""
    if evidence.script.trainer == "transformers":
        return f"TrainingArguments(..., {', '.join(f'dataloader_{name}={value}' for name, value in settings.items())})"
    return f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in settings.items())})"
