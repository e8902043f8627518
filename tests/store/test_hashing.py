import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from factories import build_mlp, make_recipe, make_task, make_vector_data

import bigbatch as bb
from bigbatch.store.identity import compute_digest

PRELUDE = """
import abc, collections, dataclasses, decimal, enum, functools, logging, operator, os, pathlib, re, sys, threading
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
value = nn.Linear(2, 2)
nn.init.zeros_(value.weight), nn.init.zeros_(value.bias)
"""

# Each source defines `value`, whose behavior depends on the number that replaces `$`.
SOURCES = {
    "private_attribute": "value._limit = $",
    "private_class_attribute": "class A(abc.ABC):\n _limit = $\nvalue = A()",
    "slots": "class A:\n __slots__ = ('x',)\nvalue = A()\nvalue.x = $",
    "module_slots": "class A(nn.Module):\n __slots__ = ('x',)\nvalue = A()\nvalue.x = $",
    "dataclass": "@dataclasses.dataclass(slots=True)\nclass A:\n y: list = dataclasses.field(default_factory=list)\n"
    " x: int = 0\nvalue = A(x=$)",
    "getstate": "class A:\n def __getstate__(self): return {}\nvalue = A()\nvalue.x = $",
    "enum": "class A(enum.Enum):\n x = $\nvalue = A.x",
    "namedtuple": "value = collections.namedtuple('A', 'x')($)",
    "dict_subclass": "class A(dict): pass\nvalue = A()\nvalue.x = $",
    "defaultdict": "value = collections.defaultdict(lambda: $)",
    "library_object": "value = torch.distributions.Normal(0.0, $.0)",
    "path": "value = pathlib.Path('$')",
    "pattern": "value = re.compile('$')",
    "range": "value = range($)",
    "deque": "value = collections.deque([$])",
    "complex": "value = $j",
    "generator": "value = torch.Generator().manual_seed($)",
    "numpy_generator": "value = np.random.default_rng($)",
    "bound_builtin": "value = torch.tensor($).mul",
    "itemgetter": "value = operator.itemgetter($)",
    "cache": "@functools.cache\ndef f(): return $\ndef value(): return f()",
    "cached_property": "class value:\n @functools.cached_property\n def x(self): return $",
    "singledispatch": "@functools.singledispatch\ndef value(x): pass\nvalue.register(int, lambda x: $)",
    "function_attribute": "def value(): return value.x\nvalue.x = $",
    "wraps_library": "@functools.wraps(F.relu)\ndef value(x): return x * $",
    "library_closure": "value = torch.vmap(torch.sum, in_dims=$)",
    "decorator": "@torch.no_grad()\ndef value(): return $",
    "autograd": "class A(torch.autograd.Function):\n @staticmethod\n def backward(c, g): return g * $\nvalue = A.apply",
    "backward_hook": "value.register_full_backward_hook(lambda *arguments: $)",
    "parameter_hook": "value.weight.register_hook(lambda gradient: gradient * $)",
    "parametrized": "class A(nn.Linear):\n x = $\nvalue.__class__ = A\nnn.utils.parametrizations.weight_norm(value)",
    "repeated_function": "value = [F.relu, F.tanh, lambda: 0, [F.relu, F.tanh][$ - 1]]",
    "annealed_global": "x = $\ndef value():\n global x\n x *= 0.9\n return x",
    "read_log": "x = [$]\ndef value():\n x.append(0)\n return x[0]",
    "tensor_add": "x = torch.tensor($)\ndef value(y): return x.add(y)",
    "environment": "os.environ['BIGBATCH_TEST'] = '$'\ndef value(): return os.environ.get('BIGBATCH_TEST')",
    "logging": "lock, log = threading.Lock(), logging.getLogger()\ndef value(): print(lock, log, $, file=sys.stderr)",
}


