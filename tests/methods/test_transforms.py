import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torch import nn

import bigbatch as bb
from bigbatch.methods import StepPlan

TRANSFORMS = [
    bb.Flip(),
    bb.Crop(padding=2),
    bb.Crop(fill="edge"),
    bb.RotateShift(),
    bb.BetweenClass(3, partners=2),
    bb.BetweenClass(3, plus=True),
    bb.Mixup(3),
    bb.CutMix(3, probability=1),
    bb.LabelSmoothing(3),
]


@pytest.mark.parametrize("batch_size", [1, 2, 7])
@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)
def test_transform_accepts_any_size_and_container_out_of_place(transform, batch_size):
    x, y = torch.randn(batch_size, 2, 5, 6), torch.arange(batch_size) % 3
    originals = x.clone(), y.clone()
    inputs, targets = transform(x, y, generator=torch.Generator().manual_seed(1))
    mapping = transform({"labels": y, "pixels": x}, generator=torch.Generator().manual_seed(1))
    assert inputs.shape == (batch_size * transform.cost, 2, 5, 6)
    assert inputs.isfinite().all()
    assert all(map(torch.equal, (x, y, mapping["pixels"], mapping["labels"]), (*originals, inputs, targets)))
    assert torch.allclose(targets.sum(1), torch.ones(1)) if targets.ndim == 2 else torch.equal(targets, y)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)
def test_transform_does_not_read_tensor_values_on_host(transform):
    """Meta tensors have no values, so any host read, which would break CUDA graph capture, raises."""
    x, y = transform(torch.empty(4, 2, 5, 6, device="meta"), torch.empty(4, dtype=torch.long, device="meta"))
    assert len(x) == len(y) == 4 * transform.cost


def test_flip_mirrors_half_of_images():
    x = torch.randn(2000, 1, 2, 3)
    flipped = bb.Flip()(x)
    is_mirrored, is_unchanged = ((flipped == expected).flatten(1).all(1) for expected in (x.flip(3), x))
    assert (is_mirrored ^ is_unchanged).all()
    assert is_mirrored.float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("fill", [None, "edge"])
def test_crop_samples_every_window_of_padded_image(fill):
    x, crop = torch.randint(1, 255, (200, 2, 4, 5), dtype=torch.uint8), bb.Crop(padding=1, fill=fill)
    random_parameters = crop.sample_parameters(200, torch.default_generator)
    corners, padded = random_parameters[0].T.tolist(), np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], fill or "constant")
    expected = [image[:, top : top + 4, left : left + 5] for image, (top, left) in zip(padded, corners, strict=True)]
    np.testing.assert_array_equal(crop.transform_batch(x, random_parameters), expected)
    assert len(set(map(tuple, corners))) == 9


def test_rotate_shift_matches_scipy_on_non_square_images():
    x, transform = torch.rand(300, 1, 8, 12, dtype=torch.float64), bb.RotateShift(degrees=30, shift=0.25)
    angles, shifts = random_parameters = transform.sample_parameters(300, torch.default_generator)
    assert (angles.abs().max().rad2deg(), shifts.abs().max()) == pytest.approx((30, 0.25), rel=0.03)
    center = np.array([3.5, 5.5])
    outputs = transform.transform_batch(x, random_parameters)
    for image, actual, angle, (shift_x, shift_y) in zip(x[:5], outputs, angles, shifts.T, strict=False):
        rotation = np.array([[angle.cos(), angle.sin()], [-angle.sin(), angle.cos()]])
        offset = center - rotation @ center + [8 * shift_y.item(), 12 * shift_x.item()]
        expected = ndimage.affine_transform(image[0], rotation, offset, order=1, mode="nearest")
        np.testing.assert_allclose(actual[0], expected, atol=1e-5)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=17), st.integers(1, 4))
def test_bc_selects_distinct_partners_from_other_classes(labels, partners):
    y, batch_size = torch.tensor(labels), len(labels)
    # With one-hot inputs, the nonzero columns of a mixed row identify its source examples.
    mixed, targets = bb.BetweenClass(4, alpha=20, partners=partners)(torch.eye(batch_size), y)
    torch.testing.assert_close(targets, mixed @ nn.functional.one_hot(y, 4).float())
    for base in range(batch_size):
        rows = mixed[base::batch_size]
        partner_indices = [index for row in rows for index in row.nonzero().flatten().tolist() if index != base]
        candidate_count = int((y != y[base]).sum())
        assert (rows[:, base] > 0).all()
        assert len(partner_indices) == (partners if candidate_count else 0)
        assert len(set(partner_indices)) == min(partners, candidate_count)
        assert (y[partner_indices] != y[base]).all()


