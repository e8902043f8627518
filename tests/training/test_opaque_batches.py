"""Batches without one row per example train and are measured as in plain PyTorch."""

from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from factories import build_mlp, make_recipe, make_vector_data
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import bigbatch as bb

GENERATOR = torch.Generator().manual_seed(0)
# Lengths reach 12, the batch size, so that a time-major batch is square.
EXAMPLES = [(torch.randn(1 + index, 3, generator=GENERATOR), index % 2) for index in range(12)]


@dataclass(frozen=True, slots=True)
class Graphs:
    nodes: torch.Tensor
    node_counts: list[int]


class Encoding(UserDict):
    def get_sequences(self):
        return self["sequences"]


class Classifier(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.rnn, self.head = pool, nn.GRU(3, 3), nn.Linear(3, 2)

    def forward(self, inputs):
        return self.head(self.pool(self, inputs))


def pool_list(model, sequences):
    return torch.stack([model.rnn(sequence)[0][-1] for sequence in sequences])


def pool_in_train_mode_only(model, sequences):
    assert model.training
    return pool_list(model, sequences)


# Each entry is (input collation, pooling).
LAYOUTS = {
    "packed": (lambda xs: pack_sequence(xs, enforce_sorted=False), lambda model, x: model.rnn(x)[1][0]),
    "time-major": (pad_sequence, lambda model, x: x.sum(0)),
    "list": (list, pool_list),
    "train mode only": (list, pool_in_train_mode_only),
    "dataclass": (
        lambda xs: Graphs(torch.cat(xs), list(map(len, xs))),
        lambda model, graphs: pool_list(model, graphs.nodes.split(graphs.node_counts)),
    ),
    "mapping subclass": (lambda xs: Encoding(sequences=list(xs)), lambda model, x: pool_list(model, x.get_sequences())),
}


class ExampleStream(IterableDataset):
    def __iter__(self):
        return iter(EXAMPLES)


def make_task(layout, dataset=EXAMPLES, **loader_options):
    collate_inputs, pool = LAYOUTS[layout]

    def collate(examples):
        sequences, labels = zip(*examples, strict=True)
        return collate_inputs(sequences), torch.tensor(labels)

    return bb.Task(lambda: Classifier(pool), DataLoader(dataset, 5, collate_fn=collate, **loader_options))


def compute_gradient(task, model, examples):
    inputs, labels = task.train.collate_fn(examples)
    loss = F.cross_entropy(model(inputs), labels)
    return loss, nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters(), materialize_grads=True))


def assert_step_matches_reference(task, micro_batch_size):
    recipe = make_recipe(batch_size=12, epochs=1, optimizer={"lr": 1})
    run = bb.train(task, recipe, speed=bb.Speed(chunk=micro_batch_size), device="cpu")
    initial, final = (nn.utils.parameters_to_vector(model.parameters()) for model in (run.initial_model(), run.model))
    torch.testing.assert_close(initial - final, compute_gradient(task, task.build(0), EXAMPLES)[1])
    assert run.metrics["train_loss"] == pytest.approx(compute_gradient(task, run.model.train(), EXAMPLES)[0].item())


@pytest.mark.parametrize("micro_batch_size", [None, 5])
@pytest.mark.parametrize("dataset", [EXAMPLES, ExampleStream()], ids=["indexable", "stream"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_step_matches_full_batch(layout, dataset, micro_batch_size):
    assert_step_matches_reference(make_task(layout, dataset), micro_batch_size)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_load_opaque_batches():
    assert_step_matches_reference(make_task("packed", num_workers=1, multiprocessing_context="fork"), 5)


@pytest.mark.parametrize("dataset", [EXAMPLES, ExampleStream()], ids=["indexable", "stream"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_noise_scale_counts_examples(layout, dataset):
    task = make_task(layout, dataset)
    model = task.build(0)
    gradients = torch.stack([compute_gradient(task, model, [example])[1] for example in EXAMPLES])
    expected = gradients.var(0, correction=0).sum() / gradients.mean(0).square().sum()
    assert bb.noise_scale(bb.Objective(model, task.train)).value == pytest.approx(expected.item(), rel=1e-3)


def test_stored_run_is_reused_only_for_the_same_examples(tmp_path):
    changed_examples = [(sequence + 1, label) for sequence, label in EXAMPLES]
    first, second, changed = (
        bb.train(make_task("dataclass", dataset), make_recipe(batch_size=6), out=tmp_path).directory
        for dataset in (EXAMPLES, EXAMPLES, changed_examples)
    )
    assert first == second != changed


def test_collate_fn_may_drop_examples():
    x, y = make_vector_data(12)

    def collate(examples):
        return default_collate([example for example in examples if example is not None])

    task = bb.Task(build_mlp, DataLoader([*zip(x, y, strict=True), None], 13, collate_fn=collate))
    state = next(bb.states(task, make_recipe(batch_size=13), device="cpu"))
    assert state.loss.item() == pytest.approx(F.cross_entropy(task.build(0)(x), y).item())


def test_method_that_needs_rows_is_refused():
    with pytest.raises(bb.BigbatchError, match="mixup needs one row per example"):
        bb.train(make_task("list"), make_recipe(batch_size=6, methods=["mixup"]))
