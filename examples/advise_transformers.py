"""A Trainer script, with the marked lines added. Requires bigbatch[transformers].

It fine-tunes Pythia-14M to tell which module of the standard library a line of code comes from.

bigbatch advise --batch-size 128 -- python advise_transformers.py
"""

import importlib
import inspect
import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from bigbatch.integrations.transformers import log_score, prepare  # added

MODEL_NAME = "EleutherAI/pythia-14m"
MODULE_NAMES = ["argparse", "doctest", "statistics", "tarfile"]


def load_examples(tokenizer):
    examples = []
    for label, name in enumerate(MODULE_NAMES):
        lines = {line.strip() for line in inspect.getsource(importlib.import_module(name)).splitlines()}
        for line in random.Random(0).sample(sorted(line for line in lines if len(line) > 15), 640):
            examples.append({**tokenizer(line, truncation=True, max_length=12), "labels": label})
    random.Random(0).shuffle(examples)
    return examples[:2048], examples[2048:]


def load_model(tokenizer):
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL_NAME, num_labels=len(MODULE_NAMES), pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    model.get_input_embeddings().requires_grad_(False)
    return model


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME, pad_token="<|padding|>")
    training_set, validation_set = load_examples(tokenizer)
    args = TrainingArguments(
        "trainer_output",
        per_device_train_batch_size=8,
        per_device_eval_batch_size=128,
        learning_rate=2e-4,
        warmup_steps=0.1,
        num_train_epochs=1,
        save_strategy="no",
    )
    trainer = Trainer(
        load_model(tokenizer), args, train_dataset=training_set, eval_dataset=validation_set, processing_class=tokenizer
    )
    prepare(trainer)  # added
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    print(f"validation loss {loss:.3f}")
    log_score(loss, higher_is_better=False)  # added


if __name__ == "__main__":
    main()
