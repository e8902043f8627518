"""A batch is split only if that leaves its gradient unchanged."""

import random

import pytest
import torch
from factories import build_mlp, make_recipe, make_task, make_vector_data
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import bigbatch as bb
from bigbatch.core.loss import FunctionLoss
from bigbatch.runtime.split_check import is_split_invariant

X, Y = make_vector_data()


def add_term(compute_term):
    def compute_loss(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output, batch[1]) + compute_term(model, output)

    return compute_loss


COUPLED_TERMS = {
    "training mode": lambda model, output: output.var(0).sum() if model.training else 0,
    "large batch": lambda model, output: output.var(0).sum() if len(output) > 100 else 0,
    "zero value": lambda model, output: (term := output.mean(0).square().sum()) - term.detach(),
}


@pytest.mark.parametrize("name", COUPLED_TERMS)
def test_coupled_loss_has_the_full_batch_gradient(name):
    task = make_task(loss=add_term(COUPLED_TERMS[name]))
    task.loss(expected := task.build(0), (X, Y)).backward()
    state = next(bb.states(task, make_recipe(batch_size=120), speed=bb.Speed(chunk=8), device="cpu"))
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (state.model, expected)))


@pytest.mark.parametrize("name", ["large batch", "zero value"])
def test_objective_does_not_split_a_coupled_loss(name):
    assert bb.Objective(build_mlp(), (X, Y), loss=add_term(COUPLED_TERMS[name])).group == 120


def test_interaction_that_starts_later_is_an_error():
    task = make_task(loss=add_term(lambda model, output: output.var(0).sum() * getattr(model, "coefficient", 0)))
    states = bb.states(task, make_recipe(steps=100), speed=bb.Speed(chunk=8))
    for _ in range(10):
        model = next(states).model
    model.coefficient = 1
    with pytest.raises(bb.BigbatchError, match="examples interact"):
        list(states)


def compute_with_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


STOCHASTIC_FORWARDS = {
    "dropout": lambda model, x: model(F.dropout(x, 0.5)),
    "drop path": lambda model, x: model(x) * x.new_empty(len(x), 1).bernoulli_(0.8),
    "diffusion": lambda model, x: model(x + torch.randn_like(x) * torch.randint(1, 9, (len(x), 1))),
    "python": lambda model, x: model(x * random.random()),
    "attention": lambda model, x: model(
        F.scaled_dot_product_attention(*[x.view(-1, 2, 3)] * 3, dropout_p=0.5).flatten(1)
    ),
    "checkpoint": lambda model, x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True),
    "autocast": compute_with_autocast,
}


@pytest.mark.parametrize("is_coupled", [False, True])
@pytest.mark.parametrize("name", STOCHASTIC_FORWARDS)
def test_randomness_neither_hides_nor_imitates_an_interaction(name, is_coupled):
    def compute_loss(model, batch):
        output = STOCHASTIC_FORWARDS[name](model, batch[0])
        return F.cross_entropy(output, batch[1]) + is_coupled * output.logsumexp((0, 1))

    assert is_split_invariant(make_task().build(0), FunctionLoss(compute_loss), (X, Y), 8) is not is_coupled


@pytest.mark.parametrize("is_parallel", [False, True])
def test_state_that_advances_per_pass_matters_only_for_sequential_passes(is_parallel):
    def scale_by_call_count(model, output):
        model.call_count = getattr(model, "call_count", 0) + 1
        return model.call_count * output.square().mean()

    loss = FunctionLoss(add_term(scale_by_call_count))
    assert is_split_invariant(make_task().build(0), loss, (X, Y), 8, is_parallel=is_parallel) is is_parallel


def test_check_leaves_model_and_rng_unchanged():
    def count_calls(model, output):
        model.call_count += 1
        model.total += output.detach().sum()
        return 0

    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, track_running_stats=False), nn.Dropout())
    model.call_count, model.total = 0, nn.Buffer(torch.zeros(()))
    rng_state = torch.get_rng_state()
    assert is_split_invariant(model, FunctionLoss(add_term(count_calls)), (X, Y), 8)
    assert (model.call_count, model.total, model[1].training, model[1].running_mean) == (0, 0, True, None)
    assert torch.equal(rng_state, torch.get_rng_state())
