"""What the oldest supported torch can't do, with or without rankwatch."""

import pytest
import torch

IS_TORCH_2_6 = torch.__version__ < "2.7"
needs_fsdp2_on_the_cpu = pytest.mark.skipif(IS_TORCH_2_6, reason="FSDP2 needs a GPU in torch 2.6")
