import copy
import math
import tomllib

import pytest
import torch
from factories import build_mlp, make_vector_data
from torch import nn
from torch.optim import lr_scheduler as lrs

import bigbatch as bb
from bigbatch.adviser.export import format_pytorch
from bigbatch.core.from_scheduler import read_schedule


def build_transformers_schedule(name, optimizer, step_count):
    return pytest.importorskip("transformers.optimization").get_scheduler(name, optimizer, 3, step_count)


SCHEDULERS = {
    "one_cycle": lambda o, n: lrs.OneCycleLR(o, 0.1, total_steps=n, pct_start=0.27),
    "three_phase": lambda o, n: lrs.OneCycleLR(o, 0.1, total_steps=n, three_phase=True, anneal_strategy="linear"),
    "cosine": lambda o, n: lrs.CosineAnnealingLR(o, n, 1e-4),
    "polynomial": lambda o, n: lrs.PolynomialLR(o, n, 2.0),
    "linear": lambda o, n: lrs.LinearLR(o, 1.0, 0.0, n),
    "sequential": lambda o, n: lrs.SequentialLR(o, [lrs.LinearLR(o, 0.1, 1, 3), lrs.CosineAnnealingLR(o, n - 3)], [3]),
    "transformers_linear": lambda o, n: build_transformers_schedule("linear", o, n),
    "transformers_cosine": lambda o, n: build_transformers_schedule("cosine", o, n),
    "step": lambda o, n: lrs.StepLR(o, n // 3, 0.5),
    "multi_step": lambda o, n: lrs.MultiStepLR(o, [3, 3, n - 2], 0.3),
    "exponential": lambda o, n: lrs.ExponentialLR(o, 0.9),
    "chained": lambda o, n: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.2, 4), lrs.ExponentialLR(o, 0.95)]),
    "lambda": lambda o, n: lrs.LambdaLR(o, lambda step: 2 / math.sqrt(step + 1)),
    "restarts": lambda o, n: lrs.CosineAnnealingWarmRestarts(o, 3, 2),
    "cyclic": lambda o, n: lrs.CyclicLR(o, 0.01, 0.1, 4, mode="triangular2"),
}
DECLARES_LENGTH = list(SCHEDULERS)[:8]


def build_sgd(model=None):
    return torch.optim.SGD((model or build_mlp()).parameters(), lr=0.05, momentum=0.9)


def record_steps(scheduler, step_count):
    rows = []
    for _ in range(step_count):
        group = scheduler.optimizer.param_groups[0]
        rows.append((group["lr"], group["momentum"]))
        scheduler.optimizer.step()
        scheduler.step()
    return rows


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("step_count", [12, 700])
def test_schedule_matches_scheduler_before_and_after_stepping(name, step_count):
    scheduler = SCHEDULERS[name](build_sgd(), step_count)
    schedule, (peak_lr,) = read_schedule(scheduler, step_count)
    for step, (lr, momentum) in enumerate(record_steps(scheduler, step_count)):
        assert peak_lr * schedule.get_decay_factor(step / step_count) == pytest.approx(lr, rel=2e-6, abs=1e-13)
        assert (schedule.get_momentum(step / step_count) or 0.9) == pytest.approx(momentum)
    assert read_schedule(scheduler, step_count) == (schedule, [peak_lr])
    recipe = bb.Recipe(batch_size=1, epochs=1, schedule=schedule)
    assert bb.Recipe(**tomllib.loads(recipe.toml())["recipe"]) == recipe


@pytest.mark.parametrize("name", ["one_cycle", "cosine", "sequential", "transformers_cosine", "exponential"])
def test_common_schedules_need_few_knots(name):
    step_count = 100 if name == "exponential" else 5003
    assert len(read_schedule(SCHEDULERS[name](build_sgd(), step_count), step_count)[0].factors) <= 4


