"""The kinds of collective whose bytes are counted, and how nccl-tests turns their size into bus bandwidth."""

# The slot has a counter for each, in this order. They are the values of the label `collective`.
COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
)


def bus_factor(collective: str, ranks: int) -> float:
    """How many bytes a rank's link carries in one direction for each byte of a collective among this many ranks.

    These are the factors of nccl-tests. A receive has 0, since its bytes are those of a send.
    """
    if ranks < 2 or collective == "recv":
        return 0.0
    if collective in ("broadcast", "reduce", "send"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks
