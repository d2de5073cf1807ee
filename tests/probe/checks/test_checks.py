"""The parts of the checks that need no job."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rankwatch.agent.ranks.checks import CheckReader
from rankwatch.base.errors import SettingError
from rankwatch.probe.checks import cadence
from rankwatch.probe.checks.contents import SAMPLED, digest_batch
from rankwatch.probe.checks.outbox import Outbox
from rankwatch.probe.checks.parameter_index import ParameterIndex
from rankwatch.probe.checks.weights import PER_TURN, Weights
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.checks import MAX_NAME_BYTES, RING_CHECKS, Topic
from rankwatch.schema.settings import read_settings


def rounds(step_seconds, cost_seconds, steps, world_size=2):
    picker, picked = cadence.Cadence(), []
    while (step := picker.due) <= steps:
        picked.append(step)
        picker.advance(step, step * step_seconds, cost_seconds, world_size)
    return picked


@pytest.mark.parametrize("step_seconds", [0.0002, 0.05, 3.0])
def test_rounds_take_a_bounded_share_and_a_slower_rank_picks_among_a_faster_ones(step_seconds):
    steps = int(600 / step_seconds)
    cheap, costly = rounds(step_seconds, 0.0003, steps), rounds(step_seconds, 0.002, steps)
    assert set(costly) <= set(cheap)
    assert cadence.STEP_SHARE / 2 < 0.002 / ((costly[-1] - costly[-2]) * step_seconds) <= cadence.STEP_SHARE


def test_rounds_are_rarer_in_a_large_job_and_never_stop():
    assert np.diff(rounds(1.0, 0.0003, 1000, world_size=16384))[-1] == 64
    assert np.diff(rounds(1.0, 5.0, 1000))[-1] == 32


@pytest.mark.parametrize(("count", "stride"), [(1, 1), (8, 64), (32, 2), (64, 8), (300, 4096)])
def test_every_parameter_comes_up_at_any_stride(count, stride):
    slot, model = SlotWriter(), torch.nn.ParameterList(torch.ones(2) for _ in range(count))
    weights, reader, seen = Weights(Outbox(slot), ()), CheckReader(slot.live), set()
    weights.meet(model, ParameterIndex(groups=dict.fromkeys(map(id, model), 1)), unstepped=True)
    for turn in range(count // PER_TURN + 2):
        weights.check(stride * (turn + 5), infer=True)
        seen |= {check.key for check in reader.undelivered()}
        assert len(reader.undelivered()) <= PER_TURN
        reader.delivered()
    assert len(seen) == count


def test_the_ring_keeps_the_newest_checks_until_they_are_delivered():
    slot = SlotWriter()
    outbox, reader = Outbox(slot), CheckReader(slot.live)
    for step in range(3 * RING_CHECKS):
        outbox.write(Topic.WEIGHT, step, 1, 2, 0.5, name="é" * MAX_NAME_BYTES + ".bias")
    steps = [check.step for check in reader.undelivered()]
    assert steps == list(range(steps[0], 3 * RING_CHECKS)) and len(steps) > RING_CHECKS / 2
    assert reader.undelivered()[-1].name == "é" * 53 + ".bias"
    reader.delivered()
    assert reader.undelivered() == ()


def digest_of(batch):
    found = []
    is_readable = digest_batch(Outbox(slot=None), batch, found.append)
    assert len(found) == is_readable
    assert all(sample.numel() <= 4 * SAMPLED for each in found for sample in each.samples)
    return found[0].whole if found else None


@dataclass
class Sample:
    image: object


def padded(x):
    return torch.cat([torch.zeros(8, 2000), x.view(8, -1)[:, :48]], dim=1).long()


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.bfloat16().requires_grad_(),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x[:, 1:, ::2].transpose(0, 3),
        lambda x: x[:1].expand(50, -1, -1, -1),
        lambda x: padded(100 * x),
        lambda x: {"mask": None, "empty": torch.zeros(0), "x": [Sample(x.numpy())]},
        lambda x: namedtuple("Pair", "text label")([str(x.sum())], 3),
    ],
)
def test_batches_of_many_forms_have_equal_digests_only_if_they_are_equal(form):
    first, second = torch.randn(2, 8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert digest_of(form(first)) == digest_of(form(first.clone())) != digest_of(form(second))


@pytest.mark.parametrize(
    "part", [object(), torch.ones(2, 2).to_sparse(), torch.ones(2, device="meta"), np.array([{}]), [[[[[[1]]]]]]]
)
def test_a_batch_with_a_part_that_cannot_be_read_has_no_digest(part):
    assert digest_of([torch.ones(8), part]) is None


def test_exempt_weights_are_patterns():
    assert read_settings({}, {"RANKWATCH_EXEMPT_WEIGHTS": "head.*, *.gate"}).exempt_weights == ("head.*", "*.gate")
    with pytest.raises(SettingError, match="must be names of parameters"):
        read_settings({"exempt_weights": [torch.ones(1)]}, {})
