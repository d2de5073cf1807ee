"""What the oldest supported torch can't do, with or without rankwatch."""

import pytest
import torch

needs_fsdp2_on_the_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU in torch 2.6")

GLOO_HAS_A_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
RECORDER_ON = {"TORCH_NCCL_TRACE_BUFFER_SIZE": 2000} if torch.__version__ < "2.13" else {}
