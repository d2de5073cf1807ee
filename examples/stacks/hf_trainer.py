"""Fine-tunes distilgpt2 on Python's own manual with the Hugging Face Trainer. The script is watched unchanged:

torchrun --standalone --nproc-per-node=2 -m rankwatch.run examples/stacks/hf_trainer.py
"""

import os
import tempfile
from pydoc_data.topics import topics

import torch
import toy
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL, LENGTH = "distilbert/distilgpt2", 32


class Passages(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        toy.read_slowly(0.4)
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


tokens = AutoTokenizer.from_pretrained(MODEL)("".join(topics.values()), return_tensors="pt", verbose=False).input_ids
rows = tokens[0].unfold(0, LENGTH, LENGTH)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=toy.STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=20,
        logging_steps=10,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="gloo" if "RANK" in os.environ and not torch.cuda.is_available() else None,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    Trainer(model, arguments, train_dataset=Passages(rows[16:]), eval_dataset=Passages(rows[:16])).train()
