"""GRPO with accumulation, evaluation, and prompts and completions of many lengths. Saves what TRL itself counted."""

import torch
from datasets import Dataset
from support import training
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl import GRPOConfig, GRPOTrainer

vocabulary = {word: index for index, word in enumerate(["[pad]", "[end]", *"abcdefghijklmn"])}
core = Tokenizer(models.WordLevel(vocabulary, unk_token="[pad]"))
core.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[pad]", eos_token="[end]")
questions = Dataset.from_list([{"prompt": " ".join("abcdefg"[: 1 + index % 7])} for index in range(200)])
torch.manual_seed(0)
shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
policy = Qwen2ForCausalLM(Qwen2Config(vocab_size=16, num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **shape))
policy.model.embed_tokens.register_forward_hook(lambda *_: training.sleep("forward", 0.004))
settings = GRPOConfig(
    "checkpoints",
    use_cpu=True,
    bf16=False,
    max_steps=12,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=2,
    max_completion_length=24,
    eval_strategy="steps",
    eval_steps=5,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = GRPOTrainer(
    policy,
    reward_funcs=lambda completions, **_: [text.count("a") for text in completions],
    args=settings,
    train_dataset=questions,
    eval_dataset=questions.select(range(8)),
    processing_class=tokenizer,
)
trainer.train()
training.save("logged", {"tokens": trainer.state.num_input_tokens_seen})
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
