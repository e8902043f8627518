"""Hugging Face Trainer: scale its arguments, schedule the batch size and measure. Requires bigbatch[transformers]."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import bigbatch as bb
from bigbatch.integrations.transformers import BatchSizeCallback, MeasureCallback, scale_arguments

torch.manual_seed(0)
sequences = (torch.randint(16, (1024, 1)) + torch.arange(8)) % 16  # consecutive tokens from a random offset
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
config = LlamaConfig(vocab_size=16, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)

base_args = TrainingArguments(
    "trainer_output", per_device_train_batch_size=8, learning_rate=3e-3, num_train_epochs=1, logging_steps=32
)
args = scale_arguments(base_args, 32, per_device=32)

trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=dataset)
trainer.add_callback(BatchSizeCallback(trainer, bb.BatchSchedule({0: 32, 512: 64}, rule="sqrt")))
trainer.add_callback(MeasureCallback(trainer, every=32, examples=64))
trainer.train()
