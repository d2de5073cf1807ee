import pytest
import torch
from support.training import BATCH, WIDTH, Layer, loader, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwatch.schema.slot import Column

LAYER = WIDTH * WIDTH + WIDTH


def work(watched):
    totals = watched.totals(watched.steps)
    return {
        name: totals[getattr(Column, name.upper())]
        for name in ("trainable_parameters", "backward_passes", "graph_operations", "input_elements")
    }


@pytest.mark.usefixtures("world")
@pytest.mark.parametrize("seconds", [0.1, 0.015])
def test_each_change_in_the_work_shows_within_4_seconds(watched, seconds):
    frozen = Layer(seconds, spend=watched.spend).requires_grad_(False)
    model = DistributedDataParallel(nn.Sequential(frozen, Layer(spend=watched.spend)))
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), iter(loader(spend=watched.spend))

    def train(rows=BATCH, then=lambda _batch: None):
        for _ in range(round(4 / seconds)):
            batch = next(batches)
            train_step(model, optimizer, batch[:rows])
            then(batch)
        return work(watched)

    first = train(rows=2)
    assert (first["trainable_parameters"], first["backward_passes"], first["input_elements"]) == (LAYER, 1, 2 * WIDTH)
    assert train() == first | {"input_elements": BATCH * WIDTH}
    frozen.requires_grad_(True)
    unfrozen = train()
    assert unfrozen["trainable_parameters"] == 2 * LAYER and unfrozen["graph_operations"] > first["graph_operations"]
    critic = nn.Linear(WIDTH, WIDTH)
    second = torch.optim.Adam(critic.parameters())
    with_critic = train(then=lambda batch: train_step(critic, second, batch))
    assert (with_critic["trainable_parameters"], with_critic["backward_passes"]) == (3 * LAYER, 2)


def test_a_model_that_is_moved_on_from_no_longer_counts(watched):
    batches = iter(loader(spend=watched.spend))
    for layers in (3, 1):
        model = nn.Sequential(*(Layer(0.1, spend=watched.spend) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(50):
            train_step(model, optimizer, next(batches))
        assert work(watched)["trainable_parameters"] == layers * LAYER
