from support.hardware import card
from support.reports import node, rank

from rankwatch.detectors.consistency import setup_mismatch
from rankwatch.detectors.detector import UNDECIDED
from rankwatch.schema.rank import Setup
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job


def judge(*nodes, world_size=None):
    """Each node has two ranks on its first two GPUs, and is given as its torch and its cards."""
    job = Job(Settings())
    for number, (torch, cards) in enumerate(nodes):
        info = {"setup": Setup(torch=torch)}
        ranks = [rank(2 * number + gpu, world_size or 2 * len(nodes), gpu=gpu, info=info) for gpu in (0, 1)]
        job.apply(node(*ranks, name=f"node-{number}", gpus=tuple(cards)), 0.0)
    return setup_mismatch.detect(job, [])


USUAL = ("2.13.0+cu130", [card(0), card(1)])


def test_the_minority_is_named_even_if_it_has_rank_0():
    (finding,) = judge(("2.12.1+cu128", USUAL[1]), USUAL, USUAL)
    assert finding.ranks == (0, 1)
    assert finding.summary == "ranks 0-1 have torch 2.12.1+cu128, and ranks 2-5 have 2.13.0+cu130"


def test_all_differences_make_one_finding():
    old_driver = (USUAL[0], [card(index, driver="535.104.05") for index in (0, 1)])
    (finding,) = judge(USUAL, old_driver, (USUAL[0], [card(0), card(1, name="NVIDIA H100 PCIe")]))
    assert finding.ranks == (2, 3, 5)
    assert finding.evidence["driver"] == {"590.48.01": [0, 1, 4, 5], "535.104.05": [2, 3]}
    assert finding.details[1][1] == "rank 5 has GPU NVIDIA H100 PCIe, and ranks 0-4 have NVIDIA H100 80GB HBM3"


def test_an_unused_card_and_what_is_unknown_are_no_difference():
    display = (USUAL[0], [*USUAL[1], card(2, name="NVIDIA T400")])
    assert not judge(USUAL, display, (None, [card(0, driver=None, name=None)]))


def test_it_waits_for_the_whole_job():
    assert judge(("2.12.1", USUAL[1]), USUAL, world_size=6) is UNDECIDED
