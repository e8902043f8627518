import copy
from functools import partial

import pytest
import torch
from factories import (
    assert_same_weights,
    build_batchnorm_mlp,
    build_convnet,
    build_mlp,
    make_image_data,
    make_recipe,
    make_task,
    make_vector_data,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import bigbatch as bb
from bigbatch.core.seeding import make_generator

X, Y = make_vector_data(23, dtype=torch.float64)
SORTED_INDICES = Y.argsort()
MASKED_LABELS = Y.masked_fill(torch.arange(23) < 9, -100)
CLASS_WEIGHTS = torch.tensor([5.0, 1.0, 0.2], dtype=torch.float64)
TOKENS = torch.randint(3, (23, 6), generator=torch.Generator().manual_seed(0))
PADDED_LABELS = TOKENS.masked_fill(torch.arange(6) > torch.arange(23)[:, None] % 5 + 1, -100)


def build_tagger():
    return nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))


def compute_next_token_loss(model, batch):
    return F.cross_entropy(model(batch["ids"])[:, :-1].flatten(0, 1), batch.pop("labels")[:, 1:].flatten())


def compute_weighted_sum(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], CLASS_WEIGHTS, reduction="sum"), CLASS_WEIGHTS[batch[1]].sum()


def make_loss_function(criterion):
    return lambda model, batch: criterion(model(batch[0]), batch[1])


# Each entry is (model factory, data, task options, reference full-batch loss).
LOSSES = {
    "weights": (
        build_mlp,
        (X[SORTED_INDICES], Y[SORTED_INDICES]),
        {"criterion": (c := nn.CrossEntropyLoss(CLASS_WEIGHTS))},
        make_loss_function(c),
    ),
    "ignored": (
        build_mlp,
        (X, MASKED_LABELS),
        {"criterion": (c := nn.CrossEntropyLoss(label_smoothing=0.1))},
        make_loss_function(c),
    ),
    "sum": (build_mlp, (X, Y), {"criterion": (c := nn.CrossEntropyLoss(reduction="sum"))}, make_loss_function(c)),
    "soft": (
        build_mlp,
        (X, X[:, :3].softmax(1)),
        {"criterion": (c := nn.CrossEntropyLoss(CLASS_WEIGHTS))},
        make_loss_function(c),
    ),
    "regression": (build_mlp, (X, X[:, :3]), {"loss": F.mse_loss}, make_loss_function(F.mse_loss)),
    "sum and count": (
        build_mlp,
        (X, Y),
        {"loss": compute_weighted_sum},
        make_loss_function(nn.CrossEntropyLoss(CLASS_WEIGHTS)),
    ),
    "hidden weights": (build_mlp, (X, Y), {"loss": (f := make_loss_function(nn.CrossEntropyLoss(CLASS_WEIGHTS)))}, f),
    "hidden padding": (
        build_mlp,
        (X, Y),
        {"loss": (f := make_loss_function(partial(F.cross_entropy, ignore_index=0)))},
        f,
    ),
    "bare sum": (build_mlp, (X, Y), {"loss": (f := lambda m, b: m(b[0]).square().sum())}, f),
    "next token": (
        build_tagger,
        {"ids": TOKENS, "labels": PADDED_LABELS},
        {"loss": compute_next_token_loss},
        compute_next_token_loss,
    ),
    "sequence": (
        build_tagger,
        (TOKENS, PADDED_LABELS),
        {},
        lambda m, b: F.cross_entropy(m(b[0]).transpose(1, 2), b[1]),
    ),
}


def run_one_step(task, *, micro_batch_size=None, **changes):
    full_batch_recipe = make_recipe(batch_size=task.splits["train"].size, epochs=1, **changes)
    return next(bb.states(task, full_batch_recipe, speed=bb.Speed(chunk=micro_batch_size)))


def assert_same_gradients(first, second):
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (first, second)))


@given(name=st.sampled_from(sorted(LOSSES)), micro_batch_size=st.integers(1, 23))
def test_any_micro_batch_size_gives_same_gradient(name, micro_batch_size):
    assert_split_matches_reference(name, micro_batch_size)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_accumulates(name):
    assert_split_matches_reference(name, 4)


