"""The amounts that the probe counts in each step besides its phases, each declared once, and which columns are saved.

To add a measurement, declare it here, and have a hook add to `clock.counts[measurement_index(name)]`.
"""

from rankwatch.base.records import Record
from rankwatch.schema.phases import STEP_PHASES


class Measurement(Record):
    name: str
    saved: bool = False  # Whether the step log and step tables have a column for it.
    metric: str | None = None  # The help text of the counter `rankwatch_<name>_total`. None exports no metric.
    zero_is_unknown: bool = False  # True where 0 means that the probe found nothing to count.
    is_level: bool = False  # True if the probe sets it to what a step has now, and doesn't add it up.


MEASUREMENTS = (
    Measurement("samples", saved=True, metric="Samples that the rank has trained on.", zero_is_unknown=True),
    Measurement("tokens", saved=True, metric="Tokens that the rank has trained on.", zero_is_unknown=True),
    Measurement("elements"),  # Of each batch's first tensor. It shows the size of the work where there are no tokens.
    Measurement("gc_seconds", saved=True),  # In Python's garbage collector. This time is also in some phase.
    Measurement("compile_seconds", saved=True),  # In `torch.compile`. This time is also in some phase.
    Measurement("runtime_in_data_seconds"),  # How much of those two is in the phase `data`.
    Measurement("runtime_in_other_seconds"),  # And in the phase `other`.
    Measurement("epoch_start_seconds"),  # In starting and ending the training loader's epochs. It is also in `data`.
    # The bytes of collectives times their `bus_factor`, by what their transfer may overlap with.
    Measurement("blocking_bus_bytes"),  # Nothing.
    Measurement("gradient_bus_bytes"),  # The backward pass, as DDP's buckets do.
    Measurement("async_bus_bytes"),  # Any part of the step.
    # The work of a step, which `probe/hooks/work.py` notes.
    Measurement("trainable_parameters", is_level=True),
    Measurement("backward_passes", is_level=True),
    Measurement("graph_operations", is_level=True),  # The nodes that it adds to autograd's graphs.
    Measurement("input_elements", is_level=True),  # Of the model's input, which the script may have cropped or resized.
)

# What run folders of format 1 hold. They don't list their columns, so these two must never change.
FORMAT_1_PHASES = ("data", "forward", "backward", "optimizer", "wait", "eval", "checkpoint", "other")
FORMAT_1_COLUMNS = ("seconds", "samples", "tokens", *FORMAT_1_PHASES)

_DECLARED = (*(each.name for each in MEASUREMENTS if each.saved), *(phase.value for phase in STEP_PHASES))
# The columns of the step log and of step tables. Format 1's come first, for programs that read the CSV by position.
SAVED_COLUMNS = (*FORMAT_1_COLUMNS, *(name for name in _DECLARED if name not in FORMAT_1_COLUMNS))


def measurement_index(name: str) -> int:
    """The position of a measurement in `MEASUREMENTS`, and so in the probe's `Clock.counts`."""
    return [each.name for each in MEASUREMENTS].index(name)
