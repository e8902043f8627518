"""How the `measure` and `compare` commands deteruser_model the task of a run or a weights file."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

MODULE = """
import torch
SCALE = [1.0]  # mutable state, which the code hash does not cover
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE[0]
def build(outputs):
    return Net(2, outputs)
"""
SHARPNESS_OPTIONS = "-m", "sharpness", "--json"


def write_csv(name, x, y, label="label"):
    lines = (f"{a},{b},{target}\n" for (a, b), target in zip(x.tolist(), y.tolist(), strict=True))
    Path(name).write_text(f"a,b,{label}\n" + "".join(lines))


@pytest.fixture
def dataset(cli):
    x = torch.rand(100, 2) * torch.tensor([10.0, 4]) + torch.tensor([5.0, 0])
    y = (x[:, 0] - x[:, 1] > 8).long()
    write_csv("train.csv", x[:70], y[:70])
    write_csv("test.csv", x[70:], y[70:])
    Path("user_model.py").write_text(MODULE)
    torch.save({"weight": torch.tensor([[0.0, 0], [1, -1]]), "bias": torch.tensor([0.0, -8])}, "external.pt")
    return x, y


@pytest.fixture
def train(cli, dataset):
    def run_training(keys='data = "train.csv"\ntest_data = "test.csv"'):
        recipe = 'batch_size = 10\nepochs = 3\noptimizer = { name = "adam", lr = 0.1 }'
        Path("run.toml").write_text(f'[task]\nmodel = "user_model:build"\n{keys}\n[recipe]\n{recipe}')
        return cli("train", "run.toml", "--json").json

    return run_training


def test_cache_is_invalidated_by_data_or_code_change(cli, dataset, train):
    (x, y), run = dataset, train()

    def measure_line():
        result = cli("measure", run["run_dir"], "-m", "line:points=3", "--json").json
        return result["metrics"], result["findings"][0]["result"]

    metrics, line = measure_line()
    assert (metrics, line) == measure_line() == (pytest.approx(run["metrics"]), line)
    write_csv("test.csv", x[70:], 1 - y[70:])
    flipped, line = measure_line()
    assert flipped["test_accuracy"] == pytest.approx(1 - metrics["test_accuracy"])
    assert line["test_accuracy"][1] == pytest.approx(flipped["test_accuracy"])
    sys.modules["user_model"].SCALE[0] = 2.0
    scaled, line = measure_line()
    assert line["loss"][1] == pytest.approx(scaled["train_loss"]) != flipped["train_loss"]


def test_external_weights_use_unscaled_columns(cli, dataset):
    write_csv("named.csv", *dataset, label="outcome")
    task_options = "--model", "user_model:build", "--data", "named.csv"
    assert "--label NAME" in cli("measure", "external.pt", *task_options).err
    result = cli("measure", "external.pt", *task_options, "--label", "outcome", *SHARPNESS_OPTIONS).json
    assert result["metrics"]["train_accuracy"] == result["metrics"]["test_accuracy"] == 1
    assert "20 of its 100, drawn at random" in Path(result["report"]).read_text()
    scaled = cli(
        "measure", "external.pt", *task_options, "--label", "outcome", "--set", "standardize = true", *SHARPNESS_OPTIONS
    ).json
    assert scaled["metrics"]["train_accuracy"] < 0.8

    Path("other").mkdir()
    copied = cli(
        "measure", shutil.copy("external.pt", "other"), *task_options, "--label", "outcome", *SHARPNESS_OPTIONS
    ).json
    assert copied["report"] != result["report"]


def test_run_weights_keep_scaling_and_metrics(cli, dataset, train):
    x, _ = dataset
    write_csv("train.csv", x[:70], x[:70, 0] * 3)
    write_csv("test.csv", x[70:], x[70:, 0] * 3)
    write_csv("shifted.csv", x[:70] + 9, (x[:70, 0] + 9) * 3)
    run = train('data = "train.csv"\ntest_data = "test.csv"\nmetrics = ["rmse", "r2"]')
    weights = Path(run["run_dir"]) / "weights.safetensors"
    for source in [weights], [shutil.copy(weights, "."), "--task", "run.toml"]:
        assert cli("measure", *source, *SHARPNESS_OPTIONS).json["metrics"] == pytest.approx(run["metrics"])
    shifted = cli("measure", run["run_dir"], "--data", "shifted.csv", *SHARPNESS_OPTIONS).json["metrics"]
    assert shifted["test_rmse"] == pytest.approx(run["metrics"]["test_rmse"], rel=1e-3)
    assert shifted["train_rmse"] != pytest.approx(run["metrics"]["train_rmse"], rel=1e-3)


def test_comparing_models_of_different_data_is_rejected(cli, train):
    first, second = train()["run_dir"], train('data = "train.csv"')["run_dir"]
    for other, message in (second, "different data"), ("external.pt", "standardize = true"):
        outcome = cli("compare", first, other)
        assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert cli("compare", first, "external.pt", "--set", "standardize = true", *SHARPNESS_OPTIONS).code == 0
