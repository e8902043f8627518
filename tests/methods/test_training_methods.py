import copy
import pickle
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import bigbatch as bb
from bigbatch.core.schedules import Cosine, Step
from bigbatch.methods import StepPlan
from bigbatch.methods.batch_growth import DynamicSampling


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def compute_gradient(model, vector, batch):
    model = copy.deepcopy(model)
    nn.utils.vector_to_parameters(vector, model.parameters())
    loss = cross_entropy(model(batch[0]), batch[1])
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("name", ["sam", "asam"])
def test_sam_computes_perturbed_gradient_and_restores_state(name, make_methods, make_backward, network, images):
    w, reference, standalone = flatten_parameters(network), copy.deepcopy(network), copy.deepcopy(network)
    g, scale = compute_gradient(network, w, images), w.abs() if name == "asam" else 1
    expected = compute_gradient(network, w + 0.3 * scale**2 * g / (scale * g).norm(), images)

    loss = make_backward(network, make_methods([{"name": name, "rho": 0.3}]))(images)
    cross_entropy(standalone(images[0]), images[1]).backward()
    with bb.SAM(standalone, rho=0.3, adaptive=name == "asam").perturbed():
        cross_entropy(standalone(images[0]), images[1]).backward()

    assert loss == cross_entropy(reference(images[0]), images[1])
    for model in (network, standalone):
        torch.testing.assert_close(flatten_gradients(model), expected)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_sam_with_accumulation_grad_scaler_and_shared_autocast():
    model, x, y = nn.Linear(5, 3), torch.randn(12, 5), torch.arange(12) % 3
    g = compute_gradient(model, flatten_parameters(model), (x, y))
    expected = compute_gradient(model, flatten_parameters(model) + g / g.norm(), (x, y))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), lr=1)

    def accumulate_gradients():
        for rows in (slice(9), slice(9, 12)):
            scaler.scale(cross_entropy(model(x[rows]), y[rows], reduction="sum") / 12).backward()

    with torch.autocast("cpu", torch.bfloat16):
        accumulate_gradients()
        with bb.SAM(model, rho=1).perturbed():
            accumulate_gradients()
    scaler.unscale_(optimizer)
    assert (flatten_gradients(model) - expected).norm() < 0.02 * expected.norm() < 0.1 * (g - expected).norm()


@pytest.mark.parametrize("value", [0.0, torch.inf])
def test_sam_skips_perturbation_for_zero_or_infinite_gradient(value):
    model = nn.Linear(2, 1)
    with pytest.raises(bb.BigbatchError, match="backward"), bb.SAM(model).perturbed():
        pass
    original, model.weight.grad = flatten_parameters(model), torch.full((1, 2), value)
    with bb.SAM(model).perturbed():
        assert torch.equal(flatten_parameters(model), original)


def test_adversarial_training_mixes_clean_and_perturbed_gradients(make_methods, make_backward, network, images):
    (x, y), w = images, flatten_parameters(network)
    cross_entropy(copy.deepcopy(network)(leaf := x.clone().requires_grad_()), y).backward()
    perturbed = x + 0.1 * leaf.grad.sign(), y
    expected = 0.75 * compute_gradient(network, w, images) + 0.25 * compute_gradient(network, w, perturbed)
    make_backward(network, make_methods([{"name": "adversarial", "epsilon": 0.1, "weight": 0.25}]))(images)
    torch.testing.assert_close(flatten_gradients(network), expected)
    assert (network[1].num_batches_tracked, x.requires_grad) == (1, False)


def test_conservative_training_descends_proximal_loss(make_methods, make_backward, network, images):
    (method,) = make_methods([{"name": "conservative", "strength": 2}])
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    run_backward, w = make_backward(network, [method]), flatten_parameters(network)
    for _ in range(2):
        w0 = w
        for _ in range(3):
            w = w - 0.1 * (compute_gradient(network, w, images) + 2 * (w - w0))
        method.apply_update(lambda batch: (run_backward(batch), optimizer.step())[0], images)
        torch.testing.assert_close(flatten_parameters(network), w)
    assert network[1].num_batches_tracked == 2


def test_clipping_applies_after_sam_regardless_of_recipe_order(make_methods, make_backward, network, images):
    make_backward(network, make_methods(["sam"]))(images)
    unclipped = flatten_gradients(network)
    make_backward(network, make_methods([{"name": "clip", "norm": 0.01}, "sam"]))(images)
    torch.testing.assert_close(flatten_gradients(network), 0.01 * unclipped / unclipped.norm())


def test_weight_average_decays_by_example_count(network, images):
    average, history, sizes = bb.WeightAverage(network, half_life=20), [], [10, 20, 5]
    for size in sizes:
        nn.utils.vector_to_parameters(torch.randn_like(flatten_parameters(network)), network.parameters())
        network(images[0])
        history.append(torch.cat([flatten_parameters(network), network[1].running_var]))
        average.step(size)
    decays = [0.5 ** (age / 20) for age in (35, 25, 5, 0)]
    coefficients = torch.tensor([end - start for start, end in pairwise(decays)]).double()
    resumed = bb.WeightAverage(network, half_life=20)
    resumed.load_state_dict(average.state_dict())
    with resumed.scored():
        actual = torch.cat([flatten_parameters(network), network[1].running_var])
        torch.testing.assert_close(actual, coefficients @ torch.stack(history) / coefficients.sum())
    assert torch.equal(torch.cat([flatten_parameters(network), network[1].running_var]), history[-1])


