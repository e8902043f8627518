import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bigbatch as bb
from bigbatch.core import batches
from bigbatch.zoo import TaskSpec, build_task
from bigbatch.zoo.criteria import METRICS

USER_MODULE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import bigbatch

def make_split(count):
    return torch.randn(count, 4), torch.arange(count) % 3

def load_pair(): return make_split(12), make_split(6)
def load_triple(): return DataLoader(TensorDataset(*make_split(12))), make_split(3), make_split(6)
def load_mapping(): return {"train": make_split(12), "val": make_split(3), "test": make_split(6)}
class InfiniteStream:
    def __iter__(self):
        while True: yield make_split(1000)

def load_stream(): return InfiniteStream(), make_split(6)
def load_unsplit(): return make_split(12)
def raise_error(): raise KeyError("user error")
def build_model(shape, outputs, bias=True): return nn.Linear(shape[0], outputs, bias)
def build_task(): return bigbatch.Task(lambda: nn.Linear(4, 3), *load_pair(), name="custom")
def compute_std(outputs, targets): return outputs.std()
instance = nn.Linear(4, 3)
"""


@pytest.fixture
def make_task(cli, tmp_path):
    """Build a task whose module and CSV file are outside the working directory."""
    (project := tmp_path / "project").mkdir()
    (project / "user.py").write_text(USER_MODULE)
    (project / "homes.csv").write_text("area,price\n" + "".join(f"{n},{250_000 + 1000 * n}\n" for n in range(100)))
    return lambda **options: build_task(TaskSpec.from_dict(options), base_directory=project, download=False)


@pytest.mark.parametrize(("loader", "sizes"), [("pair", [12, 6]), ("triple", [12, 3, 6]), ("mapping", [12, 3, 6])])
def test_network_size_is_inferred_from_data_function(make_task, loader, sizes):
    task = make_task(model="mlp", data=f"user:load_{loader}")
    assert [split.size for split in task.splits.values()] == sizes
    assert task.build(0)(torch.zeros(2, 4)).shape == (2, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "user:build_model", "model_args": {"bias": False}, "data": "user:load_pair", "train_size": 5},
        {"model": "mlp", "data": "homes.csv", "label": "price", "metrics": ["rmse"]},
        {"factory": "user:build_task", "test_size": 2},
    ],
)
def test_origin_rebuilds_task_from_another_directory(make_task, options, tmp_path, monkeypatch):
    path = sys.path.copy()
    task = make_task(**options)
    sys.modules.pop("user", None)
    sys.path[:] = path
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    rebuilt = build_task(TaskSpec.from_dict(json.loads(json.dumps(task.origin))))
    assert rebuilt.origin == task.origin
    assert (rebuilt.splits["train"].size, rebuilt.splits["test"].size) == (
        options.get("train_size", task.splits["train"].size),
        options.get("test_size", task.splits["test"].size),
    )
    assert all(batches.has_equal_tensors(task.splits[name].data, rebuilt.splits[name].data) for name in task.splits)
    torch.testing.assert_close(task.build(1).state_dict(), rebuilt.build(1).state_dict())


def test_regression_metrics_use_original_units(make_task):
    task = make_task(model="mlp", model_args={"depth": 0}, data="homes.csv", label="price", metrics=["rmse", "r2"])
    assert (type(task.criterion), task.score, task.higher_is_better) == (nn.MSELoss, "rmse", False)
    metrics = bb.train(task, bb.Recipe(batch_size=20, epochs=4, optimizer={"name": "sgd", "lr": 0.1})).metrics
    assert metrics["test_r2"] > 0.99
    assert metrics["test_rmse"] == pytest.approx(metrics["test_loss"] ** 0.5 * 1000 * np.arange(100).std(), rel=0.1)


def test_network_size_is_inferred_from_infinite_stream(make_task):
    assert make_task(model="mlp", data="user:load_stream").build(0)[-1].out_features == 3


def test_symlink_suffix_selects_reader(make_task, tmp_path):
    Path("link.csv").symlink_to((tmp_path / "project/homes.csv").rename(tmp_path / "blob"))
    assert make_task(model="mlp", data="link.csv", label="price").splits["train"].size == 80


def test_criteria_and_metrics_by_reference(make_task):
    task = make_task(
        model="mlp", data="user:load_pair", criterion="torch.nn:NLLLoss", metrics={"std": "user:compute_std"}
    )
    assert (type(task.criterion), task.score, task.metrics["std"].__name__) == (nn.NLLLoss, "std", "compute_std")


def test_metrics_match_known_values():
    values = torch.tensor([[1.0], [2], [6]]), torch.tensor([1.0, 3, 2])
    expected = {"mse": 17 / 3, "rmse": (17 / 3) ** 0.5, "mae": 5 / 3, "r2": 1 - 17 / 2}
    assert {name: METRICS[name].function(*values).item() for name in expected} == pytest.approx(expected)
    logits_and_targets = (torch.arange(6.0, 0, -1) / 21).log().expand(1, 4, 6), torch.tensor([[0, 0, 5, -100]])
    expected = {"top5": 2 / 3, "balanced_accuracy": 1 / 2, "perplexity": 21 / 36 ** (1 / 3)}
    assert {name: METRICS[name].function(*logits_and_targets).item() for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "f3"}, "unknown model 'f3'"),
        ({"model": None}, "model is missing"),
        ({"model": "cnn"}, "takes floating-point images.*Use mlp"),
        ({"model": "user:instance"}, "Expected a function that builds one"),
        ({"model": "user:build_model", "model_args": {"bais": 1}}, "unexpected keyword argument 'bais'"),
        ({"data": "MNIST"}, "Did you mean 'mnist'"),
        ({"data": "missing.csv"}, "missing.csv: no such file"),
        ({"data": "user.py"}, "is not a .csv"),
        ({"data": "user:load_unsplit"}, r"Return \(train, test\)"),
        ({"data": "user:make_split"}, "missing a required argument"),
        ({"label": "price"}, "label does not apply"),
        ({"criterion": "mes"}, "Did you mean 'mse'"),
        ({"metrics": ["f1"]}, "unknown metric"),
        ({"data": "homes.csv", "label": "price", "score": "top5"}, "was read as regression"),
        ({"factory": "user:build_task"}, "data, model would be ignored"),
        ({"factory": "user:load_pair", "model": None, "data": None}, "Return a bigbatch.Task"),
    ],
)
def test_invalid_spec_raises(make_task, options, message):
    with pytest.raises(bb.BigbatchError, match=message):
        make_task(**{"model": "mlp", "data": "user:load_pair"} | options)


def test_user_exception_propagates(make_task):
    with pytest.raises(KeyError, match="user error"):
        make_task(model="mlp", data="user:raise_error")


def test_text_trains_a_transformer(make_task):
    Path("story.txt").write_text("abcde" * 200)
    task = make_task(model="transformer", model_args={"width": 0.25, "depth": 1}, data="story.txt", context=8)
    recipe = bb.Recipe(batch_size=16, epochs=4, optimizer={"name": "adam", "lr": 0.02})
    assert (task.score, bb.train(task, recipe).metrics["test_accuracy"]) == ("loss", 1)


def test_init_writes_trainable_run_and_never_overwrites(cli):
    assert "bigbatch train new/run.toml" in cli("init", "new").out
    assert cli("train", "new/run.toml", "--json").json["metrics"]["test_accuracy"] > 0.9
    Path("new/run.toml").unlink()
    Path("new/my_task.py").write_text("edited")
    assert cli("init", "new").code == 2
    assert (Path("new/my_task.py").read_text(), Path("new/run.toml").exists()) == ("edited", False)


def test_bce_uses_one_logit_for_two_classes(tmp_path):
    def make_bce_task(class_count):
        rows = "".join(f"{row % class_count + row / 1000},{'abc'[row % class_count]}\n" for row in range(100))
        (tmp_path / "table.csv").write_text("x,label\n" + rows)
        spec = TaskSpec(model="mlp", data="table.csv", criterion="bce", metrics=["balanced_accuracy"])
        return build_task(spec, base_directory=tmp_path)

    run = bb.train(make_bce_task(2), bb.Recipe(batch_size=20, epochs=5, optimizer={"name": "adam", "lr": 0.01}))
    assert run.model(torch.zeros(3, 1)).shape == (3, 1)
    assert run.metrics["test_accuracy"] == run.metrics["test_balanced_accuracy"] == 1
    with pytest.raises(bb.BigbatchError, match=r"has 3\. Use .cross_entropy"):
        make_bce_task(3)
