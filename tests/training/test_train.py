import math

import pytest
import torch
from factories import assert_same_weights, build_batchnorm_mlp, build_mlp, make_recipe, make_task, make_vector_data
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

import bigbatch as bb
from bigbatch.core.seeding import make_generator


@pytest.mark.parametrize(
    ("name", "hyperparameters"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        ("Adam", {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.01}),
        ("AdamW", {"lr": 0.01, "betas": (0.7, 0.9), "weight_decay": 0.3}),
    ],
)
def test_training_matches_plain_loop(name, hyperparameters):
    toy_task, schedule = make_task(build_batchnorm_mlp), {"name": "linear", "warmup": 0.25}
    run = bb.train(
        toy_task,
        make_recipe(optimizer={"name": name.lower(), **hyperparameters}, schedule=schedule),
        seed=3,
        device="cpu",
    )

    (x, y), model, seen = toy_task.train, toy_task.build(3), 0
    optimizer = getattr(torch.optim, name)(model.parameters(), **hyperparameters)
    for epoch in range(2):
        for indices in torch.randperm(120, generator=make_generator(3, "order", epoch)).split(32):
            factor = min(1, (seen + len(indices)) / 60) * min(1, (240 - seen) / 180)
            optimizer.param_groups[0]["lr"], seen = hyperparameters["lr"] * factor, seen + len(indices)
            optimizer.zero_grad()
            F.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
    assert_same_weights(run.model, model.eval(), rtol=1e-4, atol=1e-5)
    assert run.metrics["train_loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-4)
    assert run.metrics["test_accuracy"] == (model(toy_task.test[0]).argmax(1) == toy_task.test[1]).sum().item() / 40


@given(
    size=st.integers(8, 40),
    batch_size=st.integers(1, 8),
    examples=st.integers(1, 100),
    schedule=st.sampled_from(["constant", "step", "linear", "cosine"]),
    has_growth=st.booleans(),
)
def test_schedule_delivers_total_examples_without_repeats_within_epoch(
    size, batch_size, examples, schedule, has_growth
):
    delivered = []

    def record_batch(model, batch):
        delivered.append(batch[1].tolist())
        return model(batch[0]).mean()

    indexed_task = bb.Task(model=build_mlp, train=(make_vector_data(size)[0], torch.arange(size)), loss=record_batch)
    methods = [{"name": "grow_batch", "max_batch_size": 8}] * (has_growth and schedule != "constant")
    states = bb.states(
        indexed_task, make_recipe(batch_size=batch_size, examples=examples, schedule=schedule, methods=methods)
    )
    delivered.clear()
    assert [state.batch_size for state in states] == [len(indices) for indices in delivered]
    seen = [index for indices in delivered for index in indices]
    assert len(seen) == examples
    assert all(len(set(epoch := seen[start : start + size])) == len(epoch) for start in range(0, examples, size))


def test_batchnorm_never_gets_single_example_batch():
    assert [state.batch_size for state in bb.states(make_task(build_batchnorm_mlp, count=65), make_recipe())] == [
        32,
        33,
    ] * 2


def test_token_length_counts_labeled_positions():
    tokens = torch.randint(3, (20, 5))
    token_task = bb.Task(model=lambda: nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3)), train=(tokens, tokens))
    assert bb.train(token_task, make_recipe(batch_size=4, tokens=150)).result.examples == 30


