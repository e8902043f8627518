from itertools import pairwise

import pytest
import torch
from torch import nn

from bigbatch import BigbatchError
from bigbatch.zoo import NETWORKS, network
from bigbatch.zoo.transformer import Block

IMAGE_SHAPE = (3, 32, 32)


def count_weights(*sizes, area=1):
    return sum(area * inputs * outputs for inputs, outputs in pairwise(sizes))


VGG_CHANNELS = (3, 64, 64, 128, 128, 256, 256, 256)


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "settings", "expected"),
    [
        ("mlp", (40,), 10, {}, count_weights(40, 128, 128, 10)),
        ("f1", (1, 28, 28), 10, {}, count_weights(784, *[512] * 5, 10)),
        ("f2", (360,), 1973, {}, count_weights(360, *[512] * 7, 1973)),
        ("c1", IMAGE_SHAPE, 10, {}, count_weights(3, 64, 64, area=25) + count_weights(64 * 8 * 8, 384, 192, 10)),
        (
            "c3",
            IMAGE_SHAPE,
            100,
            {"stride": 2},
            count_weights(3, 64, 64, area=25) + count_weights(64 * 2 * 2, 384, 192, 100),
        ),
        ("c4", IMAGE_SHAPE, 100, {}, count_weights(*VGG_CHANNELS, *[512] * 6, area=9) + count_weights(512, 512, 100)),
        (
            "cnn10",
            IMAGE_SHAPE,
            10,
            {},
            count_weights(3, *[64] * 3, *[128] * 3, *[256] * 3, area=9) + count_weights(256, 10),
        ),
        (
            "cnn11",
            IMAGE_SHAPE,
            10,
            {},
            count_weights(*VGG_CHANNELS, 256, area=9) + count_weights(256 * 4 * 4, 1024, 1024, 10),
        ),
        (
            "resnet18",
            IMAGE_SHAPE,
            10,
            {},
            11_173_962 - 9600 - 10,
        ),  # the standard count, minus BatchNorm and the last bias
    ],
)
def test_layers_have_the_published_sizes(name, shape, outputs, settings, expected):
    model = network(name, shape, outputs, **settings)
    assert sum(weight.numel() for weight in model.parameters() if weight.ndim > 1) == expected


@pytest.mark.parametrize("name", NETWORKS)
def test_double_backward_with_odd_shape_and_channels_last(name):
    torch.manual_seed(0)
    if NETWORKS[name].input_kind == "tokens":
        x = torch.randint(7, (4, 5))
    else:
        x = torch.randn(4, 2, 9, 7).contiguous(memory_format=torch.channels_last)
    model = network(name, x.shape[1:], 7, width=0.06).to(memory_format=torch.channels_last)
    output = model(x)
    assert output.shape == ((4, 5, 7) if x.ndim == 2 else (4, 7))
    gradients = torch.autograd.grad(output.logsumexp(-1).mean(), list(model.parameters()), create_graph=True)
    products = torch.autograd.grad(sum(tensor.square().sum() for tensor in gradients), list(model.parameters()))
    assert all(tensor.isfinite().all() for tensor in products)
    assert products[0].any()


def test_f1_initialization_and_options():
    torch.manual_seed(0)
    model = network("f1", (784,), 10, depth=2, norm="layer", width=0.5, init_scale=3)
    assert [type(layer) for layer in model] == [nn.Flatten, *[nn.Linear, nn.LayerNorm, nn.ReLU] * 2, nn.Linear]
    bound = 3 * (6 / (784 + 256)) ** 0.5
    assert (model[1].weight.max().item(), model[1].weight.std().item()) == pytest.approx((bound, bound / 3**0.5), 0.01)


def test_cnn11_initialization_matches_original_code():
    torch.manual_seed(0)
    model = network("cnn11", IMAGE_SHAPE, 10, width=0.5)
    for layer in (layer for layer in model if isinstance(layer, nn.Conv2d | nn.Linear)):
        weight = layer.weight.detach()
        normalized = weight * weight[0].numel() ** 0.5
        if isinstance(layer, nn.Conv2d):
            assert normalized.std().item() == pytest.approx(2**0.5, rel=0.08)
            assert normalized.abs().max() > 6**0.5  # the bound of a uniform distribution with this variance
        else:
            assert (normalized.abs().max().item(), normalized.std().item()) == pytest.approx((1, 3**-0.5), rel=0.03)
            assert not layer.bias.any()


def test_c2_dropout_matches_original_code():
    dropout_rates = [layer.p for layer in network("c2", IMAGE_SHAPE, 10, width=0.02) if isinstance(layer, nn.Dropout)]
    assert dropout_rates == [0.3, *[0.4] * 7, 0.5, 0.5]


def test_attention_matches_scaled_dot_product_attention():
    block, x = Block(12, 3), torch.randn(2, 5, 12)
    heads = (part.view(2, 5, 3, 4).transpose(1, 2) for part in block.project(x).chunk(3, -1))
    attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    residual = x + block.combine(attended.transpose(1, 2).flatten(2))
    torch.testing.assert_close(block(x), residual + block.mlp(residual))


@pytest.mark.parametrize(("settings", "message"), [({"widht": 1}, "Did you mean 'width'"), ({"width": 0}, "width = 0")])
def test_invalid_settings_raise(settings, message):
    with pytest.raises(BigbatchError, match=message):
        network("f1", (4,), 2, **settings)