def test_bc_partners_are_uniform_and_ratios_are_beta():
    y, transform = torch.tensor([0, 1, 1, 1, 2]), bb.BetweenClass(3, alpha=0.5, partners=2)
    offsets, ratios = transform.sample_parameters(2000, torch.default_generator)
    assert stats.kstest(ratios, stats.beta(0.5, 0.5).cdf).pvalue > 0.01
    assert stats.chisquare((offsets % 12).bincount()).pvalue > 0.01
    batch = torch.eye(5), y
    outputs = [transform.transform_batch(batch, (torch.full((5,), offset), ratios[:10]))[0] for offset in range(4)]
    torch.testing.assert_close(outputs[0][:5].diagonal(), ratios[:5])
    assert (torch.cat(outputs)[::5, 1:] > 0).sum(0).tolist() == [2, 2, 2, 2]


def test_bc_partners_divide_loaded_batch_size(make_methods):
    (transform,) = make_methods([{"name": "bc", "partners": 8}], batch_size=1024)
    assert transform.adjust_step_plan(StepPlan(1024, 0.5)) == (128, 0.5)
    assert len(transform(torch.randn(128, 4), torch.arange(128) % 3)[0]) == 1024


def test_bc_plus_matches_formula():
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64) * torch.tensor([1, 3]).view(2, 1, 1, 1) + 2
    mixed, targets = bb.BetweenClass(2, plus=True)(x, torch.arange(2))
    x1, x2 = (image - image.mean() for image in x)
    r = targets[0, 0].double()
    p = 1 / (1 + x1.std() / x2.std() * (1 - r) / r)
    torch.testing.assert_close(mixed[0], (p * x1 + (1 - p) * x2) / (p**2 + (1 - p) ** 2).sqrt(), atol=1e-6, rtol=0)
    assert bb.BetweenClass(2, plus=True)(torch.ones(2, 4), torch.arange(2))[0].eq(0).all()


def test_bc_plus_model_centers_raw_inputs(make_methods, network, images):
    x, reference = images[0] + 5, copy.deepcopy(network.eval())
    make_methods([{"name": "bc", "plus": True}])
    for model in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(bb.centre_inputs(network)))):
        torch.testing.assert_close(model(x), reference(x - x.mean((1, 2, 3), keepdim=True)))
        assert model.state_dict().keys() == reference.state_dict().keys()


def test_kl_loss_gradient_matches_cross_entropy():
    logits, targets = torch.randn(4, 3, requires_grad=True), bb.BetweenClass(3)(torch.eye(4), torch.arange(4) % 3)[1]
    kl_loss, ce_loss = bb.BetweenClass.loss(logits, targets), nn.functional.cross_entropy(logits, targets)
    assert kl_loss.item() == pytest.approx(stats.entropy(targets, logits.detach().softmax(1), axis=1).mean(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(kl_loss, logits), torch.autograd.grad(ce_loss, logits))


def test_mixup_uses_same_ratio_for_inputs_and_regression_targets():
    y, transform = torch.randn(9), bb.Mixup(alpha=2)
    permutation, ratio = random_parameters = transform.sample_parameters(9, torch.default_generator)
    mixed, targets = transform.transform_batch((torch.eye(9), y), random_parameters)
    torch.testing.assert_close(mixed, ratio * torch.eye(9) + (1 - ratio) * torch.eye(9)[permutation])
    torch.testing.assert_close(targets, mixed @ y)


def test_cutmix_targets_match_box_area():
    x, transform, mixed_count = torch.eye(8).view(8, 8, 1, 1).expand(8, 8, 20, 30), bb.CutMix(8, probability=0.7), 0
    for _ in range(200):
        pasted, targets = transform(x, torch.arange(8))
        torch.testing.assert_close(targets, pasted.mean((2, 3)))
        box = (pasted != x).any(1).any(0)
        assert box.sum() == box.any(0).sum() * box.any(1).sum()
        mixed_count += box.any()
    assert mixed_count / 200 == pytest.approx(0.7, abs=0.1)


def test_label_smoothing_matches_torch():
    logits, y = torch.randn(6, 4), torch.arange(6) % 4
    actual = nn.functional.cross_entropy(*bb.LabelSmoothing(4, amount=0.2)(logits, y))
    torch.testing.assert_close(actual, nn.functional.cross_entropy(logits, y, label_smoothing=0.2))


def test_out_of_range_label_raises():
    with pytest.raises(bb.BigbatchError, match="labels from 0 to 2"):
        bb.Mixup(3)(torch.eye(4), torch.arange(4))
