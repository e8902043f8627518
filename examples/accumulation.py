"""Increase the batch size by gradient accumulation instead of decaying the learning rate, and log the noise scale."""

import torch
from torch import nn

import bigbatch as bb

torch.manual_seed(0)
inputs = torch.randn(4096, 16)
labels = inputs[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))

recipe = bb.Recipe(
    batch_size=64,
    epochs=4,
    optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9},
    schedule={"name": "step", "milestones": [0.5], "factor": 0.25},
    methods=[{"name": "grow_batch", "max_batch_size": 256}],
)
optimizer = bb.build_optimizer(recipe, model)
accumulation = bb.Accumulation(bb.BatchSchedule.from_recipe(recipe, data_size=len(inputs)), optimizer)
monitor = bb.NoiseMonitor(model, every=1)

while not accumulation.done:
    for indices in torch.randperm(len(inputs)).split(32):
        loss = nn.functional.cross_entropy(model(inputs[indices]), labels[indices])
        (accumulation.weight(len(indices)) * loss).backward()
        monitor.observe(len(indices), last=accumulation.complete)
        if accumulation.step():
            optimizer.step()
            optimizer.zero_grad()
    low, high = monitor.interval
    print(f"batch {accumulation.batch_size}, noise scale {monitor.value:.0f} ({low:.0f} to {high:.0f})")
