"""A plain training script with `prepare`, on the device that its argument names. gpu_check.py advises on it."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bigbatch as bb
from benchmarks.data import make_examples

EPOCHS = 3


def main(device):
    torch.manual_seed(0)
    dataset = TensorDataset(*make_examples(4096, (1, 12, 12)))
    loader = DataLoader(dataset, batch_size=32, shuffle=True, pin_memory=device == "cuda")
    model = nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(400, 10))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    loader, optimizer, scheduler = bb.prepare(model, loader, optimizer, scheduler, epochs=EPOCHS)
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        scheduler.step()
    images, labels = make_examples(4096, (1, 12, 12), seed=1)
    with torch.no_grad():
        bb.log_score((model.eval()(images.to(device)).argmax(1) == labels.to(device)).float().mean())


if __name__ == "__main__":
    main(sys.argv[1])
