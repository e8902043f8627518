"""Models and data that work in a plain PyTorch loop, and that an optimized loop could mishandle."""

import math
import random

import numpy as np
import pytest
import torch
from factories import assert_same_weights, build_batchnorm_mlp, build_mlp, make_recipe, make_task, make_vector_data
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import bigbatch as bb
from bigbatch.runtime.precision import use_full_precision

X, Y = make_vector_data()


def test_bfloat16_weights_update_and_targets_are_not_rounded():
    targets = 1000 + X[:, :3]
    bfloat16_task = bb.Task(lambda: build_mlp().bfloat16(), (X, targets), criterion=nn.MSELoss())
    run = bb.train(bfloat16_task, make_recipe(optimizer={"lr": 1e-3}), device="cpu")
    assert (run.model[2].weight != run.initial_model()[2].weight).float().mean() > 0.9
    assert run.score == pytest.approx(F.mse_loss(run.model(X.bfloat16()).float(), targets).item())


def test_in_place_model_does_not_modify_dataset():
    class InPlaceLinear(nn.Linear):
        def forward(self, x):
            x -= 1
            return super().forward(x)

    x = X.clone()
    run = bb.train(bb.Task(lambda: InPlaceLinear(6, 3), (x, Y)), make_recipe(methods=["sam"]))
    assert torch.equal(x, X)
    assert run.metrics == bb.train(bb.Task(lambda: nn.Linear(6, 3), (X - 1, Y)), make_recipe(methods=["sam"])).metrics


def test_factory_that_shares_weights_is_rejected():
    backbone = nn.Linear(6, 4)
    with pytest.raises(bb.BigbatchError, match=r"copy\.deepcopy"):
        bb.train(make_task(lambda: nn.Sequential(backbone, nn.Linear(4, 3))), make_recipe())


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, lambda values: values.logsumexp((0, 1))])
def test_stochastic_loss_keeps_its_scale_across_micro_batches(reduce):
    stochastic_task = make_task(
        loss=lambda model, batch: reduce((model(batch[0]) + 0.01 * torch.randn(len(batch[0]), 3)).square())
    )
    unsplit, split = (
        next(bb.states(stochastic_task, make_recipe(), speed=bb.Speed(chunk=size))).loss for size in (None, 4)
    )
    assert split.item() == pytest.approx(unsplit.item(), rel=0.05)


class FreezesInForward(nn.Sequential):
    def forward(self, x):
        self[1].eval()
        return super().forward(x)


def build_frozen_mlp():
    model = build_batchnorm_mlp()
    model[1].eval()
    return model


@pytest.mark.parametrize("model", [build_frozen_mlp, lambda: FreezesInForward(*build_batchnorm_mlp())])
def test_frozen_batchnorm_stays_frozen(model):
    run = bb.train(make_task(model), make_recipe(batchnorm_group=4))
    assert not run.model[1].running_mean.any()


