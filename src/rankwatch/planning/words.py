"""Phrases for plans, benchmarks and their errors."""

_UNITS = ("KiB", "MiB", "GiB", "TiB")


def size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    power = min((int(count).bit_length() - 1) // 10, len(_UNITS))
    return f"{count / 1024**power:.1f} {_UNITS[power - 1]}"


def layer(name: str, kind: str) -> str:
    return f"layer {name} ({kind})" if name else f"the model ({kind})"
