import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TASK = '[task]\nmodel = "factories:build_mlp"\ndata = "user_task:load"\n'
RECIPE = "[recipe]\nbatch_size = 32\nepochs = 2\n"
LOADER = """from factories import make_vector_data

def load():
    print('loading')
    return make_vector_data(), make_vector_data(40, 1)
"""


@pytest.fixture
def run_train_command(cli):
    def run_command(text=TASK + RECIPE, *options, loader=LOADER):
        Path("project").mkdir(exist_ok=True)
        Path("project/user_task.py").write_text(loader)
        Path("project/run.toml").write_text(text)
        return cli("train", "project/run.toml", *options)

    return run_command


def test_train_prints_json_and_report_imports_no_user_code(cli, run_train_command):
    result = run_train_command(TASK + RECIPE, "--json", "--seed", 3, "--out", "store").json
    assert (Path(result["run_dir"]).parent, result["seed"]) == (Path("store/runs").resolve(), 3)
    assert 0 <= result["metrics"]["test_accuracy"] <= 1

    del sys.modules["user_task"]
    page = Path(cli("report", result["run_dir"], "--json").json["report"]).read_text()
    assert f"{result['metrics']['test_accuracy']:.2%}" in page
    assert "user_task" not in sys.modules
    assert "<script" not in page
    assert cli("report", "store", "--json").json["metrics"] == result["metrics"]


def test_metric_names_in_a_stored_run_are_escaped(cli, run_train_command):
    run_directory = Path(run_train_command(TASK + RECIPE, "--json").json["run_dir"])
    result, name = json.loads((run_directory / "result.json").read_text()), "<script>$\\x$[/red]\x1b[2j"
    result |= {"score": name, "metrics": {name: 1.0}}
    (run_directory / "result.json").write_text(json.dumps(result))
    outcome = cli("report", run_directory)
    assert "<script>$\\x$[/red]\\x1b[2j" in outcome.out
    page = (run_directory / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;$\\x$" in page


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TASK + RECIPE + "lr = 0.1", [], "run.toml: recipe: lr belongs to the optimizer"),
        (TASK + RECIPE.replace("32", "0"), [], "batch_size = 0"),
        (TASK + RECIPE.replace("32", "500"), [], "batch_size = 500 is larger than the 120"),
        (TASK.replace("user_task:", "missing_module:") + RECIPE, [], "no module named 'missing_module'"),
        (TASK.replace(":load", ":lod") + RECIPE, [], "Did you mean 'load'"),
        (TASK, [], "recipe is missing"),
        (TASK + RECIPE, ["--device", f"cuda:{torch.cuda.device_count()}"], "CUDA devices"),
        (TASK + RECIPE, ["--seed", -1], "seed = -1"),
    ],
)
def test_invalid_input_exits_2_before_training(run_train_command, text, options, message):
    outcome = run_train_command(text, *options)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert not Path("bigbatch-out").exists()


@pytest.mark.parametrize("command", ["train", "report"])
def test_error_names_the_missing_path(cli, command):
    outcome = cli(command, "absent")
    assert outcome.code == 2
    assert "absent" in outcome.err


def test_an_error_in_the_users_code_keeps_its_traceback(run_train_command):
    with pytest.raises(ModuleNotFoundError, match="missing_dependency"):
        run_train_command(loader="import missing_dependency")


def test_version_option_prints_the_version(cli):
    assert cli("--version") == (0, f"bigbatch {importlib.metadata.version('bigbatch')}\n", "")


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bigbatch", "--help"], capture_output=True, text=True
    )
    assert "train" in process.stdout
    assert not {"torch", "numpy", "pydantic"} & {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def test_f1_learns_real_mnist(cli, real_data_directory):
    Path("f1.toml").write_text('[task]\nmodel = "f1"\ndata = "mnist"\n[recipe]\nbatch_size = 256\nepochs = 0.25\n')
    assert cli("train", "f1.toml", "--data-dir", real_data_directory, "--json").json["metrics"]["test_accuracy"] > 0.88
