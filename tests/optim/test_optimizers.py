import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import bigbatch as bb
from bigbatch.optim.factory import set_lr_factor
from bigbatch.optim.muon import get_hidden_matrices

NAMES = ["sgd", "adam", "adamw", "rmsprop", "lars", "lamb", "muon", "spectral_muon"]


def make_recipe(name, **settings):
    constants = {"name": name, "weight_decay": 0.1} | ({"momentum": 0.9} if name == "sgd" else {})
    return bb.Recipe(batch_size=4, epochs=1, optimizer=constants, **settings)


def train(model, optimizer, batch, steps=3):
    for step in range(steps):
        set_lr_factor(optimizer, 0.5**step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
    return torch.cat([weight.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("nesterov", [False, True])
def test_lars_follows_its_formula(nesterov):
    weight = nn.Parameter(torch.randn(3, 4, dtype=torch.float64))
    optimizer = bb.LARS([weight], 2.0, weight_decay=0.1, trust_coefficient=0.02, nesterov=nesterov)
    w, velocity = weight.detach().numpy().copy(), 0
    for _ in range(4):
        weight.grad = torch.randn_like(weight)
        g = weight.grad.numpy().copy()
        optimizer.step()
        update = (g + 0.1 * w) * 0.02 * np.linalg.norm(w) / (np.linalg.norm(g) + 0.1 * np.linalg.norm(w))
        velocity = 0.9 * velocity + update
        w -= 2.0 * (update + 0.9 * velocity if nesterov else velocity)
        np.testing.assert_allclose(weight.detach(), w, rtol=1e-12)


def test_lamb_follows_its_formula_and_its_learning_rate_is_the_relative_step():
    weight = nn.Parameter(30 * torch.randn(3, 4, dtype=torch.float64))
    optimizer = bb.LAMB([weight], 0.01, weight_decay=0.1)
    w, m, v = weight.detach().numpy().copy(), 0, 0
    for step in range(1, 5):
        weight.grad = torch.randn_like(weight)
        g, before = weight.grad.numpy().copy(), weight.detach().clone()
        optimizer.step()
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6) + 0.1 * w
        w -= 0.01 * update * np.linalg.norm(w) / np.linalg.norm(update)
        np.testing.assert_allclose(weight.detach(), w, rtol=1e-10)
        assert ((weight - before).norm() / before.norm()).item() == pytest.approx(0.01)


@pytest.mark.parametrize("kind", [bb.LARS, bb.LAMB])
def test_no_trust_ratio_for_a_zero_norm_or_an_undecayed_bias(kind):
    zero, bias, still = (nn.Parameter(start) for start in (torch.zeros(2, 2), torch.full((2,), 5.0), torch.ones(2, 2)))
    zero.grad, bias.grad, still.grad = torch.ones(2, 2), torch.ones(2), torch.zeros(2, 2)
    assert kind([zero, bias, still, nn.Parameter(torch.ones(1))], 0.1).step(lambda: 7) == 7
    torch.testing.assert_close(zero.detach(), torch.full((2, 2), -0.1))
    torch.testing.assert_close(bias.detach(), torch.full((2,), 4.9))
    assert still.eq(1).all()


def test_muon_is_torchs_muon_and_adamw(network, images):
    reference = copy.deepcopy(network.float())
    kernel = nn.Parameter(reference[0].weight.detach().flatten(1))  # shares its memory
    matrices = [kernel, reference[4].weight]
    others = [weight for name, weight in reference.named_parameters() if name not in ("0.weight", "4.weight")]
    references = [
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0.1),
    ]
    optimizer, initial = bb.build_optimizer(make_recipe("muon"), network), copy.deepcopy(network)
    for _ in range(3):
        for weight, twin in zip(network.parameters(), reference.parameters(), strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        kernel.grad = reference[0].weight.grad.flatten(1)
        for stepper in (optimizer, *references):
            stepper.step()
    for first, weight, twin in zip(initial.parameters(), network.parameters(), reference.parameters(), strict=True):
        assert (weight - twin).norm() < 0.05 * (twin - first).norm()  # torch computes in bfloat16


def test_muon_leaves_embeddings_and_the_head_to_adamw():
    model = nn.Sequential(nn.Embedding(5, 4), nn.MultiheadAttention(4, 2), nn.LayerNorm([3, 4]), nn.Linear(4, 5))
    hidden = get_hidden_matrices(model)
    assert [name for name, w in model.named_parameters() if w in hidden] == ["1.in_proj_weight", "1.out_proj.weight"]


@pytest.mark.parametrize("name", NAMES)
def test_a_capturable_optimizer_agrees_with_the_plain_one(name, network, images):
    twin = copy.deepcopy(network)
    optimizer = bb.build_optimizer(make_recipe(name), twin, capturable=True)
    lrs = [group["lr"] for group in optimizer.param_groups]
    expected = train(network, bb.build_optimizer(make_recipe(name), network), images)
    torch.testing.assert_close(train(twin, optimizer, images), expected, atol=1e-7, rtol=1e-5)
    assert all(lr is group["lr"] for lr, group in zip(lrs, optimizer.param_groups, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_resuming_is_exact_even_from_state_that_lost_its_layout(name, network, images):
    network.to(memory_format=torch.channels_last)
    optimizer = bb.build_optimizer(make_recipe(name), network)
    train(network, optimizer, images)
    twin, file = copy.deepcopy(network), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    saved["state"] = {
        index: {key: value.contiguous() for key, value in state.items()} for index, state in saved["state"].items()
    }
    resumed = bb.build_optimizer(make_recipe(name), twin)
    resumed.load_state_dict(saved)
    assert torch.equal(train(twin, resumed, images), train(network, optimizer, images))


def test_groups_decay_and_frozen_parameters(network):
    network[0].weight.requires_grad_(False)
    groups = [{"params": ["6.*"], "lr_scale": 10}, {"params": ["*.weight"], "decay_scale": 0.5}]
    optimizer = bb.build_optimizer(make_recipe("adamw", groups=groups, decay_norms_and_biases=False), network)
    settings = {w: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for w in group["params"]}
    named = {name: settings.get(weight) for name, weight in network.named_parameters()}
    assert named["0.weight"] is None
    assert (named["1.weight"], named["4.weight"]) == ((1e-3, 0), (1e-3, 0.05))
    assert (named["6.weight"], named["6.bias"]) == ((1e-2, 0.1), (1e-2, 0))


def test_sgd_takes_sparse_gradients_and_late_ones():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2))
    plain = bb.Recipe(batch_size=1, epochs=1, optimizer={"name": "sgd", "momentum": 0.9})
    assert train(model, bb.build_optimizer(plain, model), (torch.arange(2), torch.arange(2))).isfinite().all()
    late = bb.build_optimizer(plain, layer := model[1])
    layer.bias.grad, before = None, layer.bias.detach().clone()
    late.step()
    layer.bias.grad = torch.ones(2)
    late.step()
    torch.testing.assert_close(layer.bias.detach(), before - 1e-3)


def test_invalid_arguments_are_named(network):
    with pytest.raises(bb.BigbatchError, match=r"'head\.\*' matches no parameter.*0\.weight"):
        bb.build_optimizer(make_recipe("adam", groups=[{"params": ["head.*"]}]), network)
    with pytest.raises(bb.BigbatchError, match="momentum = 2"):
        bb.LARS(network.parameters(), momentum=2)
    with pytest.raises(bb.BigbatchError, match="no trainable"):
        bb.build_optimizer(make_recipe("adam"), network.requires_grad_(False))