@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [(Step(milestones=(0.25, 0.5, 0.75), factor=0.2), [12, 60, 300, 500]), (Cosine(), [12, 24, 48, 96, 192, 384, 500])],
)
def test_grow_batch_preserves_learning_rate_to_batch_size_ratio(schedule, sizes, make_methods):
    (method,) = make_methods([{"name": "grow_batch", "max_batch_size": 500}], schedule=schedule)
    decays = [schedule.get_decay_factor(position / 1000) for position in range(1001)]
    plans = [method.adjust_step_plan(StepPlan(12, decay)) for decay in decays]
    assert sorted({plan.batch_size for plan in plans}) == sizes
    assert [plan.decay / plan.batch_size for plan in plans] == pytest.approx([decay / 12 for decay in decays])
    assert max(plan.decay for plan in plans) == pytest.approx(1)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("noise_scale", "expected_size"), [(10, 16), (200, 64), (1e6, 100)])
def test_dynamic_sampling_grows_until_norm_test_passes(noise_scale, expected_size, reduction, make_backward):
    # Each example's gradient is its input, so tr(Σ) / |G|² is known. The norm test passes at B >= 0.235 times that.
    model, mean = nn.Linear(400, 1, bias=False), noise_scale**-0.5
    method = DynamicSampling(model, batch_size=16, max_batch_size=100, theta=0.9, is_sum_reduction=reduction == "sum")
    run_backward = make_backward(model, [method], lambda output, _: getattr(output, reduction)())
    for _ in range(60):
        x = torch.randn(method.adjust_step_plan(StepPlan(16, 1)).batch_size, 400) + mean
        run_backward((x, x[:, 0]))
        torch.testing.assert_close(flatten_gradients(model), getattr(x, reduction)(0))
    assert method.adjust_step_plan(StepPlan(16, 0.5)) == (expected_size, 0.5)


@pytest.mark.parametrize(("layer_class", "shape"), [(nn.BatchNorm1d, (3,)), (nn.BatchNorm2d, (3, 2, 2))])
@pytest.mark.parametrize("group_sizes", [[4, 4], [4, 4, 2], [4, 5], [3]])
def test_ghost_batchnorm_matches_batchnorm_per_group(layer_class, shape, group_sizes):
    reference, x = nn.Sequential(layer_class(3)), torch.randn(sum(group_sizes), *shape)
    nn.init.normal_(reference[0].weight)
    ghost = pickle.loads(pickle.dumps(copy.deepcopy(bb.ghost_batchnorm(copy.deepcopy(reference), 4))))
    torch.testing.assert_close(ghost(x), torch.cat([reference(group) for group in x.split(group_sizes)]))
    torch.testing.assert_close(ghost[0].running_mean, 0.1 * x.transpose(0, 1).flatten(1).mean(1))
    assert isinstance(ghost[0], layer_class)
    reference.load_state_dict(ghost.state_dict())
    torch.testing.assert_close(ghost.eval()(x), reference.eval()(x))


def test_ghost_batchnorm_rejects_invalid_group_and_unsupported_layers():
    with pytest.raises(bb.BigbatchError, match="at least 2"):
        bb.ghost_batchnorm(nn.BatchNorm1d(2), 1)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.SyncBatchNorm(2))
    with pytest.raises(bb.BigbatchError, match="'1' is a SyncBatchNorm"):
        bb.ghost_batchnorm(model, 2)
    assert type(model[0]) is nn.BatchNorm1d


def test_methods_are_built_in_stage_order(make_methods):
    names = ["average", "clip", "label_smoothing", "sam", "mixup", "flip", "crop"]
    expected = ["Crop", "Flip", "Mixup", "LabelSmoothing", "SAM", "GradientClipping", "WeightAverage"]
    assert [type(method).__name__ for method in make_methods(names)] == expected


VECTOR_BATCH, TOKEN_BATCH = (torch.zeros(4, 5), torch.arange(4) % 3), (torch.ones(4, 5).long(), torch.arange(4) % 3)


@pytest.mark.parametrize(
    ("methods", "overrides", "message"),
    [
        (["bc", "cutmix"], {}, "bc and cutmix"),
        (["bc"], {"sample_batch": (VECTOR_BATCH[0], torch.ones(4).long())}, "only one class, 1"),
        (["bc"], {"sample_batch": (VECTOR_BATCH[0], VECTOR_BATCH[0]), "class_count": None}, "regression"),
        ([{"name": "bc", "partners": 5}], {}, "12 / 5"),
        (["flip"], {"sample_batch": VECTOR_BATCH}, r"requires images.*float32 \(4, 5\)"),
        (["crop"], {"sample_batch": (torch.zeros(4, 1, 5, 5), torch.zeros(4, 5, 5).long())}, "without spatial"),
        (["mixup"], {"sample_batch": TOKEN_BATCH}, "floating-point inputs"),
        (["mixup"], {"class_count": None}, "class probabilities"),
        (["adversarial"], {"sample_batch": TOKEN_BATCH}, "floating-point inputs"),
        (["label_smoothing"], {"sample_batch": (TOKEN_BATCH[0], TOKEN_BATCH[0])}, "label_smoothing="),
        ([{"name": "grow_batch", "max_batch_size": 99}], {}, "constant schedule"),
        ([{"name": "dynamic_sampling", "max_batch_size": 8}], {}, "8 is below batch_size = 12"),
    ],
)
def test_incompatible_method_raises(methods, overrides, message, make_methods):
    with pytest.raises(bb.BigbatchError, match=message):
        make_methods(methods, **overrides)
