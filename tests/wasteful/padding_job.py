"""A model that really computes, on sentences that are padded to a fixed length."""

import torch
from support.wasteful import CURED, timed
from torch import nn
from torch.utils.data import DataLoader

import rankwatch

PAD, MAX_LENGTH = 3, 96


def collate(sentences):
    width = max(map(len, sentences)) if CURED else MAX_LENGTH
    return torch.stack([nn.functional.pad(each, (0, width - len(each)), value=PAD) for each in sentences])


rankwatch.init()
torch.manual_seed(0)
sentences = [torch.randint(4, 200, (length,)) for length in torch.randint(44, 53, (16 * 100,)).tolist()]
model = nn.Sequential(nn.Embedding(200, 384), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 200))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for tokens in timed(DataLoader(sentences * 2, batch_size=16, collate_fn=collate)):  # culprit
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), ignore_index=PAD)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
