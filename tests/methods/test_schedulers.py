import copy
import io
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import bigbatch as bb

SCHEDULE = bb.BatchSchedule({0: 2, 5: 8, 40: 18}, rule="sqrt")


def make_sgd(model=None):
    return torch.optim.SGD((model or nn.Linear(1, 1)).parameters(), lr=0.1)


def iterate_batches(sampler, **options):
    loader = DataLoader(range(sampler.data_size), batch_sampler=sampler, **options)
    while not sampler.done:
        for batch in loader:
            sampler.step()
            assert len(batch) == sampler.batch_size
            yield batch.tolist(), round(sampler.optimizer.param_groups[0]["lr"], 9)


def test_batch_size_and_learning_rate_change_within_epoch():
    steps = list(islice(iterate_batches(bb.ScheduledSampler(25, SCHEDULE, make_sgd())), 9))
    assert [(len(batch), lr) for batch, lr in steps] == [
        *[(2, 0.1)] * 3, (8, 0.2), (8, 0.2), (3, 0.2), (8, 0.2), (8, 0.2), (9, 0.3)
    ]  # fmt: skip
    indices = [index for batch, _ in steps for index in batch]
    assert sorted(indices[:25]) == sorted(indices[25:]) == list(range(25))
    assert indices[:25] != indices[25:]


def test_resume_is_exact_with_prefetching_workers():
    expected = list(islice(iterate_batches(bb.ScheduledSampler(25, SCHEDULE, make_sgd(), seed=3)), 12))
    original = bb.ScheduledSampler(25, SCHEDULE, make_sgd(), seed=3)
    resumed = bb.ScheduledSampler(25, SCHEDULE, make_sgd())
    buffer = io.BytesIO()
    prefix = list(islice(iterate_batches(original, num_workers=1, prefetch_factor=4), 4))
    torch.save(original.state_dict(), buffer)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    assert prefix + list(islice(iterate_batches(resumed, num_workers=1, persistent_workers=True), 8)) == expected


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 150), st.sampled_from(["step", "linear", "cosine"]))
def test_sampler_yields_total_examples_for_any_schedule(data_size, batch_size, total_examples, schedule):
    grow_batch = {"name": "grow_batch", "max_batch_size": 30}
    recipe = bb.Recipe(batch_size=batch_size, examples=total_examples, schedule=schedule, methods=[grow_batch])
    sampler = bb.ScheduledSampler(data_size, bb.BatchSchedule.from_recipe(recipe, data_size=data_size), make_sgd())
    assert len(sampler) == len(list(sampler))
    assert sum(len(batch) for batch, _ in iterate_batches(sampler)) == total_examples
    assert not list(sampler)


def test_learning_rate_scheduler_counts_examples():
    recipe = bb.Recipe(batch_size=10, epochs=2, schedule={"name": "linear", "warmup": 0.2})
    scheduler, lrs = bb.build_schedule(recipe, optimizer := make_sgd(), data_size=50), []
    for examples in (10, 5, 5, 40, 40):
        scheduler.step(examples)
        lrs.append(optimizer.param_groups[0]["lr"])
    assert lrs == pytest.approx([0.05, 0.075, 0.1, 0.1, 0.05])
    assert scheduler.done


def test_accumulation_averages_gradients_of_unequal_batches():
    model, x = nn.Linear(3, 1), torch.randn(29, 3)
    reference = copy.deepcopy(model)
    accumulation = bb.Accumulation(bb.BatchSchedule({0: 4, 4: 12}, rule="linear"), optimizer := make_sgd(model))
    batch_sizes = []
    for index, batch in enumerate(x.split([4, 4, 4, 2, 4, 4, 4, 3])):
        (accumulation.weight(len(batch)) * model(batch).square().mean()).backward()
        if accumulation.step(flush=index == 7):
            optimizer.step()
            optimizer.zero_grad()
            batch_sizes.append(accumulation.batch_size)
    assert batch_sizes == [4, 14, 11]
    for batch, lr in zip(x.split(batch_sizes), (0.1, 0.35, 0.3), strict=True):
        reference.zero_grad()
        reference(batch).square().mean().backward()
        torch.optim.SGD(reference.parameters(), lr).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_invalid_usage_raises():
    with pytest.raises(bb.BigbatchError, match="no initial batch size"):
        bb.BatchSchedule({10: 4}, rule="sqrt")
    with pytest.raises(bb.BigbatchError, match="greater than 0"):
        bb.BatchSchedule({0: 0}, rule="sqrt")
    sampler = bb.ScheduledSampler(25, SCHEDULE, optimizer := make_sgd())
    with pytest.raises(bb.BigbatchError, match=r"Call sampler\.step"):
        [list(sampler) for _ in range(4)]
    with pytest.raises(bb.BigbatchError, match="same data"):
        sampler.load_state_dict(bb.ScheduledSampler(26, SCHEDULE).state_dict())
    sampler.step()
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(bb.BigbatchError, match="torch scheduler"):
        sampler.step()
