"""Checkpoints that other programs wrote, and the diagnosis of `compare`."""

import argparse
import collections
import enum
import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import bigbatch as bb
from bigbatch.measure.gap import diagnose_metrics
from bigbatch.measure.weights import load_matching_weights


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def write_marker(path):
    Path(path).touch()


class WritesFileOnUnpickle:
    def __reduce__(self):
        return write_marker, ("marker",)


@pytest.mark.parametrize("key", ["state_dict", "generator"])
def test_objects_beside_the_state_dict_are_not_constructed(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    model = nn.Linear(3, 2)
    metadata = {
        "args": argparse.Namespace(output=Path("runs"), mode=enum.FlagBoundary.STRICT),
        "best": np.float64(0.9),
        "rng": np.random.get_state(),
        "history": collections.defaultdict(list, loss=collections.deque([1.0, 0.5])),
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        "callback": WritesFileOnUnpickle(),
    }
    torch.save({key: model.state_dict(), **metadata}, "checkpoint.pt")
    safe_globals = set(torch.serialization.get_safe_globals())
    assert_same_weights(load_matching_weights(nn.Linear(3, 2), "checkpoint.pt"), model)
    assert not Path("marker").exists()
    assert set(torch.serialization.get_safe_globals()) == safe_globals


def test_legacy_format_raises(tmp_path):
    torch.save(nn.Linear(3, 2).state_dict(), tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(bb.BigbatchError, match="zip format"):
        load_matching_weights(nn.Linear(3, 2), tmp_path / "legacy.pt")


def test_pickled_module_raises(tmp_path):
    for content in nn.Linear(3, 2), {"model": nn.Linear(3, 2)}:
        torch.save(content, tmp_path / "module.pt")
        with pytest.raises(bb.BigbatchError, match="could run code"):
            load_matching_weights(nn.Linear(3, 2), tmp_path / "module.pt")


def test_lightning_checkpoint(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.network, self.criterion = nn.Linear(3, 2), nn.CrossEntropyLoss(torch.ones(2))

    options, path = argparse.Namespace(directory=tmp_path), tmp_path / "last.ckpt"
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(module := Classifier(options))
    trainer.save_checkpoint(path)
    assert_same_weights(load_matching_weights(nn.Linear(3, 2), path), module.network)
    assert_same_weights(load_matching_weights(Classifier(options), path), module)
    module.teacher = nn.Linear(3, 2)
    trainer.save_checkpoint(path)
    with pytest.raises(bb.BigbatchError, match=r"'network\.', 'teacher\.'"):
        load_matching_weights(nn.Linear(3, 2), path)


def build_transformer(architecture="Mixtral", layer_count=1):
    import transformers

    sizes = {
        "vocab_size": 16,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = getattr(transformers, f"{architecture}Config")(
        num_hidden_layers=layer_count, tie_word_embeddings=True, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("architecture", ["Llama", "Mixtral"])  # Mixtral's experts are saved in another layout
@pytest.mark.parametrize("max_shard_size", ["1GB", "1KB"])
def test_save_pretrained_directory(tmp_path, architecture, max_shard_size):
    (model := build_transformer(architecture)).save_pretrained(tmp_path, max_shard_size=max_shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (max_shard_size == "1KB")
    assert_same_weights(load_matching_weights(build_transformer(architecture), tmp_path), model)
    with pytest.raises(bb.BigbatchError, match="same architecture"):
        load_matching_weights(build_transformer(architecture, layer_count=2), tmp_path)


def test_peft_adapter_directory(tmp_path):
    import peft

    def build_model(seed, rank=2):
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
        config = peft.LoraConfig(r=rank, target_modules=["0"], modules_to_save=["1"])
        model = peft.get_peft_model(base, config)
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        return model

    (model := build_model(1)).save_pretrained(tmp_path)
    assert_same_weights(load_matching_weights(build_model(2), tmp_path), model)
    with pytest.raises(bb.BigbatchError, match="lora_A"):
        load_matching_weights(build_model(2, rank=3), tmp_path)


def test_commands_read_a_sharded_directory(cli):
    Path("user_linear.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Linear(2, 2)\nload = lambda: [(torch.eye(2), torch.arange(2))] * 2"
    )
    torch.save({"weight": torch.eye(2), "bias": torch.zeros(2)}, "small.pt")
    (directory := Path("large")).mkdir()
    arguments = (
        "compare",
        "small.pt",
        "large",
        "--model",
        "user_linear:build",
        "--data",
        "user_linear:load",
        "-m",
        "trace",
    )
    assert cli(*arguments).code == 2
    for name, tensor in ("weight", -torch.eye(2)), ("bias", torch.zeros(2)):
        safetensors.torch.save_file({name: tensor}, directory / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in ("weight", "bias")}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    result = cli(*arguments, "--json").json
    assert result["models"][1]["metrics"]["train_loss"] == pytest.approx(math.log(1 + math.e))
    assert (result["diagnosis"]["cause"], result["diagnosis"]["train_gap"]) == ("undertrained", 1)
    assert "large is undertrained" in Path(result["report"]).read_text()
    (directory / "bias.safetensors").unlink()
    assert "bias.safetensors: no such file" in cli(*arguments).err


@pytest.mark.parametrize(
    ("large", "cause"),
    [
        ({"train_loss": 0.4, "train_accuracy": 0.88, "test_accuracy": 0.85}, "undertrained"),
        ({"train_loss": 0.05, "train_accuracy": 0.985, "test_accuracy": 0.85}, "generalizes worse"),
        ({"train_loss": 0.4, "train_accuracy": 0.92, "test_accuracy": 0.898}, "no gap"),
        ({"train_loss": 0.4, "test_loss": 0.5}, "undertrained"),
        ({"train_loss": 0.005, "test_loss": 0.5}, "generalizes worse"),
        ({"train_loss": 0.4, "train_accuracy": 0.88}, "undertrained"),
        ({"train_loss": 0.01, "train_accuracy": 0.99}, "unknown"),
        ({"train_loss": math.nan}, "diverged"),
    ],
)
def test_gap_cause(large, cause):
    small = {"train_loss": 0.01, "train_accuracy": 0.99, "test_loss": 0.3, "test_accuracy": 0.9}
    assert diagnose_metrics(small, large, "large").cause == cause


def test_compare_finds_a_generalization_gap():
    """The second feature matches the label only in the training data."""
    labels = torch.arange(20) % 2
    signs = 2.0 * labels - 1
    train, test = ((torch.stack([signs, sign * signs], 1), labels) for sign in (1, -1))
    small = load_matching_weights(nn.Linear(2, 2, bias=False), {"weight": torch.tensor([[-1.0, 0], [1, 0]])})
    large = load_matching_weights(nn.Linear(2, 2, bias=False), {"weight": torch.tensor([[0, -1.0], [0, 1]])})
    result = bb.compare(small, large, train=train, test=test, measurements=[])
    assert (result.diagnosis.cause, result.diagnosis.train_gap, result.diagnosis.test_gap) == (
        "generalizes worse",
        0,
        1,
    )
    assert "large batch generalizes worse" in bb.to_html(result)
