"""The planner's error. It has a file of its own so that `import rankwatch` needs no torch."""

from rankwatch.base.errors import InputError


class PlanError(InputError):
    """The inputs don't fit the model, the budget can't be met, or the model can't be planned."""

    def __init__(self, message: str, least_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes  # The least budget that can be met, where the budget is at fault.


def layer(name: str, kind: str) -> str:
    """How an error names a module, given its name in the model and its class."""
    return f"layer {name} ({kind})" if name else f"the model ({kind})"
