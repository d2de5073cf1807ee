"""What the oldest supported torch can't do, with or without rankwatch."""

import pytest
import torch

needs_fsdp2_on_the_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU in torch 2.6")
