from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.planning.blocks import Block
from rankwatch.planning.chain import Link
from rankwatch.planning.search import best_choices

SIZES = st.integers(0, 30)
LINKS = st.lists(st.tuples(st.integers(0, 5), st.booleans(), SIZES, SIZES, SIZES, SIZES), min_size=1, max_size=6)


def peak_of(links, roles):
    """None if the roles aren't possible."""
    held = inside = peak = 0
    for link, role, role_before in zip(links, roles, ["keep", *roles], strict=False):
        if role != "keep" and link.block is None:
            return None
        if role == "continue" and (role_before == "keep" or not link.follows):
            return None
        if role != "continue":
            inside = held
        inside += {"keep": 0, "begin": link.extra_first, "continue": link.extra_later}[role]
        peak = max(peak, inside + link.peak)
        inside += link.saved
        held += {"keep": link.saved, "begin": link.kept_first, "continue": link.kept_later}[role]
    return peak


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(LINKS)
def test_the_search_finds_what_trying_everything_does(rows):
    links = []
    for index, (kind, follows, saved, passing, kept, extra) in enumerate(rows):
        block = Block(str(index), "Block") if kind else None
        follows = bool(follows and block and links and links[-1].block)
        links.append(Link(block, follows, bool(block), saved, saved + passing, kept, kept // 3, extra, extra // 3))
    least = {}
    for roles in product(("keep", "begin", "continue"), repeat=len(links)):
        if (peak := peak_of(links, roles)) is not None:
            work = len(links) - roles.count("keep")
            least[work] = min(least.get(work, peak), peak)
    frontier = [(work, peak) for work, peak in sorted(least.items()) if all(least[w] > peak for w in range(work))]

    choices = best_choices(links)
    assert [(choice.work, choice.estimated_bytes) for choice in choices] == frontier
    for choice in choices:
        roles = {b.name: "continue" if i else "begin" for segment in choice.segments for i, b in enumerate(segment)}
        assert peak_of(links, [roles.get(str(i), "keep") for i in range(len(links))]) == choice.estimated_bytes