def assert_split_matches_reference(name, micro_batch_size):
    model, data, options, compute_reference_loss = LOSSES[name]
    split_task = bb.Task(model=lambda: model().double(), train=data, **options)
    expected = split_task.build(0)
    loss = compute_reference_loss(expected, copy.copy(data))
    loss.backward()
    state = run_one_step(split_task, micro_batch_size=micro_batch_size)
    assert_same_gradients(state.model, expected)
    torch.testing.assert_close(state.loss, loss)


def test_unsplittable_loss_runs_in_one_pass():
    split_task = bb.Task(
        model=lambda: build_mlp().double(), train=(X, Y), loss=lambda model, batch: model(batch[0]).logsumexp((0, 1))
    )
    expected = split_task.build(0)
    split_task.loss(expected, (X, Y)).backward()
    assert_same_gradients(run_one_step(split_task, micro_batch_size=4).model, expected)


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def build_convnet_without_dropout():
    return nn.Sequential(*(layer for layer in build_convnet() if not isinstance(layer, nn.Dropout)))


@pytest.mark.parametrize("micro_batch_size", [5, 10, 100])
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (build_batchnorm_mlp, make_vector_data(23)),
        (build_batchnorm_mlp, make_vector_data(21)),
        (build_convnet_without_dropout, make_image_data(23)),
        (lambda: nn.Sequential(nn.Linear(6, 4), NormThenTanh(4), nn.Linear(4, 3)), make_vector_data(23)),
    ],
)
def test_batchnorm_groups_are_independent_of_micro_batch_size(model, data, micro_batch_size):
    x, y = data[0].double(), data[1]
    split_task = bb.Task(model=lambda: model().double(), train=(x, y))
    state = run_one_step(split_task, micro_batch_size=micro_batch_size, batchnorm_group=5)

    order = torch.randperm(len(x), generator=make_generator(0, "order", 0))
    initial, expected = nn.Sequential(*split_task.build(0)), nn.Sequential(*split_task.build(0))
    running_stats = 0
    for indices in order.split([5, 5, 5, 5, 3] if len(x) == 23 else [5, 5, 5, 6]):
        expected.load_state_dict(initial.state_dict())
        (F.cross_entropy(expected(x[indices]), y[indices], reduction="sum") / len(x)).backward()
        running_stats += torch.stack([expected[1].running_mean, expected[1].running_var]) * len(indices) / len(x)
    assert_same_gradients(state.model, expected)
    torch.testing.assert_close(torch.stack([state.model[1].running_mean, state.model[1].running_var]), running_stats)
    assert state.model[1].num_batches_tracked == 1


def test_activation_checkpointing_recomputes_with_same_groups():
    models = build_batchnorm_mlp, lambda: Checkpointed(*build_batchnorm_mlp())
    assert_same_gradients(
        *(run_one_step(make_task(model), micro_batch_size=10, batchnorm_group=5).model for model in models)
    )


def limit_batch_size(build, max_size=20):
    def raise_if_too_large(module, inputs):
        if len(inputs[0]) > max_size:
            raise torch.OutOfMemoryError("out of memory")

    def build_limited_model():
        model = build()
        model[-1].register_forward_pre_hook(raise_if_too_large)
        return model

    return build_limited_model


@pytest.mark.parametrize(("model", "group"), [(build_mlp, None), (build_batchnorm_mlp, 15)])
def test_out_of_memory_changes_only_micro_batch_size(model, group):
    full_batch_recipe = make_recipe(batch_size=120, batchnorm_group=group)
    unlimited, limited = (
        bb.train(make_task(factory), full_batch_recipe) for factory in (model, limit_batch_size(model))
    )
    assert_same_weights(unlimited.model, limited.model, rtol=1e-5, atol=1e-6)
    assert limited.metrics == pytest.approx(unlimited.metrics, rel=1e-5)


def test_oversized_group_error_suggests_size_that_fits():
    with pytest.raises(bb.BigbatchError, match=r"group of 120 .* batchnorm_group = 15"):
        bb.train(make_task(limit_batch_size(build_batchnorm_mlp)), make_recipe(batch_size=120))


def test_trained_model_has_no_patched_layers():
    model = bb.train(make_task(build_batchnorm_mlp), make_recipe(batchnorm_group=8)).model
    assert type(model[1]) is nn.BatchNorm1d
    assert "forward" not in vars(copy.deepcopy(model)[1])
