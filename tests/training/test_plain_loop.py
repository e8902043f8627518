"""Differential test: `bb.train` with default settings against a plain PyTorch loop, on seeded random combinations."""

import math
import random
from functools import partial
from itertools import chain, count, islice

import pytest
import torch
from factories import assert_same_weights, build_batchnorm_mlp, build_mlp, make_vector_data
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import bigbatch as bb
from bigbatch.methods.batch_schedule import BatchSchedule
from bigbatch.methods.schedulers import ScheduledSampler
from bigbatch.training.batch_loader import build_batch_loader
from bigbatch.training.prepared_task import PreparedTask

X, Y = make_vector_data(46, dtype=torch.float64)
BATCH_SIZE = 8
CLASS_WEIGHTS = torch.tensor([3.0, 1.0, 0.5], dtype=torch.float64)


class AnnealedMLP(nn.Sequential):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x) * (1 + self.step_count / 10)


class CenteredMLP(nn.Sequential):
    def forward(self, x):
        return super().forward(x - x.mean(0) if self.training else x)


def build_partly_frozen_mlp():
    model = build_mlp()
    model[0].requires_grad_(False)
    return model


def build_tied_mlp():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


MODELS = {
    "mlp": build_mlp,
    "batchnorm": build_batchnorm_mlp,
    "annealed": lambda: AnnealedMLP(*build_mlp()),
    "centered": lambda: CenteredMLP(*build_mlp()),
    "frozen": build_partly_frozen_mlp,
    "tied": build_tied_mlp,
}


def compute_contrastive_loss(model, batch):
    output = model(batch[0])
    return F.cross_entropy(output, batch[1]) + 0.1 * (output @ output.T).logsumexp(1).mean()


def compute_gradient_penalty_loss(model, batch):
    output = model(batch[0].requires_grad_())
    (gradient,) = torch.autograd.grad(output.square().sum(), batch[0], create_graph=True)
    return F.cross_entropy(output, batch[1]) + 0.01 * gradient.square().mean()


LOSSES = {
    "default": {},
    "weighted": {"criterion": nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1)},
    "summed": {"criterion": nn.CrossEntropyLoss(reduction="sum")},
    "ignore_index": {"criterion": partial(F.cross_entropy, ignore_index=1)},
    "margin": {"criterion": nn.MultiMarginLoss()},
    "contrastive": {"loss": compute_contrastive_loss},
    "gradient penalty": {"loss": compute_gradient_penalty_loss},
}


class BatchedDataset(Dataset):
    def __len__(self):
        return len(X)

    def __getitems__(self, indices):
        return list(zip(X[indices] - X[indices].mean(0), Y[indices], strict=True))


