"""Reads the rank's torch version and GPU, and finds other GPUs on which it has created a CUDA context."""

import math
from time import monotonic

import torch

from rankwatch.probe import cuda
from rankwatch.schema.rank import Setup

SURVEY_EVERY_SECONDS = 10.0  # A stray context can appear at any time, as when a checkpoint is loaded.


class Survey:
    def __init__(self) -> None:
        self.setup = Setup(torch=str(torch.__version__))
        self._at = -math.inf
        self._gpu: int | None = None

    def has_changed(self, gpu: int | None) -> bool:
        """Read the setup again if that is due, and return whether it differs from the last reading."""
        if (gpu == self._gpu and monotonic() - self._at < SURVEY_EVERY_SECONDS) or cuda.is_capturing():
            return False
        self._at, self._gpu = monotonic(), gpu
        before, self.setup = self.setup, _setup(gpu)
        return self.setup != before


def _setup(gpu: int | None) -> Setup:
    if gpu is None:
        return Setup(torch=str(torch.__version__))
    contexts = cuda.contexts()
    return Setup(
        torch=str(torch.__version__),
        gpu_bytes=cuda.total_bytes(gpu),
        visible_gpus=len(contexts) or None,
        other_contexts=tuple(cuda.uuid(index) for index, held in enumerate(contexts) if held and index != gpu),
    )
