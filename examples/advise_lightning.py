"""A Lightning script, with the marked lines added. Requires bigbatch[lightning].

bigbatch advise --batch-size 512 -- python advise_lightning.py
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bigbatch.integrations.lightning import log_score, prepare  # added


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Products(lightning.LightningDataModule):
    """The label is the index of the largest of four products of two features."""

    def setup(self, stage):
        inputs = torch.randn(12288, 16, generator=torch.Generator().manual_seed(0))
        labels = (inputs[:, :4] * inputs[:, 4:8]).argmax(1)
        self.training_set = TensorDataset(inputs[:8192], labels[:8192])
        self.validation_set = TensorDataset(inputs[8192:], labels[8192:])

    def train_dataloader(self):
        return DataLoader(self.training_set, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation_set, batch_size=1024)


def main():
    module = Classifier()
    trainer = lightning.Trainer(max_epochs=3, devices=1, enable_progress_bar=False)
    prepare(trainer, module)  # added
    trainer.fit(module, Products())
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
    log_score(trainer.callback_metrics["accuracy"])  # added


if __name__ == "__main__":
    main()
