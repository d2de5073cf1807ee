from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rankwatch.probe.timing.batch_size import batch_size

IMAGES, LABELS, IDS = torch.zeros(4, 3, 8, 8), torch.zeros(4, dtype=torch.long), torch.zeros(4, 10, dtype=torch.long)


@dataclass
class Batch:
    name: str
    tokens: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "expected", "size"),
    [
        (IMAGES, 4, (4, 0)),
        ([IMAGES, LABELS], 4, (4, 0)),
        ([IMAGES, LABELS], 16, (4, 0)),  # The last batch of an epoch.
        ([IMAGES[:2], IMAGES[:2]], 2, (2, 0)),  # As many fields as samples.
        ((IDS, IDS), None, (4, 40)),
        (IDS.T, 4, (4, 40)),  # Time first.
        ({"labels": LABELS, "input_ids": IDS}, 4, (4, 40)),
        (UserDict(input_ids=IDS), 4, (4, 40)),
        ({"epoch": torch.tensor(1), "video": {"frames": IMAGES}}, 4, (4, 0)),
        (namedtuple("Pair", "x y")(IMAGES, LABELS), 4, (4, 0)),
        (Batch("a", IDS), 4, (4, 40)),
        (((torch.zeros(3, 5, 5), torch.zeros(3, 6, 7)), ({}, {})), 2, (2, 0)),  # Images of many sizes.
        (["one", "two", "three"], 3, (3, 0)),
        (np.zeros((4, 2)), 4, (4, 0)),
        ([torch.nested.nested_tensor([IDS[0], IDS[0, :3]], layout=torch.jagged)], 2, (2, 0)),
        (object(), 4, None),
        ([], 4, None),
        (torch.tensor(1.0), None, None),
    ],
)
def test_size(batch, expected, size):
    found = batch_size(batch, expected)
    assert (found and found[:2]) == size


def test_a_batch_that_holds_itself():
    batch = []
    batch.append(batch)
    assert batch_size(batch) is None


def test_elements_give_the_size_of_work_that_is_not_tokens():
    assert batch_size([IMAGES, LABELS], 4) == (4, 0, 4 * 3 * 8 * 8)
