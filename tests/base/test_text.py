import pytest

from rankwatch.base.text import duration, name_ranks, printable


def test_terminal_controls_are_escaped():
    assert printable("naïve\x1b[2J\n\u202e") == r"naïve\x1b[2J\n\u202e"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.00025, "0.25 ms"), (0.0203, "20 ms"), (0.9999, "1.0 s"), (45.2, "45 s"), (600, "10 min"), (9000, "2.5 h")],
)
def test_duration(seconds, text):
    assert duration(seconds) == text


def test_ranks_are_named_as_ranges_that_fit_a_line():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([7, 0, 1, 2]) == "ranks 0-2, 7"
    assert name_ranks(range(0, 200, 2)).endswith("12, 14, and 92 more")
