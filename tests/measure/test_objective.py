"""An Objective matches the full-batch loss, and leaves the model unmodified."""

import copy
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

import bigbatch as bb
from bigbatch.measure import loader, model_properties

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


class NoisyDataset(Dataset):
    def __init__(self, x, y, noise=0.0):
        self.x, self.y, self.noise = x, y, noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * (torch.randn(4) + random.random() + np.random.rand()), self.y[index]


class FactoryDataset(IterableDataset):
    def __init__(self, factory):
        self.factory = factory

    def __iter__(self):
        return iter(self.factory())


DATA_FORMATS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "dataset": NoisyDataset,
    "ragged": lambda x, y: DataLoader(NoisyDataset(x, y), batch_size=62),
    "shuffled": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=24, shuffle=True, drop_last=True),
    "subset": lambda x, y: DataLoader(
        NoisyDataset(torch.cat([x + 9, x]), y.repeat(2)), batch_size=7, sampler=SubsetRandomSampler(range(64, 128))
    ),
    "batches": lambda x, y: list(zip(x.split(62), y.split(62), strict=True)),
    "stream": lambda x, y: DataLoader(FactoryDataset(lambda: zip(x, y, strict=True)), batch_size=5),
}
CRITERIA = {
    "mean": {},
    "weights": {"weight": CLASS_WEIGHTS},
    "ignore": {"ignore_index": 1},
    "sum": {"reduction": "sum"},
}


@pytest.fixture
def small_micro_batches(monkeypatch):
    monkeypatch.setattr(model_properties, "_CPU_MICRO_BATCH_BYTES", 1500)


@pytest.mark.usefixtures("small_micro_batches")
@pytest.mark.parametrize("options", CRITERIA.values(), ids=CRITERIA)
@pytest.mark.parametrize("format_data", DATA_FORMATS.values(), ids=DATA_FORMATS)
def test_any_batching_matches_full_batch(format_data, options, mlp, data, compute_reference, assert_matches_reference):
    model, x, y = mlp(), data[0], data[1].sort().values
    reference_criterion = nn.CrossEntropyLoss(**options).double()
    objective = bb.Objective(model, format_data(x, y), nn.CrossEntropyLoss(**options))
    assert len(list(objective.parts(0))) > 2
    assert_matches_reference(
        objective, compute_reference(model, lambda model: reference_criterion(model(x.double()), y))
    )


@pytest.mark.usefixtures("small_micro_batches")
@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: cross_entropy(model(batch[0]), batch[1], reduction="sum"),
        lambda model, batch: cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS.to(batch[0])),
        lambda model, batch: (model(batch[0]) @ model(batch[0]).T).logsumexp(1).mean(),
        lambda model, batch: model(batch[0]).square().mean() + sum(p.square().sum() for p in model.parameters()),
    ],
    ids=["sum", "hidden class weights", "contrastive", "penalty"],
)
def test_loss_functions_match_full_batch(loss, mlp, data, compute_reference, assert_matches_reference):
    model = mlp()
    assert_matches_reference(
        bb.Objective(model, data, loss=loss),
        compute_reference(model, lambda model: loss(model, (data[0].double(), data[1]))),
    )


def test_batchnorm_policy_ignores_model_mode(mlp, data, compute_reference, assert_matches_reference):
    model = mlp(nn.BatchNorm1d(5), nn.Dropout(0.5))
    model(data[0] + 3)
    plain_model = copy.deepcopy(model)
    plain_model[2] = nn.Identity()
    for policy, training in ("batch", True), ("running", False):
        expected = compute_reference(
            plain_model.train(training), lambda model: cross_entropy(model(data[0].double()), data[1])
        )
        for mode in True, False:
            objective = bb.Objective(model.train(mode), data, batchnorm=policy)
            assert_matches_reference(objective, expected)
            assert objective.settings.batchnorm == policy


@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda layer: layer.requires_grad_(False).eval()])
def test_frozen_batchnorm_stays_frozen(freeze, mlp, data, compute_reference, assert_matches_reference):
    model = mlp(nn.BatchNorm1d(5), nn.Tanh(), nn.BatchNorm1d(5))
    freeze(model[1])
    assert_matches_reference(
        bb.Objective(model, data),
        compute_reference(model, lambda model: cross_entropy(model(data[0].double()), data[1])),
    )


def test_batchnorm_frozen_by_train_method_stays_frozen(mlp, data):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    model = Frozen(*mlp(nn.BatchNorm1d(5), nn.Tanh(), nn.BatchNorm1d(5)))
    losses = [bb.Objective(model.train(mode), data).loss() for mode in (True, False)]
    assert not model.training
    assert losses == pytest.approx([cross_entropy(model.train()(data[0]), data[1]).item()] * 2)