class StreamDataset(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class ScalingLoader(DataLoader):
    def __iter__(self):
        return ((x / x.std(), y) for x, y in super().__iter__())


class CurriculumSampler:
    """Each epoch is longer than the previous one."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(min(len(X), 10 + 12 * self.epoch))[::-1])


class BucketSampler:
    """Batches of unequal sizes, shuffled by a private RNG."""

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        buckets = [list(range(start, stop)) for start, stop in [(0, 8), (8, 13), (13, 21), (21, 24), (24, 31)]]
        return iter(self.rng.sample(buckets, 4))


def collate_with_centering(examples):
    x, y = map(torch.stack, zip(*examples, strict=True))
    return x - x.mean(0), y


DATASET = TensorDataset(X, Y)
LOADERS = {
    "sequential": partial(DataLoader, DATASET, BATCH_SIZE),
    "subset": partial(DataLoader, Subset(DATASET, range(45, 1, -2)), BATCH_SIZE),
    "list": partial(DataLoader, list(DATASET), BATCH_SIZE),
    "index sampler": partial(DataLoader, DATASET, BATCH_SIZE, sampler=[*range(40, 10, -1), 3, 3, 3, 4]),
    "curriculum": lambda **options: DataLoader(DATASET, BATCH_SIZE, sampler=CurriculumSampler(), **options),
    "batch_sampler": lambda drop_last: DataLoader(DATASET, batch_sampler=BucketSampler()),
    "collate_fn": partial(DataLoader, DATASET, BATCH_SIZE, collate_fn=collate_with_centering),
    "__getitems__": partial(DataLoader, BatchedDataset(), BATCH_SIZE),
    "iterable": partial(DataLoader, StreamDataset(), BATCH_SIZE),
    "subclass": partial(ScalingLoader, DATASET, BATCH_SIZE),
}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01, "amsgrad": True}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
}
SCHEDULES = {
    "constant": lambda progress: 1,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "step": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
}


def train_plain_loop(task, loader, optimizer_name, schedule_name, length):
    epochs = (iter(loader) for _ in (range(length["epochs"]) if "epochs" in length else count()))
    batches = list(islice(chain.from_iterable(epochs), length.get("steps")))
    model, (optimizer_class, options) = task.build(0), OPTIMIZERS[optimizer_name]
    optimizer = optimizer_class(model.parameters(), **options)
    examples_seen, total_examples = 0, sum(len(y) for _, y in batches)
    for step, (x, y) in enumerate(batches):
        progress = step / len(batches) if "steps" in length else examples_seen / total_examples
        optimizer.param_groups[0]["lr"] = options["lr"] * SCHEDULES[schedule_name](progress)
        optimizer.zero_grad()
        (task.loss(model, (x, y)) if task.loss else (task.criterion or F.cross_entropy)(model(x), y)).backward()
        optimizer.step()
        examples_seen += len(y)
    return model, len(batches), total_examples


@pytest.mark.parametrize("seed", range(60))
def test_train_matches_plain_loop(seed):
    rng = random.Random(seed)
    model_name, loss_name, optimizer_name, schedule_name = (
        rng.choice(list(choices)) for choices in (MODELS, LOSSES, OPTIMIZERS, SCHEDULES)
    )
    build_loader = partial(list(LOADERS.values())[seed % len(LOADERS)], drop_last=rng.random() < 0.5)
    length = rng.choice([{"epochs": 3}, {"steps": 3}, {"steps": 14}])
    task = bb.Task(lambda: MODELS[model_name]().double(), build_loader(), **LOSSES[loss_name])
    optimizer = {"name": optimizer_name, **OPTIMIZERS[optimizer_name][1]}
    run = bb.train(task, bb.Recipe(batch_size=BATCH_SIZE, optimizer=optimizer, schedule=schedule_name, **length))
    expected, *expected_length = train_plain_loop(task, build_loader(), optimizer_name, schedule_name, length)
    assert [run.result.steps, run.result.examples] == expected_length
    assert_same_weights(run.model.cpu(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [{"epochs": 3}, {"examples": 120}])
@pytest.mark.parametrize("name", LOADERS)
def test_loading_resumes_at_any_step(name, length, drop_last):
    prepared = PreparedTask.from_task(bb.Task(build_mlp, LOADERS[name](drop_last=drop_last)), torch.device("cpu"))
    recipe = prepared.resolve_drop_last(bb.Recipe(batch_size=BATCH_SIZE, **length))
    loader, examples_seen = build_batch_loader(prepared, recipe, 0), 0
    while examples_seen < loader.length.total_examples:
        expected, size = loader.request_batch(examples_seen, BATCH_SIZE)
        actual, _ = build_batch_loader(prepared, recipe, 0).request_batch(examples_seen, BATCH_SIZE)
        torch.testing.assert_close(actual, expected)
        examples_seen += size
    assert examples_seen == loader.length.total_examples


def test_batch_sampler_batches_are_merged_whole_or_refused():
    task = bb.Task(build_mlp, DataLoader(DATASET, batch_sampler=[[0, 1, 2], [3], [4, 5], [6, 7, 8], [9]]))
    assert [state.batch_size for state in bb.states(task, bb.Recipe(batch_size=6, epochs=1))] == [4, 5, 1]
    with pytest.raises(bb.BigbatchError, match=r"batch_sampler.* multiple of 3"):
        bb.train(task, bb.Recipe(batch_size=4, epochs=1))


def test_drop_last_merges_the_remainder_when_the_batch_grows():
    recipe = bb.Recipe(
        batch_size=4, epochs=4, drop_last=True, schedule="step", methods=[{"name": "grow_batch", "max_batch_size": 20}]
    )
    sizes = [state.batch_size for state in bb.states(bb.Task(build_mlp, (X, Y)), recipe)]
    assert sizes == [4] * 22 + [20, 24] * 2


def test_steps_are_exact_when_batchnorm_merges_a_single_example():
    states = bb.states(bb.Task(build_batchnorm_mlp, (X.float(), Y)), bb.Recipe(batch_size=15, steps=7))
    assert [state.batch_size for state in states] == [15, 15, 16, 15, 15, 16, 15]


def test_one_cycle_sets_momentum_in_train_and_build_schedule():
    task, loader = (
        bb.Task(lambda: build_mlp().double(), LOADERS["sequential"](drop_last=True)),
        list(LOADERS["sequential"](drop_last=True)),
    )

    def train_model(build_scheduler):
        model = task.build(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = build_scheduler(optimizer)
        for x, y in loader * 4:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if isinstance(scheduler, OneCycleLR):
                optimizer.step(), scheduler.step()
            else:
                scheduler.step(len(y)), optimizer.step()
        return model

    build_one_cycle = partial(OneCycleLR, max_lr=0.5, total_steps=20)
    optimizer = torch.optim.SGD(task.build(0).parameters(), lr=0.1, momentum=0.9)
    recipe = bb.Recipe.from_optimizer(
        optimizer, scheduler=build_one_cycle(optimizer), batch_size=BATCH_SIZE, steps=20, drop_last=True
    )
    expected = train_model(build_one_cycle)
    assert_same_weights(bb.train(task, recipe, device="cpu").model, expected, rtol=1e-6, atol=1e-7)

    def build_recipe_schedule(optimizer):
        optimizer.param_groups[0]["lr"] = recipe.optimizer.lr
        return bb.build_schedule(recipe, optimizer, data_size=len(X))

    assert_same_weights(train_model(build_recipe_schedule), expected, rtol=1e-6, atol=1e-7)


def test_scheduled_sampler_applies_drop_last():
    schedule = BatchSchedule.from_recipe(bb.Recipe(batch_size=4, steps=5, drop_last=True), data_size=10)
    sampler, sizes = ScheduledSampler(10, schedule), []
    while not sampler.done:
        for indices in sampler:
            sampler.step()
            sizes.append(len(indices))
    assert sizes == [4] * 5


def test_short_run_evaluates_a_sample_of_a_lazy_dataset(monkeypatch):
    class CountingDataset(Dataset):
        read_count = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.read_count += 1
            return X[index % len(X)], Y[index % len(X)]

    monkeypatch.setattr("bigbatch.training.controller._MIN_LAZY_SAMPLE_SIZE", 100)
    bb.train(bb.Task(build_mlp, dataset := CountingDataset()), bb.Recipe(batch_size=8, steps=1))
    assert dataset.read_count < 5000
