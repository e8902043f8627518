"""Architectures on which Hessian tools often fail, compared with dense float64 Hessians."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import bigbatch as bb
from bigbatch.measure import kernels


@pytest.fixture(autouse=True)
def _fuse_small_linear_layers(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_FUSED_MULTIPLICATIONS", 0)


class Net(nn.Module):
    def __init__(self, transform, **attributes):
        super().__init__()
        self.transform, self.first, self.last = transform, nn.Linear(4, 4), nn.Linear(4, 3)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.last(self.transform(self, self.first(x).tanh()))


def build_tied_net():
    net = Net(lambda net, h: net.tied(h).tanh(), tied=nn.Linear(4, 4))
    net.tied.weight = net.first.weight
    return net


def make_conv_factory(*layers, flatten=lambda h: h.flatten(1)):
    def transform(net, h):
        return flatten(net.layers(torch.einsum("bi,bj->bij", h, h.cos())[:, None]))

    return lambda: Net(transform, layers=nn.Sequential(*copy.deepcopy(layers)))


def make_rnn_factory(kind):
    return lambda: Net(lambda net, h: net.cell(h.view(-1, 2, 2))[0].flatten(1), cell=kind(2, 2, batch_first=True))


MODELS = {
    "frozen": lambda: Net(lambda net, h: net.frozen(h), frozen=nn.Linear(4, 4).requires_grad_(False)),
    "unused": lambda: Net(lambda net, h: h, unused=nn.Linear(2, 2)),
    "tied": build_tied_net,
    "scalar": lambda: Net(lambda net, h: h * net.gain, gain=nn.Parameter(torch.tensor(1.5))),
    "in place": lambda: Net(lambda net, h: net.first(h.view(-1, 1, 4)).relu_()[:, 0]),
    "attention": lambda: Net(lambda net, h: scaled_dot_product_attention(*[h.view(-1, 1, 2, 2)] * 3).flatten(1)),
    "transformer": lambda: Net(
        lambda net, h: net.block(torch.stack([h, h.cos()], 1)).mean(1),
        block=nn.TransformerEncoderLayer(4, 2, 2, dropout=0, batch_first=True),
    ),
    "smooth": lambda: Net(
        lambda net, h: net.layers(h.view(-1, 2, 2)).flatten(1),
        layers=nn.Sequential(
            nn.GELU(), nn.LayerNorm((2, 2), bias=False), nn.SiLU(), nn.Mish(), nn.GELU("tanh"), nn.Linear(2, 2),
            nn.LayerNorm((2, 2), elementwise_affine=False),
        ),
    ),
    "lstm": make_rnn_factory(nn.LSTM),
    "gru": make_rnn_factory(nn.GRU),
    "checkpoint": lambda: Net(lambda net, h: checkpoint(lambda h: net.first(h).tanh(), h, use_reentrant=False)),
    "convolutions": make_conv_factory(
        nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(2, 4, 2, stride=2, padding=1, dilation=2, groups=2, bias=False),
    ),
    "view": make_conv_factory(nn.Conv2d(1, 2, (3, 4)), nn.Tanh(), flatten=lambda h: h.view(len(h), -1)),
    "padding": make_conv_factory(nn.Conv2d(1, 1, 3, padding="same", padding_mode="reflect"), nn.AvgPool2d(2)),
}  # fmt: skip


def make_full_batch_loss(data):
    return lambda model: cross_entropy(model(data[0].double()), data[1])


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_derivatives_match_dense_reference(build, data, compute_reference, assert_matches_reference):
    model = build()
    objective = bb.Objective(model, data)
    assert_matches_reference(objective, compute_reference(model, make_full_batch_loss(data)))
    assert objective.model.kernels.is_fusion_verified


@pytest.mark.parametrize("batchnorm", ["batch", "running"])
@pytest.mark.parametrize("name", MODELS)
def test_vmap_matches_loop(name, batchnorm, data):
    model, other = MODELS[name](), MODELS[name]()
    other(data[0])  # updates its running statistics
    vmapped, looped = (bb.Objective(model, data, batchnorm=batchnorm) for _ in range(2))
    looped.batcher.is_supported = False
    expected_losses = [looped.loss(), bb.Objective(other, data, batchnorm=batchnorm).loss()]
    assert bb.path(vmapped, other, alphas=[0, 1]).loss == pytest.approx(expected_losses, rel=1e-4)
    assert bb.noise_scale(vmapped).value == pytest.approx(bb.noise_scale(looped).value, rel=1e-3)
    assert (vmapped.batcher.is_supported is not False) is (name not in ("lstm", "gru", "checkpoint"))


def test_data_dependent_branch_disables_vmap(data):
    model = Net(lambda net, h: h if h.sum() > 0 else h.clone())
    objective, looped = (bb.Objective(model, data) for _ in range(2))
    looped.batcher.is_supported = False
    assert bb.line(objective).loss[12] == pytest.approx(cross_entropy(model(data[0]), data[1]).item())
    assert bb.noise_scale(objective).value == pytest.approx(bb.noise_scale(looped).value, rel=1e-3)
    assert objective.batcher.is_supported is False


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply_weight_norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_matches_finite_differences(apply_weight_norm, mlp, data):
    """Plain autograd is not a valid reference: its Hessian of this layer is not even symmetric."""
    model = mlp().double()
    apply_weight_norm(model[0])
    objective = bb.Objective(model, data)
    step = 1e-6 * torch.randn_like(objective.weights)
    gradient_plus, gradient_minus = (
        objective.compute_loss_and_gradient(objective.weights + sign * step)[1] for sign in (1, -1)
    )
    torch.testing.assert_close(objective.hvp(step), (gradient_plus - gradient_minus) / 2, rtol=1e-5, atol=1e-13)


def test_compute_dtype_is_at_least_float32(mlp, data, compute_reference, assert_matches_reference):
    for dtype, compute_dtype in (torch.bfloat16, torch.float32), (torch.float64, torch.float64):
        model = mlp(nn.BatchNorm1d(5)).to(dtype)
        objective = bb.Objective(model, data)
        assert_matches_reference(objective, compute_reference(model, make_full_batch_loss(data)))
        assert (objective.gradient().dtype, model[0].weight.dtype) == (compute_dtype, dtype)


def test_compiled_model_runs_eagerly(mlp, data, compute_reference, assert_matches_reference):
    def fail_compilation(graph, inputs):
        raise AssertionError("measurements must run eagerly")

    model = mlp()
    expected = compute_reference(model, make_full_batch_loss(data))
    assert_matches_reference(bb.Objective(torch.compile(model, backend=fail_compilation), data), expected)
    model[0] = torch.compile(model[0], backend=fail_compilation)
    model[-1].compile(backend=fail_compilation)
    assert_matches_reference(bb.Objective(model, data), expected)
    assert bb.path(bb.Objective(model, data), mlp(), points=2).distance > 0


def test_loss_may_call_autograd(mlp, data, compute_reference, assert_matches_reference):
    def compute_loss(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().mean()

    for model in mlp(), mlp(nn.BatchNorm1d(5).eval()):
        assert_matches_reference(
            bb.Objective(model, data, loss=compute_loss),
            compute_reference(model, lambda model: compute_loss(model, (data[0].double(),))),
        )


def test_hugging_face_model_on_ragged_batches(compute_reference, assert_matches_reference):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 5, "n_positions": 6, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_inner": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    token_batches = [torch.randint(5, (count, length)) for count, length in ((1, 6), (3, 3), (2, 5))]

    def compute_loss(model):
        logits = torch.cat([model(ids).logits[:, :-1].flatten(0, 1) for ids in token_batches])
        return cross_entropy(logits, torch.cat([ids[:, 1:].flatten() for ids in token_batches]))

    expected = compute_reference(model.eval(), compute_loss)
    assert_matches_reference(
        bb.Objective(model.train(), [{"input_ids": ids, "labels": ids} for ids in token_batches]), expected
    )


@pytest.mark.parametrize("detached", [False, True])
def test_reentrant_checkpointing_is_rejected(detached, data):
    model = Net(lambda net, h: checkpoint(net.first, h.detach() if detached else h, use_reentrant=True))
    with pytest.raises(bb.BigbatchError, match="use_reentrant=False"):
        bb.eigenvalues(bb.Objective(model, data))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (lambda net, h: Cube.apply(h), "Cube"),
        pytest.param(
            lambda net, h: torch.cdist(h, net.first.weight, p=1),
            "cdist",
            marks=pytest.mark.skipif(
                torch.__version__ >= "2.14", reason="later releases implement the second derivative"
            ),
        ),
    ],
)
def test_missing_second_derivative_error_names_operator(transform, name, data):
    objective = bb.Objective(Net(transform), data)
    with pytest.raises(bb.BigbatchError, match=f"{name}.* has no second derivative"):
        bb.eigenvalues(objective)
    assert bb.sharpness(objective).value > 0


def test_layernorm_accepts_empty_batch(mlp, data, compute_reference, assert_matches_reference):
    class LayerNormWithEmptyInput(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(5)

        def forward(self, h):
            return self.norm(h) + self.norm(h[:0]).sum()

    model, (x, y) = mlp(LayerNormWithEmptyInput()), data
    assert_matches_reference(
        bb.Objective(model, data),
        compute_reference(model, lambda model: nn.functional.cross_entropy(model(x.double()), y)),
    )


def test_model_may_cache_activations(mlp, data):
    class CachingLayer(nn.Module):
        last_input = None

        def forward(self, h):
            previous, self.last_input = self.last_input, h.detach()
            return h if previous is None else h + 0 * previous.mean()

    caching, plain = mlp(CachingLayer()), mlp(nn.Identity())
    plain.load_state_dict(caching.state_dict())
    actual, expected = (bb.Objective(model, data) for model in (caching, plain))
    assert bb.surface(actual, points=3).loss == pytest.approx(bb.surface(expected, points=3).loss, rel=1e-5)
    assert bb.noise_scale(actual).value == pytest.approx(bb.noise_scale(expected).value, rel=1e-4)
    assert actual.loss() == pytest.approx(expected.loss())
