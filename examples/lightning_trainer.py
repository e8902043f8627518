"""Lightning: schedule the batch size, and log the noise scale and curvature. Requires bigbatch[lightning]."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bigbatch as bb
from bigbatch.integrations.lightning import BatchSizeCallback, MeasureCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


torch.manual_seed(0)
inputs = torch.randn(1024, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=32, shuffle=True)

callbacks = [
    MeasureCallback(every=20, examples=512),
    BatchSizeCallback(bb.BatchSchedule({0: 32, 512: 128}, rule="sqrt")),
]
trainer = lightning.Trainer(
    max_epochs=2, devices=1, callbacks=callbacks, log_every_n_steps=4, enable_checkpointing=False
)
trainer.fit(Classifier(), loader)

for name, value in trainer.callback_metrics.items():
    print(f"{name}: {value:.3g}")
