import math

import numpy as np
import pytest
import torch
from torch import nn

import bigbatch as bb
from bigbatch.adviser.critical import fit_critical_batch

SIZES = 8 * 2 ** np.arange(8)


def test_the_fit_recovers_a_known_curve_and_its_interval_covers_it():
    steps = 50 * (1 + 200 / SIZES)
    exact = fit_critical_batch(SIZES, steps)
    assert (exact.value, exact.least_steps) == pytest.approx((200, 50), rel=0.01)
    noisy = (fit_critical_batch(SIZES, steps * noise) for noise in np.random.default_rng(0).lognormal(0, 0.1, (300, 8)))
    assert 0.85 < np.mean([fit.interval[0] < 200 < fit.interval[1] for fit in noisy]) < 0.95


def test_batches_that_are_too_small_do_not_bend_the_fit():
    steps = 50 * (1 + 200 / SIZES) * np.where(SIZES < 32, 2, 1)
    assert fit_critical_batch(SIZES, steps).value == pytest.approx(200, rel=0.01)


def test_sizes_that_all_scale_perfectly_give_no_upper_bound():
    assert fit_critical_batch(SIZES, 1e5 / SIZES).interval[1] == math.inf


def test_least_squares_has_the_critical_batch_size_that_theory_gives():
    """With d white features and no label noise, the best step shrinks the loss by 1 / (1 + B / (d + 1)).

    So the steps to a target are known for each batch size, and the noise scale is d + 1.
    """
    features = 63
    x = torch.randn(20_000, features, generator=torch.Generator().manual_seed(0))
    task = bb.Task(lambda: nn.Linear(features, 1, bias=False), (x, x[:, :1].clone()), criterion=nn.MSELoss())
    recipe = bb.Recipe(batch_size=8, examples=800, optimizer={"name": "sgd", "lr": 0.05}, precision="float32")
    limit = bb.critical_batch_size(task, recipe, target=1e-5)

    sizes = np.array([size.batch_size for size in limit.sizes])
    theory = fit_critical_batch(sizes, math.log(1e5) / np.log1p(sizes / (features + 1)))
    assert 0.5 < limit.value / theory.value < 2
    assert limit.noise_scale == pytest.approx(features + 1, rel=0.3)
    assert limit.recommended <= limit.value
    assert all(size.step_seconds > 0 and size.memory_bytes > 0 for size in limit.sizes)
    assert bb.plot(limit).axes[1].get_ylabel() == "Time to target (s)"