class NoisyDataset(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.noise(index), Y[index]


def test_augmentation_of_single_example_is_resampled_each_epoch():
    seen = set()
    dataset = NoisyDataset(lambda index: seen.add(value := random.random()) or value if index == 1 else 0)
    states = bb.states(bb.Task(build_mlp, dataset), make_recipe(epochs=3))
    seen.clear()
    list(states)
    assert len(seen) == 3


def test_dataset_with_private_rng_uses_one_run_directory(tmp_path):
    rng = np.random.default_rng()
    unseeded_task = bb.Task(build_mlp, NoisyDataset(lambda index: rng.random()))
    first, second = (bb.train(unseeded_task, make_recipe(), out=tmp_path) for _ in range(2))
    assert first.directory == second.directory
    assert first.metrics != second.metrics


def test_run_directory_does_not_depend_on_free_memory(tmp_path, monkeypatch):
    deterministic_task = bb.Task(build_mlp, NoisyDataset(lambda index: 0), (X.double(), Y))
    preloaded_run = bb.train(deterministic_task, make_recipe(), out=tmp_path)
    monkeypatch.setattr("bigbatch.runtime.data_placement._get_memory_budget", lambda device: 0)
    assert bb.train(deterministic_task, make_recipe(), out=tmp_path).directory == preloaded_run.directory


def test_state_outside_state_dict_is_saved():
    class StatefulLinear(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.steps = 0
            self.register_buffer("shift", torch.zeros(3), persistent=False)

        def forward(self, x):
            self.steps += self.training
            self.shift[0] += 0.1 * self.training
            return super().forward(x) * self.steps + self.shift

    run = bb.train(make_task(StatefulLinear), make_recipe(), device="cpu")
    assert run.model.steps == 8
    assert F.cross_entropy(run.model(X), Y).item() == pytest.approx(run.metrics["train_loss"])


def test_single_use_stream_is_rejected():
    class SingleUseDataset(IterableDataset):
        rows = ((X[index % 120], Y[index % 120]) for index in range(2000))

        def __iter__(self):
            return self.rows

    with pytest.raises(bb.BigbatchError, match="must be re-iterable"):
        bb.train(bb.Task(build_mlp, SingleUseDataset()), make_recipe(examples=5000))


def test_divergence_is_reported_when_loss_or_metric_rejects_nan():
    def require_finite(outputs, targets):
        assert outputs.isfinite().all()
        return 0.0

    def build_model():
        return nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 1), nn.Sigmoid())

    binary_task = bb.Task(build_model, (X, Y % 2), criterion=nn.BCELoss(), metrics={"finite": require_finite})
    assert bb.train(binary_task, make_recipe(optimizer={"lr": 1e30})).diverged


SENTENCES = [(torch.arange(2 + index % 5) % 3,) * 2 for index in range(40)]


def collate_padded(rows):
    tokens, labels = zip(*rows, strict=True)
    return pad_sequence(tokens, True), pad_sequence(labels, True, -100)


@pytest.mark.parametrize("sampler", [None, WeightedRandomSampler([1] * 40, 40)])
def test_batches_padded_to_different_lengths(sampler):
    loader = DataLoader(SENTENCES, 3, sampler=sampler, collate_fn=collate_padded)
    tagging_task = bb.Task(
        lambda: nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3)),
        loader,
        list(DataLoader(SENTENCES, 3, collate_fn=collate_padded)),
        metrics={"tokens": lambda outputs, targets: (targets != -100).sum()},
    )
    assert bb.train(tagging_task, make_recipe(batch_size=8)).metrics["test_tokens"] == sum(len(x) for x, _ in SENTENCES)


@pytest.mark.parametrize("data", [list(zip(X, Y, strict=True)), (X, Y.tolist())])
def test_plain_lists_and_numpy_seeds(data):
    run = bb.train(bb.Task(build_mlp, data), make_recipe(), seed=np.int64(1))
    assert_same_weights(run.model, bb.train(make_task(), make_recipe(), seed=1).model)


def test_sparse_gradients_are_checkpointed(tmp_path, monkeypatch):
    monkeypatch.setattr("bigbatch.training.controller.CHECKPOINT_SECONDS", 0)
    sparse_task = bb.Task(lambda: nn.Embedding(3, 3, sparse=True), (Y, Y))
    run = bb.train(sparse_task, make_recipe(optimizer={"lr": 1, "momentum": 0.9}), out=tmp_path)
    assert run.metrics["train_loss"] < math.log(3)
    with pytest.raises(bb.BigbatchError, match="sparse=False"):
        bb.train(sparse_task, make_recipe(optimizer={"name": "adam"}))


def test_full_precision_overrides_and_restores_inherited_tf32():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn

    def get_precisions():
        return [backend.fp32_precision for backend in backends]

    original = get_precisions()
    with torch.backends.flags(fp32_precision="tf32"), use_full_precision(torch.device("cuda")):
        assert get_precisions() == ["ieee"] * 3
    assert get_precisions() == original


@pytest.mark.parametrize("setting", ["highest", "high"])
def test_full_precision_disables_and_restores_tf32_flags(setting):
    def get_tf32_flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    torch.set_float32_matmul_precision(setting)
    try:
        original_flags = get_tf32_flags()
        with use_full_precision(torch.device("cuda")):
            assert get_tf32_flags() == (False, False)
        assert get_tf32_flags() == original_flags
    finally:
        torch.set_float32_matmul_precision("highest")