def hash_source(source):
    namespace = {"__name__": "users_project"}
    exec(PRELUDE + source, namespace)
    return compute_digest(namespace["value"])


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_digest_depends_on_behavior_but_not_on_comments(source, monkeypatch):
    monkeypatch.setenv("BIGBATCH_TEST", "")
    digest = hash_source(source.replace("$", "1"))
    assert digest == hash_source("# A comment.\n" + source.replace("$", "1"))
    assert digest != hash_source(source.replace("$", "2"))


def test_digests_are_equal_across_processes():
    sources = [PRELUDE + source.replace("$", "1") for source in SOURCES.values()]
    program = (
        "import json, sys\nfrom bigbatch.store.identity import compute_digest\nfor source in json.load(sys.stdin):\n"
        " exec(source, namespace := {'__name__': 'users_project'})\n print(compute_digest(namespace['value']))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], input=json.dumps(sources), text=True)
    assert output.split() == [hash_source(source.removeprefix(PRELUDE)) for source in sources]
    os.environ.pop("BIGBATCH_TEST")


@pytest.mark.parametrize(
    "source",
    [
        "def value():\n from project.settings import LIMIT\n return LIMIT",
        "def value():\n from project import settings\n return settings.LIMIT",
        "def value():\n import project.settings as settings\n return settings.LIMIT",
        "import project.settings\ndef value(): return project.settings.LIMIT",
        "from project import settings\ndef value(name): return getattr(settings, name)",
        "from project import settings\nvalue.settings = settings",
        "from project import get_limit as value",
    ],
)
def test_digest_depends_on_imported_module(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").write_text("def get_limit():\n from .settings import LIMIT\n return LIMIT")
    digests = []
    for limit in (1, 1, 2):
        (tmp_path / "project/settings.py").write_text(f"LIMIT = {limit}")
        digests.append(hash_source(source))
        del sys.modules["project"], sys.modules["project.settings"]
    assert digests[0] == digests[1] != digests[2]


def test_write_only_variables_do_not_count():
    source = "count, log = $, [$]\ndef value():\n global count\n count += 1\n log.append(0)"
    assert hash_source(source.replace("$", "1")) == hash_source(source.replace("$", "2"))


@pytest.mark.parametrize("source", ["value.limits = (x for x in [1])", "def value(name): return globals()[name]"])
def test_unreadable_state_matches_nothing(source, capsys):
    assert hash_source(source) != hash_source(source)
    assert "cannot hash" in capsys.readouterr().err


def test_transformers_model_counts_by_its_config():
    transformers = pytest.importorskip("transformers")

    def hash_model(dropout):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
        model = transformers.LlamaForCausalLM(config)
        model.config.attention_dropout = dropout
        return compute_digest(model)

    assert hash_model(0.1) == hash_model(0.1) != hash_model(0.2)


class RarelyAugmentedDataset(torch.utils.data.Dataset):
    def __init__(self, probability):
        self._probability, (self.inputs, self.targets) = probability, make_vector_data()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] * (torch.rand(()) > self._probability), self.targets[index]


def make_stream(scale):
    inputs, targets = make_vector_data(40)
    return [(inputs, targets), (inputs * scale, targets)]


@pytest.mark.parametrize("make_data", [RarelyAugmentedDataset, make_stream])
def test_data_that_differs_beyond_the_sample_gets_another_directory(make_data, tmp_path):
    train = partial(bb.train, recipe=make_recipe(), out=tmp_path)
    first, repeated, changed = (train(bb.Task(build_mlp, make_data(value))).directory for value in (1e-6, 1e-6, 2e-6))
    assert first == repeated != changed


@pytest.mark.parametrize("is_finished", [True, False])
def test_run_stored_in_another_precision_is_kept_and_not_reused(tmp_path, is_finished):
    directory = bb.train(make_task(), make_recipe(precision="auto"), out=tmp_path).directory
    header = json.loads((directory / "run.json").read_text())
    header["choices"]["precision"] = "bfloat16"
    (directory / "run.json").write_text(json.dumps(header))
    if not is_finished:
        (directory / "result.json").unlink()
    assert bb.train(make_task(), make_recipe(precision="auto"), out=tmp_path).directory != directory
    assert json.loads((directory / "run.json").read_text()) == header
