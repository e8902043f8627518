"""Each cause, on a problem constructed to have it."""

import pytest
import torch
from torch import nn

import bigbatch as bb
from bigbatch.adviser.arms import Arm
from bigbatch.adviser.diagnosis import diagnose_gap
from bigbatch.trials import Trial, build_runner

SMALL = bb.Recipe(batch_size=8, epochs=4, optimizer={"name": "sgd", "lr": 0.02}, precision="float32")


def make_least_squares(feature_count, noise=0.1):
    """The curvature is about 2, so gradient descent is stable up to a learning rate of about 1."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1256, feature_count, generator=generator)
    y = x[:, :1] + noise * torch.randn(1256, 1, generator=generator)
    return bb.Task(lambda: nn.Linear(feature_count, 1), (x[:256], y[:256]), (x[256:], y[256:]), criterion=nn.MSELoss())


def diagnose(task, small, large, *, equal_steps=False):
    runner = build_runner(task, small, out=None, device=None, fresh=False)
    recipes = {"small": small, "large": large}
    if equal_steps:
        recipes["equal_steps"] = large.stretched(large.batch_size / small.batch_size)
    arms = {
        name: Arm.from_runs(runner.run_trials([Trial(recipe, 0), Trial(recipe, 1)])) for name, recipe in recipes.items()
    }
    margin = 0.05 * arms["small"].get_mean("score")
    return diagnose_gap(
        **arms, sign=-1, margin=margin, run_control=lambda *trial: runner.run_trials([Trial(*trial)])[0]
    )


@pytest.mark.parametrize("equal_steps", [False, True])
def test_too_few_steps(equal_steps):
    diagnosis = diagnose(make_least_squares(4), SMALL, SMALL.replace(batch_size=128), equal_steps=equal_steps)
    assert diagnosis.cause == "too few steps"
    assert ("as many steps" in diagnosis.explanation) == equal_steps


@pytest.mark.parametrize(("lr", "evidence"), [(50, "diverged"), (0.82, "spiked"), (0.73, "too large")])
def test_an_unstable_step_size(lr, evidence):
    diagnosis = diagnose(make_least_squares(4), SMALL, SMALL.replace(batch_size=256, epochs=12, optimizer={"lr": lr}))
    assert (diagnosis.cause, evidence in diagnosis.explanation) == ("unstable step size", True)


def test_a_generalization_gap():
    """With nearly as many features as examples, a closer fit to the training data is a fit to its noise."""
    small = SMALL.replace(optimizer={"lr": 0.004})
    large = SMALL.replace(batch_size=256, epochs=150, optimizer={"lr": 0.1, "momentum": 0.8})
    assert diagnose(make_least_squares(240, noise=1), small, large).cause == "generalisation gap"


def test_no_gap():
    large = SMALL.replace(batch_size=32, optimizer={"lr": 0.08})
    assert diagnose(make_least_squares(4), SMALL, large).cause == "no gap"
