import pytest
import torch

import bigbatch as bb
from bigbatch.zoo import TaskSpec, build_task

MODEL_ARGS = {"hidden": 8, "depth": 1, "norm": "batch"}


def write_norm_study(write_study, norm, objective):
    # After two steps, the running statistics are still far from the batch statistics.
    config = f"""
[task]
model = "mlp"
data = "blobs.npz"
model_args = {{ hidden = 8, depth = 1, norm = "{norm}" }}

[recipe]
batch_size = 160
epochs = 2
optimizer = {{ name = "adam", lr = 0.3 }}
precision = "float32"
"""
    return write_study(header=f"seeds = 2\nobjective = {{ {objective} }}", base=config)


@pytest.mark.parametrize("options", ["", ", sample = 20", ', batchnorm = "running"'])
def test_the_accuracy_equals_a_training_mode_pass_over_the_whole_test_split(
    tmp_path, write_study, run_study_file, options
):
    (row,) = run_study_file(write_norm_study(write_study, "batch", f'batchnorm_group = "50%"{options}')).rows
    task = build_task(TaskSpec(model="mlp", data="blobs.npz", model_args=MODEL_ARGS), base_directory=tmp_path)
    inputs, labels = task.test.data
    for run in row.runs:
        model = bb.train(task, run.result.recipe, seed=run.result.seed).model.train()
        expected = (model(inputs).argmax(1) == labels).to(torch.float64).mean().item()
        assert run.values["batch_statistics_accuracy"] == pytest.approx(expected)
    assert row.values["batch_statistics_accuracy"].mean != pytest.approx(row.values["test_accuracy"].mean)


@pytest.mark.parametrize(("norm", "objective"), [("layer", "batchnorm_group = 80"), ("batch", "")])
def test_the_accuracy_requires_batchnorm_and_a_group_size(write_study, run_study_file, norm, objective):
    (row,) = run_study_file(write_norm_study(write_study, norm, objective)).rows
    assert "test_accuracy" in row.values
    assert "batch_statistics_accuracy" not in row.values
