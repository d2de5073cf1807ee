"""Builds captures as ranks hand them in."""

import zlib

from rankwatch.schema.profile import Capture, Cost, Layer, ProfileOrder, RowKind

ORDER = ProfileOrder(id=1, after_step=10, steps=5, ranks=(0, 1))


def layer(name, seconds, cuda_seconds=0.0, backward=False, kind=RowKind.MODULE):
    """With the seconds of one step."""
    cost = Cost(5 * seconds, 5 * cuda_seconds, 2048, 4096 * bool(cuda_seconds))
    folded = ".".join("*" if part.isdecimal() else part for part in name.split("."))
    return Layer(name=name, folded=folded, kind=kind, backward=backward, calls=5, own=cost, total=cost)


def capture(rank, *layers, order=ORDER):
    return Capture(
        order=order,
        rank=rank,
        first_step=order.after_step + 2,
        steps=5,
        on_gpu=any(found.own.cuda_seconds for found in layers),
        layers=layers or (layer("model", 0.1),),
        trace=zlib.compress(b'{"pid":%d}' % rank),
    )
