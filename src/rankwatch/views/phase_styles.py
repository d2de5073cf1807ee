"""How each phase is drawn on the page, in a terminal and in Grafana, and which phases a view shows."""

from collections.abc import Iterable
from dataclasses import dataclass

from rankwatch.schema.phases import STEP_PHASES, Phase, is_phase_name
from rankwatch.schema.status import RankStatus


@dataclass(frozen=True)
class PhaseStyle:
    heading: str  # A short name, for narrow columns.
    letter: str  # Draws its bar in a terminal that has no colour.
    page: str  # A CSS colour. Most are Okabe and Ito's, which colour-blind readers can tell apart.
    terminal: str  # A style of rich: the nearest of 256 colours to the page's.
    grafana: str  # There, work is green or blue, and waiting is red or orange.


_STYLES = {
    Phase.DATA: PhaseStyle("data", "d", "#e69f00", "color(214)", "yellow"),
    Phase.GENERATE: PhaseStyle("gen", "g", "#8e6bd8", "color(98)", "super-light-green"),
    Phase.FORWARD: PhaseStyle("fwd", "f", "#56b4e9", "color(74)", "green"),
    Phase.BACKWARD: PhaseStyle("bwd", "b", "#0072b2", "color(25)", "dark-green"),
    Phase.OPTIMIZER: PhaseStyle("optim", "o", "#009e73", "color(36)", "blue"),
    Phase.WAIT: PhaseStyle("wait", ".", "#aab1bd", "dim", "red"),
    Phase.EVAL: PhaseStyle("eval", "e", "#f0e442", "color(227)", "light-purple"),
    Phase.CHECKPOINT: PhaseStyle("ckpt", "c", "#cc79a7", "color(175)", "dark-purple"),
    Phase.OTHER: PhaseStyle("other", "-", "#737b88", "color(244)", "#8e8e8e"),
    Phase.OVERLAP: PhaseStyle("overlap", "~", "#8fb8a8", "color(108)", "orange"),
}


def style_of(phase: Phase) -> PhaseStyle:
    """The phase's own style. Phases that have none share one spare colour."""
    return _STYLES.get(phase) or PhaseStyle(phase.value, phase.value[0].upper(), "#d55e00", "color(166)", "light-blue")


def phases_of(ranks: Iterable[RankStatus]) -> tuple[Phase, ...]:
    """This release's step phases, followed by any others that a later release saved for these ranks."""
    saved: dict[str, float | None] = {}
    for rank in ranks:
        saved |= rank.phase_seconds
    return tuple(dict.fromkeys([*STEP_PHASES, *(Phase.named(name) for name in saved if is_phase_name(name))]))
