"""What the probe learns about a script for advice."""

import gc
import io
import linecache
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import training
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rankwatch.probe.hooks import training_script
from rankwatch.probe.padding import padding_of, sequences_in
from rankwatch.schema.script_facts import Padding
from rankwatch.schema.slot import RECORD_NAMES

LENGTHS = torch.tensor([8, 16, 16, 24])
MASK = torch.arange(64) < LENGTHS[:, None]
TOKENS = torch.arange(5, 69).repeat(4, 1)
PADDED, FULL = Padding(padding_ratio=0.75, trimmable_ratio=0.625), Padding(padding_ratio=0.0, trimmable_ratio=0.0)


def source(frame):
    return linecache.getline(frame.file, frame.line).strip()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def test_the_training_loader_and_the_lines_of_pauses_are_noted(watched):
    model = training.Layer()
    optimizer, held_out = sgd(model), training.loader(3)
    loader = DataLoader(training.Batches(12), batch_size=None)
    for step, batch in enumerate(loader, 1):
        training.train_step(model, optimizer, batch)
        if step % 4 == 0:
            with torch.no_grad():
                for sample in held_out:
                    model(sample)
            torch.save(model.state_dict(), io.BytesIO())
            gc.collect()
    script = watched.context.info.script
    assert source(script.loader.where).startswith("loader = DataLoader(")
    assert [
        source(line) for line in (script.backward_line, script.eval_line, script.checkpoint_line, script.gc_line)
    ] == [
        "loss.backward()",
        "for sample in held_out:",
        "torch.save(model.state_dict(), io.BytesIO())",
        "gc.collect()",
    ]
    totals = dict(zip(RECORD_NAMES, watched.totals(12), strict=True))
    assert totals["gc_seconds"] >= totals["runtime_in_other_seconds"] > 0


def test_an_epochs_start_is_timed_without_its_ordinary_first_batch(watched, monkeypatch):
    monkeypatch.setattr(training_script, "monotonic", watched.time.now)

    def shuffled():
        watched.spend("data", 0.5)
        yield from range(5)

    sampler = type("Sampler", (), {"__iter__": lambda _: shuffled()})()
    model = training.Layer()
    optimizer = sgd(model)
    loader = DataLoader(training.Batches(5, 0.02, watched.spend), batch_size=None, sampler=sampler)
    for _ in range(3):
        for batch in loader:
            training.train_step(model, optimizer, batch)
        list(training.loader(2, 0.3, watched.spend))
    seconds = [watched.change(step)[RECORD_NAMES.index("epoch_start_seconds")] for step in range(2, 16)]
    assert seconds == pytest.approx([0, 0, 0, 0, 0.5] * 2 + [0] * 4, abs=1e-4)


@pytest.mark.parametrize(
    ("models", "skips", "expected"), [(1, False, (3, 3, 2)), (1, True, (3, 1, 0)), (3, False, (3, 3, 0))]
)
def test_a_reduction_is_redundant_if_the_same_model_has_another_before_the_step(
    watched, world, models, skips, expected
):
    wrappers = nn.ModuleList(DistributedDataParallel(training.Layer()) for _ in range(models))
    optimizer = sgd(wrappers)
    for index, batch in enumerate(training.loader(18)):
        model = wrappers[index % models]
        with model.no_sync() if skips and index % 3 < 2 else nullcontext():
            loss = model(batch).sum()
            watched.context.timeline.batches.will_sync = model.require_backward_grad_sync  # As with several replicas.
            loss.backward()
        if index % 3 == 2:
            optimizer.step()
    seen = watched.context.info.script.accumulation
    assert (seen.passes, seen.synced_passes, seen.redundant_passes) == expected


@pytest.mark.parametrize(("width", "expected"), [(64, 0.75), (24, 0.33)])
def test_padding_is_that_of_the_batch_as_the_model_gets_it(watched, world, width, expected):
    model = DistributedDataParallel(nn.Embedding(100, 2))
    optimizer = sgd(model)
    for tokens in DataLoader([TOKENS * MASK] * 6, batch_size=None):
        training.train_step(model, optimizer, tokens[:, :width])
    assert watched.context.info.script.padding.padding_ratio == expected


def test_most_ranks_of_a_large_job_note_nothing_and_the_others_seldom(watch, monkeypatch):
    watched, model = watch(), training.Layer()
    watched.context.info = replace(watched.context.info, rank=5)
    optimizer, reads = sgd(model), []
    monkeypatch.setattr(training_script, "padding_of", reads.append)
    monkeypatch.setattr("rankwatch.probe.script_notes.is_observed", lambda rank, _: rank == 0)
    for batch in training.loader(5):
        training.train_step(model, optimizer, batch)
    assert (watched.context.info.script, reads) == (None, [])
    watched.context.info = replace(watched.context.info, rank=0)
    for batch in training.loader(600):
        training.train_step(model, optimizer, batch)
    assert 10 < len(reads) < 50


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"labels": TOKENS, "attention_mask": MASK.long()}, PADDED),
        ({"attention_mask": MASK.flip(1)}, PADDED),
        ((TOKENS.masked_fill(~MASK, 50256), LENGTHS), PADDED),
        ([torch.rand(4, 64, 3).add(1) * MASK[:, :, None]], PADDED),
        ({"attention_mask": torch.ones(4, 64)}, FULL),
        ((torch.rand(4, 64, 3).add(1), MASK.float()), PADDED),
        ((TOKENS, ~MASK, TOKENS.masked_fill(~MASK, -100)), FULL),  # A mask of the prompt, and labels.
        (TOKENS, FULL),
        (torch.zeros(4, 64, dtype=torch.long), FULL),
        (torch.randn(32, 64, generator=torch.Generator().manual_seed(0)).relu(), FULL),
        (torch.eye(64)[:16], FULL),
        (torch.zeros(4, 3, 32, 32), None),
        (torch.zeros(4, 64, device="meta"), None),
    ],
)
def test_padding_is_told_from_data(batch, expected):
    assert padding_of(sequences_in(batch)) == expected
