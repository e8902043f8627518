import random
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from factories import build_mlp, make_task, make_vector_data
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import bigbatch as bb
from bigbatch.core import batches
from bigbatch.core.data_wrapping import as_data
from bigbatch.core.datasets import MapStyleData, TensorData
from bigbatch.runtime.data_placement import preload_to_device

CPU = torch.device("cpu")


class IndexDataset(Dataset):
    def __init__(self, noise=lambda: 0.0):
        self.noise = noise

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index + self.noise()]), index


def read_labels(data):
    return torch.cat([batch[1] for batch in data.read(3)]).tolist()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (DataLoader(IndexDataset(), 4, shuffle=True, drop_last=True), range(10)),
        (DataLoader(IndexDataset(), 4, shuffle=True, generator=torch.Generator()), range(10)),
        (DataLoader(IndexDataset(), 2, sampler=SubsetRandomSampler([7, 1, 4])), [1, 4, 7]),
        (DataLoader(IndexDataset(), batch_sampler=[[3, 2], [9]]), [2, 3, 9]),
        (Subset(Subset(TensorDataset(torch.zeros(10), torch.arange(10)), [9, 5, 3]), [2, 0]), [3, 9]),
        ((np.zeros((4, 2))[::-1], np.arange(4)), range(4)),
        (list(DataLoader(IndexDataset(), 4)), range(10)),
    ],
)
def test_as_data_selects_the_sampled_examples(source, expected):
    assert read_labels(as_data(source)) == list(expected)


def test_validation_split_of_a_sampler_with_replacement_is_never_trained_on():
    loader = DataLoader(IndexDataset(), 4, sampler=WeightedRandomSampler([1] * 10, 40))
    splits = bb.Task(build_mlp, loader).for_search().splits
    epochs = islice(splits["train"].ordering.sampler.iterate_epochs(seed=3), 5)
    trained_indices = {index for indices, _ in epochs for index in indices.tolist()}
    assert set(range(10)) - trained_indices == set(read_labels(splits["test"])) != set()


def test_augmentation_depends_only_on_seed_and_index():
    dataset = IndexDataset(lambda: random.random() + np.random.rand() + torch.rand(()).item())
    rng_state = torch.get_rng_state()
    full_batch = next(as_data(dataset).read(10, seed=1))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    assert batches.has_equal_tensors(full_batch, batches.concatenate_batches(list(as_data(loader).read(3, seed=1))))
    assert not batches.has_equal_tensors(full_batch, next(as_data(dataset).read(10, seed=2)))
    assert torch.equal(rng_state, torch.get_rng_state())


def test_only_lists_of_examples_are_preloaded():
    assert type(preload_to_device(as_data(IndexDataset()), CPU)) is MapStyleData
    assert type(preload_to_device(as_data([IndexDataset()[index] for index in range(10)]), CPU)) is TensorData


def test_text_columns_stay_aligned_with_tensors():
    batch = {"x": (torch.arange(4), torch.arange(4) * 2), "name": list("abcd")}
    selected = batches.select_examples(batch, torch.tensor([3, 1]))
    assert (selected["x"][1].tolist(), selected["name"]) == ([6, 2], ["d", "b"])
    assert [regrouped["name"] for regrouped in batches.rebatch_examples([batch, selected], [5, 5])] == [
        list("abcdd"),
        ["b"],
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((torch.zeros(3, 2), torch.zeros(4)), r"lengths \[3, 4\]"),
        (make_vector_data(0), "is empty"),
        (iter([make_vector_data()]), "only once"),
        ("mnist", "is a str"),
        ([(torch.zeros(4), torch.zeros(4))] * 3, "one example or a batch"),
        (DataLoader(IndexDataset(), sampler=cycle([0, 1])), "does not end"),
    ],
)
def test_invalid_data_raises(source, message):
    with pytest.raises(bb.BigbatchError, match=message):
        as_data(source)


def test_for_search_holds_out_ten_percent_of_train_and_drops_test():
    original_task = make_task()
    splits = original_task.for_search().splits
    train_rows, test_rows = ({tuple(row) for row in splits[name].data[0].tolist()} for name in ("train", "test"))
    assert (len(train_rows), len(test_rows)) == (108, 12)
    assert train_rows | test_rows == {tuple(row) for row in original_task.train[0].tolist()}
