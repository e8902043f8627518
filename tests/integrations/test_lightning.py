import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import bigbatch as bb

lightning = pytest.importorskip("lightning.pytorch")

from torchmetrics.classification import MulticlassAccuracy  # noqa: E402

from bigbatch.integrations.lightning import BatchSizeCallback, MeasureCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = torch.randn(72, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


class Classifier(lightning.LightningModule):
    def __init__(self, *hidden_layers):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 5), *hidden_layers, nn.Tanh(), nn.Linear(5, 2))
        self.accuracy = MulticlassAccuracy(2)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("loss", loss := cross_entropy(logits, batch[1]), on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class InMemoryLogger(lightning.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.records = []

    def log_metrics(self, metrics, step=None):
        self.records.append(dict(metrics))

    def get_values(self, name):
        return [record[name] for record in self.records if name in record]


def fit_module(module, callbacks, *, shuffle=False, ckpt_path=None, epochs=2, **options):
    defaults = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=callbacks,
        logger=InMemoryLogger(),
        log_every_n_steps=1,
        **defaults | options,
    )
    trainer.fit(module, DataLoader(TensorDataset(X, Y), batch_size=4, shuffle=shuffle), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_measure_callback_does_not_affect_training(precision):
    def train_with_callbacks(*callbacks):
        module = Classifier(nn.BatchNorm1d(5), nn.Dropout(0.2))
        trainer = fit_module(module, [*callbacks], shuffle=True, accumulate_grad_batches=2, precision=precision)
        return module, trainer.logger

    baseline, baseline_logger = train_with_callbacks()
    measured, logger = train_with_callbacks(MeasureCallback(every=10, examples=32))
    torch.testing.assert_close(measured.state_dict(), baseline.state_dict(), atol=0, rtol=0)
    assert torch.equal(measured.accuracy.tp, baseline.accuracy.tp)
    assert logger.get_values("loss_epoch") == baseline_logger.get_values("loss_epoch")
    for name in ("noise_scale", "sharpness", "top_eigenvalue"):
        assert len(logger.get_values(f"bigbatch/{name}")) == 2


def test_logged_metrics_match_exact_values():
    logger = fit_module(module := Classifier(), [MeasureCallback(every=36)]).logger
    names, parameters = zip(*module.net.named_parameters(), strict=True)

    def compute_loss(vector, rows=slice(None)):
        segments = vector.split([parameter.numel() for parameter in parameters])
        values = [segment.view_as(parameter) for segment, parameter in zip(segments, parameters, strict=True)]
        logits = torch.func.functional_call(module.net, dict(zip(names, values, strict=True)), X[rows])
        return cross_entropy(logits, Y[rows])

    vector = nn.utils.parameters_to_vector(parameters).detach()
    top_eigenvalue = torch.linalg.eigvalsh(torch.func.hessian(compute_loss)(vector))[-1].item()
    gradients = torch.stack([torch.func.grad(compute_loss)(vector, [row]) for row in range(72)])
    variance, squared_norm = gradients.var(0).sum().item(), gradients.mean(0).square().sum().item()
    assert logger.get_values("bigbatch/top_eigenvalue")[-1] == pytest.approx(top_eigenvalue, rel=0.01)
    noise_scale = variance / (squared_norm - variance / 72)
    assert logger.get_values("bigbatch/noise_scale")[-1] == pytest.approx(noise_scale, rel=0.03)
    assert 0 < logger.get_values("bigbatch/sharpness")[-1] < math.inf


SCHEDULE = bb.BatchSchedule({0: 4, 12: 16}, rule="sqrt")


def test_batch_size_callback_matches_reference_loop():
    reference = copy.deepcopy((module := Classifier()).net)
    trainer = fit_module(module, [BatchSizeCallback(SCHEDULE)])
    sizes = [int(size) for size in trainer.logger.get_values("bigbatch/batch_size")]
    assert sizes == [4, 4, 4, 12, 12, 12, 16, 8, 16, 16, 16, 16, 8]
    seen = 0
    for size, lr_factor in zip(sizes, trainer.logger.get_values("bigbatch/lr_factor"), strict=True):
        assert lr_factor == pytest.approx(2 if size == 8 else (size / 4) ** 0.5)
        rows = slice(seen % 72, seen % 72 + size)
        reference.zero_grad()
        cross_entropy(reference(X[rows]), Y[rows]).backward()
        torch.optim.SGD(reference.parameters(), 0.1 * 0.95 ** (seen // 4) * lr_factor).step()
        seen += size
    torch.testing.assert_close(module.net.state_dict(), reference.state_dict())
    assert trainer.accumulate_grad_batches == 1


def test_batch_size_callback_resumes_from_checkpoint(tmp_path):
    fit_module(uninterrupted := Classifier(), [BatchSizeCallback(SCHEDULE)])
    fit_module(Classifier(), [BatchSizeCallback(SCHEDULE)], epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    fit_module(resumed := Classifier(), [BatchSizeCallback(SCHEDULE)], ckpt_path=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)


def test_invalid_options_raise():
    with pytest.raises(bb.BigbatchError, match="not a multiple of the trainer's 8"):
        fit_module(Classifier(), [BatchSizeCallback(SCHEDULE)], accumulate_grad_batches=2)
    with pytest.raises(bb.BigbatchError, match="Did you mean 'sharpness'"):
        MeasureCallback(measures=["sharpnes"])


TOKEN_LABELS = (X[:, :3] > 0).long().masked_fill(torch.arange(3) >= torch.arange(72)[:, None] // 4 % 4, -100)
CLASS_WEIGHTS = torch.tensor([0.2, 3.0])


def compute_token_loss(logits, rows, **options):
    return cross_entropy(logits[:, :, None].expand(-1, -1, 3), TOKEN_LABELS[rows], **options)


LOSSES = {
    "example_mean": lambda logits, rows: cross_entropy(logits, Y[rows]),
    "class_weights": lambda logits, rows: cross_entropy(logits, Y[rows], CLASS_WEIGHTS, label_smoothing=0.1),
    "ignored_tokens": compute_token_loss,
    "masked_sum": lambda logits, rows: (logits.square().sum(1) * (1 + Y[rows])).sum() / (1 + Y[rows]).sum(),
    "two_terms": lambda logits, rows: cross_entropy(logits, Y[rows]) + 0.1 * logits.square().mean(),
    "stacked_terms": lambda logits, rows: torch.stack([cross_entropy(logits, Y[rows]), logits.abs().mean()]).mean(),
}


class RowClassifier(Classifier):
    """Its batches are packed into one row, so that no shape equals the number of examples."""

    def __init__(self, compute_loss):
        super().__init__()
        self.compute_loss, self.example_count = compute_loss, 0

    def training_step(self, batch):
        self.example_count += batch.numel()
        return {"loss": self.compute_loss(self.net(X[batch[0]]), batch[0])}


def fit_rows(compute_loss, batch_size, *callbacks, ckpt_path=None, **options):
    module = RowClassifier(compute_loss)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[*callbacks], barebones=True, **options)
    loader = DataLoader(range(69), batch_size=batch_size, collate_fn=lambda rows: torch.tensor([rows]))
    trainer.fit(module, loader, ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize("name", LOSSES)
def test_merged_update_equals_large_batch_update(name):
    callback = BatchSizeCallback(bb.BatchSchedule({0: 72}, rule="constant"))
    actual, expected = fit_rows(LOSSES[name], 4, callback, max_epochs=1), fit_rows(LOSSES[name], 72, max_epochs=1)
    for module in (actual, expected):
        assert module.example_count == 69
    torch.testing.assert_close(*([p.grad for p in module.parameters()] for module in (actual, expected)))
    assert callback.state_dict()["seen"] == 69


def test_terms_with_different_denominators_require_a_denominator():
    def compute_loss(logits, rows):
        return cross_entropy(logits, Y[rows], CLASS_WEIGHTS) + logits.square().mean()

    schedule = bb.BatchSchedule({0: 4, 10_000: 16}, rule="constant")
    with pytest.raises(bb.BigbatchError, match="denominator=fn"):
        fit_rows(compute_loss, 4, BatchSizeCallback(schedule), max_epochs=1)
    assert fit_rows(compute_loss, 4, BatchSizeCallback(schedule, denominator=torch.numel), max_epochs=1).example_count


@pytest.mark.parametrize(
    "options", [{"max_steps": 23}, {"max_steps": 11, "accumulate_grad_batches": 2, "max_epochs": 5}]
)
def test_max_steps_counts_base_batches(options, tmp_path):
    schedule = bb.BatchSchedule({0: 8, 16: 24}, rule="constant")
    expected = fit_rows(LOSSES["example_mean"], 4, **options)
    actual = fit_rows(LOSSES["example_mean"], 4, BatchSizeCallback(schedule), **options)
    assert actual.example_count == expected.example_count
    assert actual.lr_schedulers().last_epoch == expected.lr_schedulers().last_epoch == options["max_steps"]
    assert actual.trainer.max_steps == options["max_steps"]
    actual.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert not fit_rows(LOSSES["example_mean"], 4, BatchSizeCallback(schedule), ckpt_path=path, **options).example_count


def test_measure_callback_rejects_packed_batches():
    with pytest.raises(bb.BigbatchError, match="4 examples has 1 rows"):
        fit_rows(LOSSES["example_mean"], 4, MeasureCallback(), max_epochs=1)
