import copy

import pytest
import torch
from support.memory import measured_peak
from transformers import LlamaConfig, LlamaForCausalLM

from rankwatch import plan_recompute


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_hugging_face_model_is_planned_as_it_comes(use_cache):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, attention_dropout=0.1, use_cache=use_cache, **sizes))
    plain = copy.deepcopy(model)
    ids = torch.randint(50, (4, 64))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(64) < 50).expand(4, 64)}

    def peak(model):
        torch.manual_seed(0)
        return measured_peak(model, lambda: model(**batch).loss.backward())

    plan = plan_recompute(model, **batch)
    assert peak(plain) == pytest.approx(plan.baseline_bytes, rel=0.15)
    assert peak(plan.apply(model)) == pytest.approx(plan.planned_bytes, rel=0.15)
    assert plan.planned_bytes < 0.55 * plan.baseline_bytes
    assert ("use_cache=False" in str(plan)) == use_cache
    assert all(a.grad.equal(b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))