@pytest.mark.parametrize("name", DECLARES_LENGTH)
@pytest.mark.parametrize("steps_per_epoch", [1, 3], ids=["per_epoch", "per_batch"])
def test_learning_rates_match_with_partial_batches(name, steps_per_epoch):
    scheduler = SCHEDULERS[name](build_sgd(), 8 * steps_per_epoch)
    recipe = bb.Recipe.from_optimizer(scheduler.optimizer, scheduler=scheduler, batch_size=16, epochs=8)
    expected = [lr for lr, _ in record_steps(scheduler, 8 * steps_per_epoch) for _ in range(3 // steps_per_epoch)]
    assert [state.lr for state in bb.states(bb.Task(build_mlp, make_vector_data(37)), recipe)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    "build_optimizer",
    [
        build_sgd,
        lambda model: torch.optim.AdamW(model[2].parameters(), lr=0.01, weight_decay=0.3),
        lambda model: torch.optim.RMSprop(model.parameters(), alpha=0.9, weight_decay=0.1, centered=True),
    ],
    ids=["sgd", "adamw_head_only", "rmsprop"],
)
def test_training_matches_plain_loop(build_optimizer):
    model, (inputs, targets) = build_mlp(), make_vector_data(32)
    optimizer, initial_model = build_optimizer(model), copy.deepcopy(model)
    scheduler = lrs.OneCycleLR(optimizer, 0.02, total_steps=10)
    recipe = bb.Recipe.from_optimizer(optimizer, model, batch_size=32, epochs=10)  # finds the scheduler
    run = bb.train(bb.Task(lambda: copy.deepcopy(initial_model), (inputs, targets)), recipe, device="cpu")
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)


def test_milestones_within_epochs_count_epochs():
    scheduler = lrs.MultiStepLR(build_sgd(), [5, 8], 0.2)
    recipe = bb.Recipe.from_optimizer(scheduler.optimizer, scheduler=scheduler, batch_size=8, epochs=10)
    assert recipe.schedule.to_dict() == {"name": "step", "warmup": 0, "milestones": [0.5, 0.8], "factor": 0.2}


@pytest.mark.parametrize(
    ("build_scheduler", "settings", "message"),
    [
        (lrs.ReduceLROnPlateau, {}, "ReduceLROnPlateau depends on a metric"),
        (lambda o: lrs.ExponentialLR(o, 0.9), {}, "ExponentialLR does not record.*scheduler_steps"),
        (lambda o: lrs.StepLR(o, 30), {}, "StepLR does not record"),
        (lambda o: lrs.CosineAnnealingLR(o, 4), {}, "CosineAnnealingLR does not record"),
        (lambda o: lrs.CosineAnnealingLR(o, 10, 0.005), {}, "different schedules"),
        (lambda o: lrs.OneCycleLR(o, 0.1, 10), {"scheduler_steps": 20}, "cannot read 20 steps of OneCycleLR"),
        (lambda o: lrs.LambdaLR(o, lambda step: 1 - step), {"scheduler_steps": 5}, "finite and positive"),
        (lambda o: lrs.StepLR(build_sgd(), 3), {}, "another optimizer"),
        (lambda o: lrs.StepLR(o, 3), {"schedule": "cosine"}, "not both"),
        (lambda o: object(), {}, "object, from builtins, is not"),
    ],
)
def test_unreadable_scheduler_is_rejected(build_scheduler, settings, message):
    model = build_mlp()
    optimizer = torch.optim.SGD([{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}], 0.1)
    with pytest.raises(bb.BigbatchError, match=message):
        bb.Recipe.from_optimizer(
            optimizer, model, scheduler=build_scheduler(optimizer), batch_size=8, epochs=10, **settings
        )


def test_modified_optimizer_needs_one_scheduler_or_a_schedule():
    optimizer = build_sgd()
    schedulers = [lrs.StepLR(optimizer, 2), lrs.LinearLR(optimizer)]
    with pytest.raises(bb.BigbatchError, match="LinearLR and StepLR modified"):
        bb.Recipe.from_optimizer(optimizer, batch_size=8, epochs=10)
    schedulers.clear()
    with pytest.raises(bb.BigbatchError, match="a scheduler modified"):
        bb.Recipe.from_optimizer(optimizer, batch_size=8, epochs=10)
    assert bb.Recipe.from_optimizer(optimizer, batch_size=8, epochs=10, schedule="linear").optimizer.lr == 0.05


def test_optimizer_that_a_recipe_cannot_hold_is_rejected():
    model = build_mlp()
    with pytest.raises(bb.BigbatchError, match="only some parameters of a Sequential"):
        bb.Recipe.from_optimizer(build_sgd(model[2]), batch_size=8, epochs=1)
    with pytest.raises(bb.BigbatchError, match="2 of the optimizer's 4 parameters are not in the Linear"):
        bb.Recipe.from_optimizer(build_sgd(model), model[0], batch_size=8, epochs=1)
    with pytest.raises(bb.BigbatchError, match="unknown optimizer 'SGD', from"):
        bb.Recipe.from_optimizer(type("SGD", (torch.optim.SGD,), {})(model.parameters()), batch_size=8, epochs=1)
    optimizer = build_sgd(model)
    optimizer.register_step_post_hook(lambda *arguments: None)
    with pytest.raises(bb.BigbatchError, match="step hooks"):
        bb.Recipe.from_optimizer(optimizer, batch_size=8, epochs=1)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_exported_code_matches_training(optimizer_class):
    inputs, targets = make_vector_data(32)
    task = bb.Task(build_mlp, (inputs, targets))
    scheduler = lrs.OneCycleLR(optimizer_class(build_mlp().parameters()), 0.01, total_steps=40)
    recipe = bb.Recipe.from_optimizer(scheduler.optimizer, scheduler=scheduler, batch_size=8, epochs=10)
    recipe = recipe.replace(batch_size=32, schedule={"warmup": 0.2})
    variables = {"model": task.build(0), "steps": 10}
    exec(format_pytorch(recipe), variables)
    for _ in range(10):
        variables["optimizer"].zero_grad()
        nn.functional.cross_entropy(variables["model"](inputs), targets).backward()
        variables["optimizer"].step()
        variables["scheduler"].step()
    expected = bb.train(task, recipe, device="cpu").model.state_dict()
    torch.testing.assert_close(variables["model"].state_dict(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("data_size", [33, 37, 64])
def test_learning_rates_match_with_a_length_in_steps(data_size):
    scheduler = lrs.CosineAnnealingLR(build_sgd(), 20)
    recipe = bb.Recipe.from_optimizer(scheduler.optimizer, scheduler=scheduler, batch_size=16, steps=20)
    actual = [state.lr for state in bb.states(bb.Task(build_mlp, make_vector_data(data_size)), recipe)]
    assert actual == pytest.approx([lr for lr, _ in record_steps(scheduler, 20)])
