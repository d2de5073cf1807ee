"""Fine-tunes the real distilgpt2 with the Hugging Face Trainer, on texts that are padded to a fixed length."""

import random
import time

from support.wasteful import CURED, save_seconds
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import rankwatch

KIND = "padding"
MODEL, STEPS, BATCH, MAX_LENGTH = "distilbert/distilgpt2", 12, 4, 64
WORDS = ["the", "ranks", "wait", "for", "one", "slow", "worker", "while", "a", "large", "batch", "is", "read"]


class Stopwatch(TrainerCallback):
    def on_step_end(self, _arguments, state, _control, **_):
        if state.global_step == 1:
            self.started_at = time.perf_counter()
        elif state.global_step == STEPS:
            save_seconds(time.perf_counter() - self.started_at)


def collate(texts):
    padding = {"padding": "longest"} if CURED else {"padding": "max_length", "max_length": MAX_LENGTH}
    batch = tokenizer(texts, return_tensors="pt", **padding)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


rankwatch.init()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
draw = random.Random(0)
texts = [" ".join(draw.choices(WORDS, k=draw.randint(32, 36))) for _ in range(STEPS * BATCH)]
arguments = TrainingArguments(
    "output", max_steps=STEPS, per_device_train_batch_size=BATCH, save_strategy="no", report_to=[], use_cpu=True
)
model = AutoModelForCausalLM.from_pretrained(MODEL)
Trainer(model, arguments, data_collator=collate, train_dataset=texts, callbacks=[Stopwatch()]).train()
