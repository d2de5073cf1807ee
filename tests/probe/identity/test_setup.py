from types import SimpleNamespace

import torch
from support.training import Layer, loader, train_step

from rankwatch.probe.identity import setup
from rankwatch.schema.rank import Setup
from rankwatch.schema.slot import Live


def train(batches):
    model = Layer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        train_step(model, optimizer, batch)
        yield


def test_the_first_epoch_ends_with_the_training_loader_and_not_with_another(watched):
    for _ in train(loader(3)):
        with torch.no_grad():
            list(loader(2))
        assert not watched.live[Live.PAST_FIRST_EPOCH]
    assert watched.live[Live.PAST_FIRST_EPOCH]


def test_the_allocators_retries_reach_the_slot(watch, monkeypatch):
    watched = watch(gpu=True)
    stats = torch.cuda.memory_stats_as_nested_dict(0) | {"num_alloc_retries": 7}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _index: stats)
    list(train(loader(3)))
    assert watched.live[Live.ALLOCATOR_RETRIES] == 7
    assert watched.context.info.setup.torch == torch.__version__


def test_a_stray_context_is_seen_without_touching_the_other_gpus(monkeypatch):
    held, now, survey = {2}, 0.0, setup.Survey()

    def properties(index):
        assert index in held, "this would make a context"
        return SimpleNamespace(uuid=f"uuid-{index}", total_memory=80)

    monkeypatch.setattr(setup, "monotonic", lambda: now)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", held.__contains__, raising=False)
    answers = {"is_initialized": True, "device_count": 4, "is_current_stream_capturing": False}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    assert survey.has_changed(2)
    held.add(0)
    assert not survey.has_changed(2)
    now += setup.SURVEY_EVERY_SECONDS
    assert survey.has_changed(2)
    assert survey.setup == Setup(torch=torch.__version__, gpu_bytes=80, visible_gpus=4, other_contexts=("uuid-0",))
