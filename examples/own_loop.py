"""A plain PyTorch loop with a batch size schedule, ghost BatchNorm, between-class mixing, SAM and LAMB."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bigbatch as bb

torch.manual_seed(0)
inputs = torch.randn(2500, 16)
labels = inputs[:, :4].argmax(1)
dataset = TensorDataset(inputs[500:], labels[500:])
criterion = nn.CrossEntropyLoss()

model = bb.ghost_batchnorm(nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4)), 32)
optimizer = bb.LAMB(model.parameters(), lr=0.02, weight_decay=0.01)
sampler = bb.ScheduledSampler(dataset, bb.BatchSchedule({0: 64, 3000: 256}, rule="sqrt"), optimizer)
loader = DataLoader(dataset, batch_sampler=sampler)
mix, sam = bb.BetweenClass(4), bb.SAM(model)

for epoch in range(4):
    for batch in loader:
        sampler.step()
        x, y = mix(batch)
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        with sam.perturbed():
            criterion(model(x), y).backward()
        optimizer.step()
    print(f"epoch {epoch}: {sampler.seen} examples seen, learning rate {optimizer.param_groups[0]['lr']:.3g}")

accuracy = (model.eval()(inputs[:500]).argmax(1) == labels[:500]).float().mean()
print(f"test accuracy {accuracy:.1%}")