class RandomizedDataset(Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        torch.rand(())  # simulates random augmentation, which prevents preloading
        return X[index], Y[index]


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(X, Y, strict=True)


X, Y = make_vector_data()


@pytest.mark.parametrize(
    "data",
    [
        RandomizedDataset(),
        DataLoader(RandomizedDataset(), 7, shuffle=True, num_workers=1, multiprocessing_context="fork"),
        (X.double().numpy(), Y.int().numpy()),
    ],
)
def test_equivalent_data_containers_train_identical_models(data):
    assert_same_weights(
        bb.train(bb.Task(build_mlp, data), make_recipe()).model, bb.train(make_task(), make_recipe()).model
    )


def test_finite_and_infinite_streams_are_rebatched_identically():
    stream_recipe = make_recipe(batch_size=40, examples=240)
    infinite = bb.train(bb.Task(build_mlp, InfiniteDataset()), stream_recipe)
    finite = bb.train(
        bb.Task(build_mlp, list(zip(X.split(7), Y.split(7), strict=True))), stream_recipe.replace(epochs=2)
    )
    assert_same_weights(infinite.model, finite.model)
    assert infinite.metrics == pytest.approx(finite.metrics)


def test_training_preserves_rng_state_and_writes_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng_state = torch.get_rng_state()
    first, repeated, other = (bb.train(make_task(), make_recipe(), seed=seed).metrics for seed in (0, 0, 1))
    assert first == repeated != other
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lr", [1e4, 1e30])
def test_divergence_is_reported_without_raising(tmp_path, lr):
    run = bb.train(make_task(), make_recipe(optimizer={"lr": lr}), out=tmp_path)
    assert run.diverged
    assert math.isnan(run.metrics["test_accuracy"])
    assert "diverged" in bb.to_html(bb.train(make_task(), run.recipe, out=tmp_path).result)


def test_early_stopping_ends_plateaued_run():
    run = bb.train(
        make_task(), make_recipe(epochs=100, stop={"patience": 2, "improvement": 0.2}), snapshots=[0, 0.01, 1]
    )
    losses = [point.loss for point in run.history]
    assert 3 <= len(losses) < 100
    assert min(losses[-2:]) > 0.8 * min(losses[:-2])
    assert_same_weights(run.snapshot(0), make_task().build(0))
    assert_same_weights(run.snapshot(0.01), bb.train(make_task(), make_recipe(epochs=1)).model)
    assert_same_weights(run.snapshot(1), run.model)


def test_metric_receives_entire_split():
    def compute_residual_std(outputs, targets):
        return (outputs.flatten() - targets).std()

    regression_task = bb.Task(
        lambda: nn.Linear(6, 1),
        (X, X[:, 0]),
        criterion=nn.MSELoss(),
        metrics={"residual_std": compute_residual_std},
        higher_is_better=False,
    )
    run = bb.train(regression_task, make_recipe(), device="cpu")
    assert run.result.score == "train_residual_std"
    assert run.score == pytest.approx(compute_residual_std(run.model(X), X[:, 0]).item())
    assert run.metrics["train_loss"] == pytest.approx((run.model(X).flatten() - X[:, 0]).square().mean().item())


def test_accuracy_uses_inputs_passed_by_loss_function():
    run = bb.train(
        make_task(loss=lambda model, batch: F.cross_entropy(model(-batch[0]), batch[1])), make_recipe(), device="cpu"
    )
    assert run.metrics["train_accuracy"] == pytest.approx((run.model(-X).argmax(1) == Y).float().mean().item())


def test_tensorboard_logs_match_history(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = bb.train(make_task(), make_recipe(), out=tmp_path, tensorboard=True)
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload().Scalars("batch_loss")
    assert [event.step for event in events] == [point.examples for point in run.history]
    assert events[-1].value == pytest.approx(run.history[-1].loss)


def insert_nan(x):
    return x.index_put((torch.tensor(77), torch.tensor(2)), torch.tensor(math.nan))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"batch_size": 121}, "batch_size = 121 is larger than the 120"),
        ({"train": (X, Y + 1)}, {}, "label 3, but the model has 3 outputs"),
        ({"test": (X, Y - 1)}, {}, "test split has the label -1"),
        ({"train": (insert_nan(X), Y)}, {}, "NaN or infinity in 1 of 120 examples, first in example 77"),
        ({"train": list(zip(insert_nan(X).split(8), Y.split(8), strict=True))}, {}, "holds NaN"),
        ({"train": (X, Y.float())}, {}, "does not fit float32 labels"),
        ({"criterion": nn.MSELoss()}, {}, "one output for each target"),
        ({"model": lambda: nn.Linear(6, 1)}, {}, "one output"),
        ({"model": build_batchnorm_mlp}, {"batch_size": 1}, "group of one"),
        ({"model": build_mlp()}, {}, "must be a function"),
        ({"test": make_vector_data(0)}, {}, "test split is empty"),
        ({"train": (X, Y * 0)}, {"methods": ["bc"]}, "class"),
        ({"score": "acuracy"}, {}, "Did you mean 'accuracy'"),
        ({"loss": lambda model, batch: model(batch[0])}, {}, "must be a scalar"),
    ],
)
def test_invalid_task_or_recipe_raises(options, changes, message):
    with pytest.raises(bb.BigbatchError, match=message):
        bb.train(bb.Task(**{"model": build_mlp, "train": (X, Y)} | options), make_recipe(**changes))


def test_nan_input_is_allowed_if_loss_is_finite():
    masking_task = bb.Task(
        build_mlp, (insert_nan(X), Y), loss=lambda model, batch: F.cross_entropy(model(batch[0].nan_to_num()), batch[1])
    )
    assert not bb.train(masking_task, make_recipe()).diverged


def test_a_factory_that_builds_other_layers_after_the_run_is_rejected():
    activation = nn.Tanh
    run = bb.train(make_task(lambda: nn.Sequential(nn.Linear(6, 3), activation())), make_recipe())
    activation = nn.ReLU
    assert isinstance(run.model[1], nn.Tanh)
    with pytest.raises(bb.BigbatchError, match="other layers"):
        run.initial_model()
