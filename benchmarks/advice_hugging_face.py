"""Fine-tunes the real distilgpt2 with the Hugging Face Trainer, and evaluates it after every second step."""

import random
import time

from support.wasteful import CURED, save_seconds
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import rankwatch

KIND = "eval"
MODEL, STEPS, HELD_OUT = "distilbert/distilgpt2", 13, 10
WORDS = ["the", "ranks", "wait", "for", "one", "slow", "worker", "while", "a", "large", "batch", "is", "read"]


class Stopwatch(TrainerCallback):
    def on_step_end(self, _arguments, state, _control, **_):
        if state.global_step == 1:
            self.started_at = time.perf_counter()
        elif state.global_step == STEPS:
            save_seconds(time.perf_counter() - self.started_at)


def collate(texts):
    batch = tokenizer(texts, return_tensors="pt", padding="longest")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


rankwatch.init()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
draw = random.Random(0)
texts = [" ".join(draw.choices(WORDS, k=draw.randint(32, 36))) for _ in range(STEPS + HELD_OUT)]
arguments = TrainingArguments(
    "output",
    max_steps=STEPS,
    per_device_train_batch_size=1,
    eval_strategy="steps",
    eval_steps=30 if CURED else 2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
model = AutoModelForCausalLM.from_pretrained(MODEL)
Trainer(
    model,
    arguments,
    data_collator=collate,
    train_dataset=texts[:STEPS],
    eval_dataset=texts[STEPS:],
    callbacks=[Stopwatch()],
).train()