def test_groups_are_seeded_and_independent_of_loader(mlp, data):
    model = mlp(nn.BatchNorm1d(5))

    def compute_loss(name, **options):
        return bb.Objective(model, DATA_FORMATS[name](*data), batchnorm_group=16, **options).loss()

    assert (
        compute_loss("tensors") == compute_loss("ragged") == compute_loss("shuffled") != compute_loss("tensors", seed=1)
    )
    in_order = [cross_entropy(model(x), y).item() for x, y in zip(*(tensor.split(16) for tensor in data), strict=True)]
    assert compute_loss("stream") == compute_loss("batches") == pytest.approx(np.mean(in_order))
    settings = bb.Objective(model, DATA_FORMATS["stream"](*data), batchnorm_group=16).settings
    assert (settings.group, settings.grouping) == (16, "arrival order")


def capture_state(model):
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    return (
        [tensor.tolist() for tensor in tensors],
        [(id(p), p.data_ptr(), p.requires_grad) for p in model.parameters()],
        [(module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        model.calls.copy(),
        torch.is_grad_enabled(),
    )


class StatefulModel(nn.Module):
    """Cannot be deep-copied, calls its layers through a closure, and modifies its own state and its input."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.ReLU(), nn.Linear(5, 3))
        self.run, self.lock, self.calls = lambda x: self.layers(x), threading.Lock(), []
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.calls.append(len(x))
        self.call_count += 1
        return self.run(x.mul_(2))


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("name", ["sharpness", "eigenvalues", "trace", "noise_scale", "line"])
def test_model_is_not_modified(name, failure, data):
    model, call_counter = StatefulModel(), iter(range(10**6))
    model(data[0].clone()).sum().backward()
    model.layers[2].eval()
    initial_state, inputs = capture_state(model), data[0].clone()

    def compute_loss(model, batch):
        if failure and next(call_counter) >= 1:
            raise failure
        return cross_entropy(model(batch[0]), batch[1])

    error_type, failure = failure, None
    objective = bb.Objective(model, data, loss=compute_loss)
    if failure := error_type:
        with pytest.raises(failure):
            getattr(bb, name)(objective)
    else:
        assert getattr(bb, name)(objective).cost.work > 0
    assert capture_state(model) == initial_state
    assert torch.equal(inputs, data[0])


def test_objective_snapshots_weights_and_ignores_caller_mode(mlp, data):
    model = mlp()
    expected = bb.Objective(model, data).hvp(torch.ones(43))
    with torch.inference_mode(), torch.autocast("cpu"):
        objective = bb.Objective(model, tuple(tensor.clone() for tensor in data))
        assert torch.equal(objective.hvp(torch.ones(43)), expected)
        assert bb.sharpness(objective).value > 0
    nn.init.zeros_(model[0].weight)
    assert torch.equal(objective.hvp(torch.ones(43)), expected)


def test_random_draws_are_repeatable(mlp, data, monkeypatch):
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", 0)
    model = mlp()
    model.register_forward_hook(lambda module, inputs, output: output + torch.randn_like(output))
    first, second = (bb.Objective(model, DataLoader(NoisyDataset(*data, 1.0), size, shuffle=True)) for size in (5, 64))
    assert first.settings.random
    assert torch.equal(first.gradient(), first.gradient())
    assert torch.equal(first.gradient(), second.gradient())
    noisy = bb.Objective(mlp(), FactoryDataset(lambda: ((x + torch.randn(4), y) for x, y in zip(*data, strict=True))))
    assert torch.equal(noisy.gradient(), noisy.gradient())


def test_nondeterministic_stream_is_rejected(mlp, data):
    rng = np.random.default_rng(0)
    with pytest.raises(bb.BigbatchError, match="not deterministic"):
        bb.Objective(mlp(), FactoryDataset(lambda: ((x + rng.random(), y) for x, y in zip(*data, strict=True)))).loss()


@pytest.mark.usefixtures("small_micro_batches")
def test_long_stream_is_not_cached(mlp, monkeypatch):
    monkeypatch.setattr(loader, "MAX_CACHE_BYTES", 2000)
    alive, max_alive = weakref.WeakValueDictionary(), 0

    class BatchStream:
        def __iter__(self):
            nonlocal max_alive
            for index in range(100):
                x = np.ones((20, 4), np.float32)
                alive[index], max_alive = x, max(max_alive, len(alive))
                yield x, torch.zeros(20, dtype=torch.long)

    objective = bb.Objective(mlp(), BatchStream())
    objective.gradient(), bb.line(objective, points=2), bb.eigenvalues(objective, max_products=2)
    assert max_alive < 15


def test_micro_batch_size_shrinks_on_out_of_memory(mlp, data, compute_reference, assert_matches_reference):
    def compute_loss(model, batch):
        if len(batch[0]) > 5:
            raise torch.OutOfMemoryError
        return cross_entropy(model(batch[0]), batch[1])

    model = mlp()
    without_batchnorm, with_batchnorm = (
        bb.Objective(module, data, loss=compute_loss) for module in (model, mlp(nn.BatchNorm1d(5)))
    )
    assert_matches_reference(
        without_batchnorm, compute_reference(model, lambda model: cross_entropy(model(data[0].double()), data[1]))
    )
    with pytest.raises(bb.BigbatchError, match=r"group of 64 .* batchnorm_group=32"):
        with_batchnorm.gradient()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (torch.empty(0, 4), torch.empty(0).long())}, "empty"),
        ({"data": FactoryDataset(list)}, "empty"),
        ({"data": (torch.full((4, 4), torch.nan), torch.zeros(4).long())}, "loss is nan"),
        ({"data": (torch.ones(4, 4), torch.full((4,), -100))}, "denominator is 0"),
        ({"loss": lambda model, batch: model(batch[0])}, "scalar"),
        ({"loss": lambda model, batch: model(batch[0]).mean().detach()}, "does not depend"),
        ({"model": nn.Linear(4, 3).requires_grad_(False)}, "no trainable"),
        ({"model": nn.LazyLinear(3)}, "uninitialized"),
        ({"data": (torch.ones(4, 4), torch.full((4,), 3))}, "label 3 is out of range"),
        ({"criterion": torch.zeros(4)}, r"together, as \(x, y\)"),
        ({"model": "f1"}, "nn.Module"),
        ({"batchnorm": "train"}, "unknown batchnorm"),
        ({"batchnorm_group": 1}, "batchnorm_group = 1"),
        ({"sample": 0.1}, "sample = 0.1"),
    ],
)
def test_invalid_input_is_rejected(options, message, mlp, data):
    with pytest.raises(bb.BigbatchError, match=message):
        bb.Objective(**{"model": mlp(), "data": data} | options).gradient()


@pytest.mark.parametrize("name", ["sharpness", "eigenvalues", "trace", "density", "noise_scale", "line"])
def test_infinite_loss_with_finite_gradient_is_rejected(name, mlp, data):
    objective = bb.Objective(mlp(), data, loss=lambda model, batch: model(batch[0]).square().mean() + torch.inf)
    with pytest.raises(bb.BigbatchError, match="loss is inf"):
        getattr(bb, name)(objective)


def test_criterion_may_have_shape_attribute(mlp, data):
    model, criterion = mlp(), nn.CrossEntropyLoss()
    criterion.shape = (3,)
    assert bb.Objective(model, data, criterion).loss() == pytest.approx(criterion(model(data[0]), data[1]).item())


def test_sampled_sum_estimates_full_sum(mlp, data):
    model, criterion = mlp(), nn.CrossEntropyLoss(reduction="sum")
    for format_data in DATA_FORMATS["tensors"], DATA_FORMATS["stream"]:
        sampled = bb.Objective(model, format_data(*data), criterion, sample=32).loss()
        assert sampled == pytest.approx(bb.Objective(model, data, criterion).loss(), rel=0.1)


def test_external_parameter_reference_is_rejected(mlp, data):
    parameters = list((model := mlp()).parameters())
    with pytest.raises(bb.BigbatchError, match="external reference"):
        bb.Objective(model, data, loss=lambda model, batch: model(batch[0]).mean() + parameters[0].sum()).gradient()


@pytest.mark.parametrize(("count", "requested", "expected"), [(1500, 1024, 750), (64, 30, 22), (64, 16, 16), (5, 2, 3)])
def test_group_exceeds_limit_only_to_absorb_single_example(mlp, count, requested, expected):
    data = torch.randn(count, 4), torch.randint(3, (count,))
    assert bb.Objective(mlp(nn.BatchNorm1d(5)), data, batchnorm_group=requested).settings.group == expected


def test_passing_model_instead_of_objective_is_rejected(mlp):
    single_model_names = (
        "sharpness",
        "adaptive_sharpness",
        "eigenvalues",
        "trace",
        "density",
        "noise_scale",
        "line",
        "surface",
    )
    for name, other_count in (
        dict.fromkeys(single_model_names, 0) | {"path": 1, "distance": 1, "noise_curve": 1, "plane": 2}
    ).items():
        with pytest.raises(bb.BigbatchError, match=r"got a Sequential\. .*bb\.Objective\(model, data\)"):
            getattr(bb, name)(mlp(), *[mlp()] * other_count)
