"""`measure`, `compare`, and the reports and JSON forms of every result."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import bigbatch as bb
from bigbatch.measure import Comparison, parse_request
from bigbatch.measure.weights import load_matching_weights
from bigbatch.report.blocks import LazyFigure, build_report
from bigbatch.report.storage import REPORT_KINDS

RUN = """
[task]
model = "user_task:build"
data = "user_task:load"
[recipe]
batch_size = {batch}
epochs = 3
optimizer = {{ name = "{optimizer}", lr = {lr} }}
"""
MODULE = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.ReLU(), torch.nn.Linear(6, 3))
def load():
    x = torch.randn(160, 4)
    return (x[:120], x[:120, :3].argmax(1)), (x[120:], x[120:, :3].argmax(1))
"""
ALL_MEASUREMENTS = [
    "sharpness:subspace=3",
    "adaptive_sharpness:kind=average,max_evaluations=4",
    "eigenvalues:k=2,adam",
    "trace",
    "density:steps=4",
    "noise_scale",
    "distance",
    "line:points=3",
    "surface:points=3",
    "path:points=4,curved",
    "plane:points=3",
]


@pytest.fixture
def train_run(cli):
    Path("user_task.py").write_text(MODULE)

    def run_command(batch, optimizer="adam", lr=0.03):
        Path("run.toml").write_text(RUN.format(batch=batch, optimizer=optimizer, lr=lr))
        return cli("train", "run.toml", "--json").json

    return run_command


def test_compare_two_runs(cli, train_run):
    small, large = train_run(10), train_run(120)
    result = cli("compare", small["run_dir"], large["run_dir"], "--json").json
    assert result["accuracy_gap"] == small["metrics"]["test_accuracy"] - large["metrics"]["test_accuracy"]
    comparison = Comparison.model_validate(result)
    assert [model.name for model in comparison.models] == ["batch 10", "batch 120"]
    assert comparison.path.loss[[8, 16]] == pytest.approx([model["sharpness"].loss for model in comparison.models])
    page = Path(result["report"]).read_text()
    assert all(text in page for text in ("Keskar sharpness", "Adaptive sharpness", "Weight norm", "<svg"))

    reversed_result = cli("compare", large["run_dir"], small["run_dir"], "-m", "sharpness", "--json").json
    assert reversed_result["diagnosis"] == result["diagnosis"]
    assert (comparison.diagnosis.model, comparison.diagnosis.cause) == ("batch 120", "undertrained")

    # The stored results are returned, down to the time that they took.
    cached = cli("measure", small["run_dir"], "-m", "sharpness", "--json").json
    assert cached["findings"][0] == result["models"][0]["findings"][0]
    sampled = cli("measure", small["run_dir"], "-m", "sharpness", "-m", "eigenvalues:adam", "--sample", 60)
    assert all(text in sampled.out for text in ("±", "stability limit", "Report:"))


def test_measure_and_compare_weights_files(cli, train_run):
    run = train_run(10, "sgd")
    weights = safetensors.torch.load_file(Path(run["run_dir"]) / "weights.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in weights.items()}}, "weights.pt")
    safetensors.torch.save_file(weights, "weights.safetensors")
    result = cli("compare", "weights.pt", "weights.safetensors", "--task", "run.toml", "-m", "sharpness", "--json").json
    assert result["accuracy_gap"] == 0
    assert result["models"][0]["metrics"] == pytest.approx(run["metrics"], rel=1e-5)
    for arguments, message in [
        (["weights.pt"], "--task"),
        (["run.toml"], "bigbatch train"),
        (["absent"], "no such file"),
        (["weights.pt", "--model", "mlp", "--data", "user_task:load"], "different shapes"),
        (["weights.pt", "--task", "run.toml", "-m", "distance"], "initial weights"),
        ([run["run_dir"], "-m", "noise_scale:adam"], "second moments"),
        ([run["run_dir"], "-m", "path"], "Use compare"),
        ([run["run_dir"], "-m", "sharpnes"], "Did you mean 'sharpness'"),
        ([run["run_dir"], "-m", "sharpness:epsilon=-1"], "epsilon = '-1'"),
        ([run["run_dir"], "-m", "trace:k=1"], "unknown key 'k'"),
        ([run["run_dir"], "--batchnorm", "eval"], "'batch' or 'running'"),
    ]:
        outcome = cli("measure", *arguments)
        assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_diverged_run_is_reported(cli, train_run):
    outcome = cli("compare", train_run(10)["run_dir"], train_run(20, "sgd", 1e30)["run_dir"])
    assert outcome.code == 0
    assert "Diverged: batch 20" in outcome.out


def test_loading_weights_executes_no_code(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": TouchOnUnpickle()}, tmp_path / "code.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "truncated.pt")
    for name in "truncated.pt", "truncated.safetensors":
        (tmp_path / name).write_bytes((tmp_path / "truncated.pt").read_bytes()[:200])
    for name, message in (
        ("code.pt", "could run code"),
        ("truncated.pt", "damaged"),
        ("truncated.safetensors", "damaged"),
    ):
        with pytest.raises(bb.BigbatchError, match=message):
            load_matching_weights(nn.Linear(2, 2), tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_tied_weight_may_be_saved_under_either_name():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert load_matching_weights(model, {"1.weight": torch.eye(2)})[0].weight.equal(torch.eye(2))


def test_every_result_has_a_json_form_and_a_plot(mlp, data):
    first, second = mlp(), mlp()
    moments = {name: torch.ones_like(tensor) for name, tensor in first.named_parameters()}
    names = ("<b>$small$", "large")
    result = bb.compare(
        first,
        second,
        train=data,
        test=data,
        measurements=ALL_MEASUREMENTS,
        names=names,
        initial=mlp(),
        adam=(moments,) * 2,
    )
    restored = Comparison.model_validate(json.loads(json.dumps(result.to_dict(), allow_nan=False)))
    assert restored.to_dict() == result.to_dict()
    assert (result.models[0]["sharpness"].offset.shape, restored.models[0]["sharpness"].offset.shape) == ((43,), (0,))
    assert isinstance(restored.path.loss, np.ndarray)
    assert "<b>" not in bb.to_html(restored)
    for finding in (*restored.models[0].findings, *restored.between):
        axes = next(block for block in build_report(finding.result) if isinstance(block, LazyFigure)).draw().axes[0]
        assert axes.get_xlabel()
        assert axes.get_ylabel()


def test_every_result_with_a_report_has_a_stored_kind():
    assert set(REPORT_KINDS.values()) == set(build_report.registry) - {object}


@pytest.mark.parametrize(("suffix", "signature"), [("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("html", b"<!doctype")])
def test_suffix_selects_the_saved_format(mlp, data, tmp_path, suffix, signature):
    saved = bb.line(bb.Objective(mlp(), data), points=3).save(tmp_path / f"line.{suffix}")
    assert saved.read_bytes().lower().startswith(signature.lower())


def test_request_parses_from_text_or_table():
    request = parse_request("sharpness: epsilon=5e-4, subspace=100")
    assert request == parse_request({"name": "sharpness", "epsilon": 5e-4, "subspace": 100})
    assert request.label == "Keskar sharpness (epsilon = 0.0005, subspace = 100)"
