"""Phrases for plans, benchmarks and their errors."""


def layer(name: str, kind: str) -> str:
    return f"layer {name} ({kind})" if name else f"the model ({kind})"
