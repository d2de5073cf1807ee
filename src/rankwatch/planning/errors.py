"""The planner's error, and how it names a layer. This file imports no torch, so `import rankwatch` needs none."""

from rankwatch.base.errors import InputError


class PlanError(InputError):
    """The inputs don't fit the model, the budget can't be met, or the model can't be planned."""

    def __init__(self, message: str, least_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes  # If the budget was too small, the smallest one that can be met.


def layer(name: str, kind: str) -> str:
    """How an error names a module, given its name in the model and its class."""
    return f"layer {name} ({kind})" if name else f"the model ({kind})"
