"""Spaces out work that follows only some steps.

Ranks can't agree on those steps without a collective. So each takes the multiples of a power of two that suits it.
All ranks then share the multiples of the largest, and so do different kinds of work in one rank.
"""

_MAX_STRIDE = 1 << 20


def stride_for(seconds: float, step_seconds: float, most: float = _MAX_STRIDE) -> int:
    """The least power of two of steps that lasts this long, or the largest that is no more than `most`."""
    stride = 1
    while stride * step_seconds < seconds and 2 * stride <= most:
        stride *= 2
    return stride


def next_multiple(step: int, stride: int) -> int:
    return (step // stride + 1) * stride
