import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import bigbatch as bb

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
GROW_BATCH = {"name": "grow_batch", "max_batch_size": 16}


@pytest.fixture
def task(network):
    data = torch.randn(43, 2, 6, 6, dtype=torch.float64), torch.arange(43) % 3
    return bb.Task(lambda: copy.deepcopy(network), data, data)


def test_custom_loop_matches_recipe_training(task):
    schedule = {"name": "cosine", "warmup": 0.2}
    methods = [GROW_BATCH, "sam", "label_smoothing", {"name": "average", "half_life": 0.5}]
    recipe = bb.Recipe(batch_size=8, epochs=2, optimizer=SGD, schedule=schedule, methods=methods, batchnorm_group=4)
    model, (x, y) = bb.ghost_batchnorm(task.model(), 4), task.train
    optimizer, sam, average = bb.build_optimizer(recipe, model), bb.SAM(model), bb.WeightAverage(model, half_life=43)
    sampler = bb.ScheduledSampler(43, bb.BatchSchedule.from_recipe(recipe, data_size=43), optimizer)
    while not sampler.done:
        for indices in sampler:
            sampler.step()
            optimizer.zero_grad()
            cross_entropy(model(x[indices]), y[indices], label_smoothing=0.1).backward()
            with sam.perturbed():
                cross_entropy(model(x[indices]), y[indices], label_smoothing=0.1).backward()
            optimizer.step()
            average.step(len(indices))
    with average.scored():
        torch.testing.assert_close(bb.train(task, recipe).model.state_dict(), model.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "methods",
    [
        ["flip", "crop", "rotate_shift", {"name": "bc", "plus": True, "partners": 2}, "adversarial", "asam"],
        [{"name": "dynamic_sampling", "max_batch_size": 16, "theta": 0.1}, "cutmix", "conservative", "clip"],
    ],
)
def test_methods_are_invariant_to_micro_batch_size(methods, task):
    recipe = bb.Recipe(batch_size=8, epochs=2, optimizer=SGD, methods=methods, batchnorm_group=4)
    expected, actual = (bb.train(task, recipe, speed=bb.Speed(chunk=size)) for size in (64, 5))
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())
    test_loss = cross_entropy(expected.model(task.test[0]), task.test[1]).item()
    assert expected.metrics["test_loss"] == pytest.approx(test_loss)


class ForbidHostTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("optimizer_name", ["sgd", "adam", "lars", "lamb", "muon"])
def test_capturable_step_has_no_host_transfers(optimizer_name, make_methods, make_backward, network, images):
    dynamic_sampling = {"name": "dynamic_sampling", "max_batch_size": 99}
    methods = make_methods([dynamic_sampling, "adversarial", "asam", "conservative", "clip", "average"])
    recipe = bb.Recipe(batch_size=12, epochs=1, optimizer=optimizer_name)
    backward, optimizer = make_backward(network, methods), bb.build_optimizer(recipe, network, capturable=True)

    def run_step(batch):
        loss = backward(batch)
        optimizer.step()
        return loss

    step = run_step
    for method in methods:
        step = partial(method.apply_update, step)
    first_loss = step(images)
    with ForbidHostTransfers():
        second_loss = step(images)
    assert second_loss < first_loss
