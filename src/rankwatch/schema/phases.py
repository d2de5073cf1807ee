"""The phases that a rank's time is split into, each declared once.

To add a phase, add a member to `Phase`. The slot, the step log, the metrics, every view and the dashboards follow from
it. `views/phase_styles.py` can give it its own colours. Saved files name their phases, so any position is fine.
"""

import re
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

# A name is used unescaped as a CSV heading, a CSS class and in PromQL.
_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")


@dataclass(frozen=True)
class PhaseSpec:
    name: str
    meaning: str = ""  # One sentence, which dashboards show.
    # Whether it is work that the rank does in every step. Ranks are compared by the sum of these to find a straggler.
    # Any other phase of a step, except `wait` and `overlap`, is a pause in training.
    own_work: bool = False
    set_by_section: bool = False  # Whether `rankwatch.section(name)` puts the rank in this phase.
    in_step: bool = True  # False for time outside the training loop, which no step record holds.

    def __post_init__(self) -> None:
        if not is_phase_name(self.name):
            raise ValueError(f"a phase's name must match {_NAME.pattern}, and {self.name!r} doesn't")


def is_phase_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


class Phase(str, Enum):
    """A member's value is its name as users see it, and `spec` is its declaration."""

    _value_: str
    spec: PhaseSpec

    def __new__(cls, spec: PhaseSpec) -> "Phase":
        member = str.__new__(cls, spec.name)
        member._value_, member.spec = spec.name, spec
        return member

    DATA = PhaseSpec("data", "Getting the next batch.", own_work=True, set_by_section=True)
    FORWARD = PhaseSpec("forward", "The forward pass.", own_work=True)
    BACKWARD = PhaseSpec("backward", "The backward pass, less its waiting.", own_work=True)
    OPTIMIZER = PhaseSpec("optimizer", "The optimizer's step.", own_work=True)
    WAIT = PhaseSpec("wait", "Blocked on other ranks.")
    EVAL = PhaseSpec("eval", "Batches that no backward pass follows.", set_by_section=True)
    CHECKPOINT = PhaseSpec("checkpoint", "Saving a checkpoint.", set_by_section=True)
    OTHER = PhaseSpec("other", "The rest of the loop, such as logging.", own_work=True)
    GENERATE = PhaseSpec("generate", "Rollouts and sampling in a training step.", own_work=True, set_by_section=True)
    OVERLAP = PhaseSpec("overlap", "Work or waiting beside a collective, under CUDA_DEVICE_MAX_CONNECTIONS=1.")
    STARTUP = PhaseSpec("startup", "Before the first step.", in_step=False)
    EXIT = PhaseSpec("exit", "After the training loop.", in_step=False)

    if TYPE_CHECKING:  # mypy can't infer the type of `value` in an enum that has its own `__new__`.

        @property
        def value(self) -> str: ...

    @classmethod
    def named(cls, name: str) -> "Phase":
        """`Phase(name)`, which mypy would check against the signature of `__new__`."""
        return cls(name)  # type: ignore[arg-type]

    @classmethod
    def _missing_(cls, value: object) -> "Phase | None":
        """Make a stand-in for a phase that a later release saved, so that its files open and show the phase's name."""
        if not isinstance(value, str) or not is_phase_name(value):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_, unknown.spec = value.upper(), value, PhaseSpec(value)
        return unknown


STEP_PHASES = tuple(phase for phase in Phase if phase.spec.in_step)
# The slot refers to a phase by its index in this. Those of a step come first, so that they can be sliced off.
PHASES = (*STEP_PHASES, *(phase for phase in Phase if not phase.spec.in_step))
OWN_PHASES = tuple(phase for phase in STEP_PHASES if phase.spec.own_work)
WAITING_PHASES = (Phase.WAIT, Phase.OVERLAP)  # Those that grow when another rank is late.
PAUSE_PHASES = tuple(phase for phase in STEP_PHASES if not phase.spec.own_work and phase not in WAITING_PHASES)
SECTION_PHASES = tuple(phase for phase in STEP_PHASES if phase.spec.set_by_section)

# The calls that a rank can be blocked in. The slot holds an index into this, and 0 means that the rank isn't waiting.
OPERATIONS = (
    "",
    "a collective",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "gradient reduction",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "init_process_group",
)
