"""Names and seeds that existing stores depend on. A change to any literal here orphans users' stored runs."""

import ast
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import bigbatch as bb
from bigbatch.core.seeding import derive_seed
from bigbatch.report.blocks import build_report
from bigbatch.report.storage import REPORT_KINDS
from bigbatch.zoo import TaskSpec, build_task

RECIPE = bb.Recipe(batch_size=8, examples=8, optimizer={"name": "sgd", "lr": 0.01}, precision="float32")

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"

STUDY = """
seeds = 1
points = 2
task = { model = "mlp", data = "data.npz", model_args = { hidden = 4, depth = 1 } }
recipe = { batch_size = 4, epochs = 1, optimizer = { name = "adam", lr = 0.01 }, precision = "float32" }

[arms]
small = {}
large = { batch_size = "50%" }

[measure]
sharpness = { max_evaluations = 2 }
"""


def write_dataset(path, shape, *, kind="classes"):
    """Small dyadic rationals, which are exact on every machine."""
    inputs = (np.arange(16 * np.prod(shape)) % 7).reshape(16, *shape)
    targets = np.arange(16) % 2
    if kind == "tokens":
        targets = np.roll(inputs, -1, axis=1)
    else:
        inputs = inputs.astype("float32") / 8
    if kind == "regression":
        targets = targets.astype("float32")
    np.savez(path, x_train=inputs, y_train=targets, x_test=inputs[:8], y_test=targets[:8])
    return str(path)


@pytest.mark.parametrize(
    ("table", "shape", "kind", "expected"),
    [
        (
            {"model": "mlp", "criterion": "mse", "metrics": ["rmse", "mae", "r2"]},
            (6,),
            "regression",
            "4a2ff441d5f30b42",
        ),
        (
            {"model": "f1", "model_args": {"width": 0.02}, "metrics": ["balanced_accuracy"]},
            (6,),
            "classes",
            "f881a4c4dc19c790",
        ),
        ({"model": "cnn"}, (3, 8, 8), "classes", "1f27cbf31a42a0bb"),
        ({"model": "c1", "model_args": {"width": 0.1}}, (3, 32, 32), "classes", "7b6998ca1342f0f2"),
        ({"model": "resnet18", "model_args": {"width": 0.05}}, (3, 8, 8), "classes", "b9d7d7f98b76f35c"),
        ({"model": "transformer", "metrics": ["perplexity"]}, (4,), "tokens", "a9838b63447c2e5f"),
    ],
)
def test_run_directory_name(tmp_path, table, shape, kind, expected):
    task = build_task(TaskSpec(data=write_dataset(tmp_path / "data.npz", shape, kind=kind), **table))
    # Seeded initialization differs in its last bits between CPUs.
    weights = {name: torch.full_like(tensor, 0.125) for name, tensor in task.build(0).state_dict().items()}
    assert bb.train(task, RECIPE, seed=3, init=weights, out=tmp_path, device="cpu").directory.name == expected


def test_study_result_and_measurement_file_names(tmp_path):
    write_dataset(tmp_path / "data.npz", (6,))
    (tmp_path / "study.toml").write_text(STUDY)
    output_directory = tmp_path / "out"
    bb.run_study(bb.load_study(tmp_path / "study.toml"), out=output_directory, device="cpu")
    assert sorted(path.name for path in output_directory.rglob("*-seed-*.json")) == [
        "mlp-large-seed-0-9fb1e214f78b45a3.json",
        "mlp-small-seed-0-4d6aaf4e2b89a01f.json",
    ]
    # A cached measurement's name hashes the trained weights, which depend on the machine.
    assert len(list(output_directory.glob("runs/*/measurements/sharpness-*.json"))) == 2


def test_study_keys(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    variants = bb.load_study(tmp_path / "study.toml").variants
    assert [(variant.training_key, variant.key) for variant in variants] == [
        ("d893b0f4ddbad30b", "4d6aaf4e2b89a01f"),
        ("2ac114939b5d2ab0", "9fb1e214f78b45a3"),
    ]


@pytest.mark.parametrize(
    "kind",
    [
        *("AdaptiveSharpness", "Advice", "Comparison", "CriticalBatch", "Density", "Distance", "Eigenvalues"),
        *("Estimate", "NoiseCurve", "NoiseScale", "Path", "Profile", "Result", "Scaling", "Sharpness"),
        *("StudyResult", "Surface", "Trace"),
    ],
)
def test_report_kind(kind):
    assert REPORT_KINDS[kind] in build_report.registry


def test_stored_json_keys(tmp_path):
    task = bb.Task(lambda: nn.Linear(6, 2), (torch.ones(8, 6), torch.arange(8) % 2))
    directory = bb.train(task, RECIPE, out=tmp_path, device="cpu").directory
    for name in ("run.json", "result.json"):
        actual, expected = (json.loads((root / name).read_text()) for root in (directory, FORMAT_1_DIRECTORY))
        assert actual.keys() >= expected.keys()
        assert actual.get("choices", {}).keys() >= expected.get("choices", {}).keys()


def test_derived_seed_values():
    assert [derive_seed(3, "order", 1), derive_seed("validation"), derive_seed(0, 1, 2)] == [
        44581042064295714,
        8046660540214822,
        48866349673933065,
    ]


@pytest.fixture
def seed_labels(monkeypatch):
    """The strings from which seeds are derived during the test."""
    labels, blake2b = set(), hashlib.blake2b

    def record_labels(data=b"", **options):
        if options.get("digest_size") == 7:
            labels.update(part for part in ast.literal_eval(data.decode()) if isinstance(part, str))
        return blake2b(data, **options)

    monkeypatch.setattr(hashlib, "blake2b", record_labels)
    return labels


INPUTS, TARGETS = torch.linspace(-1, 1, 6600).reshape(1100, 6), torch.arange(1100) % 2


class AugmentedDataset(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return INPUTS[index] + torch.rand(()), TARGETS[index]


def test_training_seed_labels(tmp_path, seed_labels):
    for data in ((INPUTS, TARGETS), AugmentedDataset(), [(INPUTS[:8], TARGETS[:8])]):
        bb.train(bb.Task(lambda: nn.Linear(6, 2), data), RECIPE.replace(methods=["mixup"]), device="cpu")
    bb.Task(lambda: nn.Linear(6, 2), (INPUTS, TARGETS)).for_search()
    np.savez(tmp_path / "data.npz", x=INPUTS.numpy(), y=TARGETS.numpy())
    build_task(TaskSpec(model="mlp", data=str(tmp_path / "data.npz"), train_size=100))
    assert seed_labels == {
        *("augmentation", "curve", "methods", "model", "order", "sample", "stream"),
        *("subset", "test split", "validation"),
    }


def test_sampler_seed_labels(seed_labels):
    list(bb.ScheduledSampler(16, bb.BatchSchedule({0: 8}, rule="constant")))
    assert seed_labels == {"order"}


def test_measurement_seed_labels(seed_labels):
    model = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 2))
    objective = bb.Objective(model, (INPUTS, TARGETS))
    bb.noise_scale(bb.Objective(model, list(zip(INPUTS.split(100), TARGETS.split(100), strict=True))))
    bb.adaptive_sharpness(objective, kind="average")
    bb.sharpness(objective, max_evaluations=2)
    bb.sharpness(objective, subspace=2, max_evaluations=2)
    for measure in (bb.adaptive_sharpness, bb.eigenvalues, bb.trace, bb.density, bb.noise_scale, bb.line):
        measure(objective)
    assert seed_labels == {
        *("average", "corner", "density", "direction", "groups", "halves", "lanczos", "sample", "subspace", "trace")
    }
