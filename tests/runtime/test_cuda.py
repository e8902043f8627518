"""Training and measurements on a GPU, against the CPU or plain PyTorch. `make gpu-check` selects the `cuda` marker.

With BIGBATCH_TEST_DEVICE=cpu they run on the CPU, which checks the tests themselves.
"""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from factories import (
    assert_same_weights,
    build_batchnorm_mlp,
    build_convnet,
    build_mlp,
    make_image_data,
    make_recipe,
    make_task,
    make_vector_data,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import bigbatch as bb
from bigbatch.runtime import distributed
from bigbatch.runtime.interrupts import defer_signals
from bigbatch.runtime.precision import avoid_emulated_bfloat16, has_bfloat16, use_full_precision
from bigbatch.store import RunDirectory
from bigbatch.training import controller

DEVICE = torch.device(os.environ.get("BIGBATCH_TEST_DEVICE", "cuda"))
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(DEVICE.type == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def compute_relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def assert_matches_cpu_run(task, recipe, **tolerances):
    actual, expected = (bb.train(task, recipe, device=device) for device in (DEVICE, "cpu"))
    assert_same_weights(actual.model.cpu(), expected.model, **tolerances or {"rtol": 1e-3, "atol": 1e-4})


@pytest.fixture
def _process_group(tmp_path, monkeypatch):
    """A default group of one rank, with NCCL alone as in a user's GPU script."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path / 'rendezvous'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_process_group")
def test_collectives_accept_cpu_tensors_in_an_nccl_group(monkeypatch):
    with bb.distributed():
        monkeypatch.setattr(distributed, "get_world_size", lambda: 2)  # a world size of 1 skips the collectives
        torch.testing.assert_close(distributed.all_reduce_sum(torch.arange(3.0)), torch.arange(3.0))
        assert distributed.broadcast_object("value") == "value"
        with defer_signals() as get_pending_signal:
            assert get_pending_signal() == 0


@pytest.mark.usefixtures("_process_group")
def test_backward_threads_see_the_process_group(monkeypatch):
    world_sizes = []

    def record_world_size(x):
        world_sizes.append(distributed.get_world_size())
        return x.square()

    with bb.distributed(), monkeypatch.context() as patch:
        patch.setattr(dist, "get_world_size", lambda: 2)
        inputs = torch.ones(3, device=DEVICE, requires_grad=True)
        checkpoint(record_world_size, inputs, use_reentrant=False).sum().backward()
    assert world_sizes == [2, 2]


class CheckpointedSequential(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_activation_checkpointing_keeps_batchnorm_groups():
    factories = build_batchnorm_mlp, lambda: CheckpointedSequential(*build_batchnorm_mlp())
    options = {"recipe": make_recipe(batchnorm_group=8), "device": DEVICE, "speed": bb.Speed(chunk=16)}
    expected, actual = (list(bb.train(make_task(factory), **options).model.parameters()) for factory in factories)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=["allow_tf32", "fp32_precision"])
def _enable_tf32(request):
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    setattr(matmul, request.param, True if request.param == "allow_tf32" else "tf32")
    yield
    matmul.allow_tf32, matmul.fp32_precision = False, previous


@pytest.mark.usefixtures("_enable_tf32")
@pytest.mark.parametrize(
    ("operation", "shapes"),
    [(torch.matmul, [(512, 512), (512, 512)]), (nn.functional.conv2d, [(16, 64, 32, 32), (64, 64, 3, 3)])],
)
def test_full_precision_disables_and_restores_tf32(operation, shapes):
    operands = [torch.randn(shape) for shape in shapes]
    expected = operation(*(operand.double() for operand in operands))

    def compute_error():
        return compute_relative_error(operation(*(operand.to(DEVICE) for operand in operands)), expected)

    tf32_error = compute_error()
    with use_full_precision(DEVICE):
        assert compute_error() < 2e-5  # TF32 gives about 3e-4
    assert compute_error() == pytest.approx(tf32_error, rel=0.2)


def test_bfloat16_casts_are_replaced_only_without_native_support():
    with avoid_emulated_bfloat16(DEVICE):
        result = torch.ones(2, device=DEVICE).bfloat16()
    assert result.dtype == (torch.bfloat16 if has_bfloat16(DEVICE) else torch.float32)


OPTIMIZERS = {
    "rmsprop": {"name": "rmsprop", "lr": 0.003, "momentum": 0.9},
    "adamw": {"name": "adamw", "lr": 0.01},
    "spectral_muon": {"name": "spectral_muon", "lr": 0.02},
    "whitened spectral_muon": {"name": "spectral_muon", "lr": 0.02, "whitening": 1},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_cpu(name):
    """Full batches, because each device shuffles with its own generator."""
    recipe = make_recipe(batch_size=120, epochs=8, optimizer=OPTIMIZERS[name], schedule="cosine")
    assert_matches_cpu_run(make_task(), recipe, rtol=1e-2, atol=2e-3)


@pytest.mark.parametrize("whitening", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spectral_muon_step_matches_float64_cpu_step(whitening, dtype):
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 256), nn.Conv2d(16, 64, 3), nn.LSTM(24, 24)).to(dtype)
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]

    def compute_updates(device, dtype):
        copied = copy.deepcopy(model).to(device, dtype)
        for parameter, gradient in zip(copied.parameters(), gradients, strict=True):
            parameter.grad = gradient.to(parameter)
        bb.SpectralMuon(copied, lr=1, whitening=whitening).step()
        pairs = zip(copied.parameters(), model.parameters(), strict=True)
        return [after.detach().cpu().double() - before.detach().double() for after, before in pairs]

    for actual, expected in zip(compute_updates(DEVICE, dtype), compute_updates("cpu", torch.float64), strict=True):
        assert compute_relative_error(actual, expected) < 0.05


def test_float16_skips_the_same_steps_as_grad_scaler():
    x, _ = make_vector_data(32)
    task = bb.Task(build_mlp, (x, 30 * x[:, :3]), criterion=nn.MSELoss())
    expected, scaler = task.build(0).to(DEVICE), torch.amp.GradScaler(DEVICE.type)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.01, momentum=0.9)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.float16):
            loss = task.criterion(expected(x.to(DEVICE)), task.train[1].to(DEVICE))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16
    recipe = make_recipe(steps=12, optimizer={"lr": 0.01, "momentum": 0.9}, precision="float16")
    assert_same_weights(bb.train(task, recipe, device=DEVICE).model.to(DEVICE), expected, rtol=1e-2, atol=2e-3)


def test_bfloat16_run_is_close_to_float32_run():
    actual, expected = (
        bb.train(make_task(), make_recipe(epochs=4, precision=precision), device=DEVICE).metrics["train_loss"]
        for precision in ("bfloat16", "float32")
    )
    assert actual == pytest.approx(expected, rel=0.02)


def test_update_batchnorm_matches_final_weights():
    task = make_task(build_batchnorm_mlp, count=1000)
    model = bb.train(task, make_recipe(batch_size=250, epochs=4, update_batchnorm=True), device=DEVICE).model.cpu()
    activations = model[0](task.train[0]).detach()
    torch.testing.assert_close(model[1].running_mean, activations.mean(0), rtol=0, atol=1e-4)
    torch.testing.assert_close(model[1].running_var, activations.var(0), rtol=0.02, atol=0)


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize(
    "changes", [*({"optimizer": spec} for spec in OPTIMIZERS.values()), {"precision": "float16"}, {"methods": ["sam"]}]
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, capsys, changes):
    """The interruption follows graph capture, and the model has dropout, so the CUDA generator must be restored."""
    task = make_task(lambda: nn.Sequential(nn.Dropout(0.2), build_batchnorm_mlp()))
    train = partial(bb.train, task, make_recipe(batch_size=20, epochs=3, schedule="linear", **changes), device=DEVICE)
    expected, save_checkpoint, remaining_saves = train(), RunDirectory.save_checkpoint, iter(range(7))

    def save_and_raise(*arguments):
        save_checkpoint(*arguments)
        if next(remaining_saves, None) is None:
            raise SimulatedKill

    with monkeypatch.context() as patch:
        patch.setattr(controller, "CHECKPOINT_SECONDS", 0)
        patch.setattr(controller, "_MAX_CHECKPOINT_OVERHEAD", float("inf"))
        patch.setattr(RunDirectory, "save_checkpoint", save_and_raise)
        with pytest.raises(SimulatedKill):
            train(out=tmp_path)
    resumed = train(out=tmp_path)
    assert "Continuing from step" in capsys.readouterr().err
    assert_same_weights(resumed.model, expected.model, rtol=1e-3, atol=1e-4)


# Name: (function of the objective and two other models, relative tolerance)
MEASUREMENTS = {
    "loss": (lambda objective, *_: objective.loss(), 1e-5),
    "hvp": (lambda objective, *_: objective.hvp(objective.gradient()).cpu(), 1e-4),
    "eigenvalues": (lambda objective, *_: bb.eigenvalues(objective, 3).values, 0.02),
    "bottom eigenvalue": (lambda objective, *_: bb.eigenvalues(objective, which="bottom").values, 0.02),
    "trace": (lambda objective, *_: bb.trace(objective, tolerance=0.05).value, 0.1),
    "density": (lambda objective, *_: bb.density(objective, steps=24, probes=2).nodes.max(), 0.02),
    "noise scale": (lambda objective, *_: bb.noise_scale(objective).value, 0.1),
    "sharpness": (lambda objective, *_: bb.sharpness(objective).value, 0.02),
    "subspace sharpness": (lambda objective, *_: bb.sharpness(objective, subspace=20).value, 0.02),
    "lbfgsb sharpness": (lambda objective, *_: bb.sharpness(objective, solver="lbfgsb").value, 0.02),
    "adaptive sharpness": (lambda objective, *_: bb.adaptive_sharpness(objective).value, 0.02),
    "path": (lambda objective, other, _: bb.path(objective, other, points=7).loss, 1e-4),
    "line": (lambda objective, *_: bb.line(objective, points=7).loss, 1e-4),
    "surface": (lambda objective, *_: bb.surface(objective, points=5).loss, 1e-4),
    "plane": (lambda objective, *others: bb.plane(objective, *others, points=5).loss, 1e-4),
    "distance": (lambda objective, other, _: bb.distance(objective, other).value, 1e-5),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
@pytest.mark.parametrize("batchnorm", ["batch", "running"])
def test_measurement_matches_cpu(name, batchnorm):
    (measure, tolerance), data = MEASUREMENTS[name], make_image_data(300)
    model, *others = (build_convnet() for _ in range(3))
    actual, expected = (
        np.asarray(measure(bb.Objective(model, data, batchnorm=batchnorm, device=device), *others))
        for device in (DEVICE, "cpu")
    )
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def test_hessian_of_fused_attention_and_lstm_matches_cpu():
    """Neither cuDNN's recurrent kernels nor fused attention support double backward."""
    model = nn.ModuleList([nn.LSTM(8, 16, batch_first=True), nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)])

    def compute_loss(model, batch):
        return (model[1](model[0](batch[0])[0])[..., :8] - batch[0]).square().mean()

    data = (torch.randn(32, 5, 8),)
    objective, reference = (bb.Objective(model, data, loss=compute_loss, device=device) for device in (DEVICE, "cpu"))
    vector = torch.randn(reference.dimension)
    assert compute_relative_error(objective.hvp(vector.to(DEVICE)), reference.hvp(vector)) < 1e-4
