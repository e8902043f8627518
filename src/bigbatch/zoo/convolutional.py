"""Convolutional networks. Pooling rounds sizes up, so they accept any image size."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from torch import Tensor, nn

from bigbatch.zoo.base import NetworkSpec, Shape, init_glorot_uniform, make_dense_layers, make_dropout

type _Pool = type[nn.MaxPool2d | nn.AvgPool2d]


def _make_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def _compute_area(shape: Shape, reduction: int) -> int:
    """Return height times width after downsampling both by `reduction`, rounding up."""
    return -(-shape[1] // reduction) * -(-shape[2] // reduction)


class _ImageNetworkSpec(NetworkSpec):
    input_kind = "images"

    def build_stages(
        self, channels: int, stages: list[tuple[int, int]], dropouts: Sequence[float] = (), pool: _Pool = nn.MaxPool2d
    ) -> list[nn.Module]:
        """For each `(depth, size)` in `stages`: `depth` 3x3 convolutions with dropout between, then 2x2 pooling."""
        layers: list[nn.Module] = []
        for stage, (depth, size) in enumerate(stages):
            for index in range(depth):
                layers += make_dropout(dropouts[stage] if index and dropouts else 0)
                layers += _make_conv_block(channels, self.scale_width(size))
                channels = self.scale_width(size)
            layers.append(pool(2, ceil_mode=True))
        return layers


class SmallCNN(_ImageNetworkSpec):
    """Two strided convolutions and a hidden layer: an epoch of MNIST takes seconds on two cores."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        channels1, channels2, hidden = map(self.scale_width, (16, 32, 64))
        return nn.Sequential(
            *_make_conv_block(shape[0], channels1, stride=2),
            *_make_conv_block(channels1, channels2, stride=2),
            nn.Flatten(),
            *make_dense_layers([channels2 * _compute_area(shape, 4), hidden], outputs),
        )


class Shallow(_ImageNetworkSpec):
    """C1 and C3 of Keskar et al. (2017). `stride` is 1 in the authors' code and 2 in their paper."""

    stride: Literal[1, 2] = 1
    dropout: float = Field(0.5, ge=0, lt=1)

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        channels, hidden1, hidden2 = map(self.scale_width, (64, 384, 192))
        layers: list[nn.Module] = []
        for in_size in shape[0], channels:
            layers += [*_make_conv_block(in_size, channels, 5, self.stride), nn.MaxPool2d(3, 2, padding=1)]
        sizes = [channels * _compute_area(shape, 4 * self.stride**2), hidden1, hidden2]
        layers += [nn.Flatten(), *make_dense_layers(sizes, outputs, self.dropout)]
        return init_glorot_uniform(nn.Sequential(*layers))


class Deep(_ImageNetworkSpec):
    """C2 and C4 of Keskar et al. (2017). The authors' code has `conv_dropout`, and their paper lists none."""

    conv_dropout: bool = True
    dropout: float = Field(0.5, ge=0, lt=1)

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        dropouts = (0.3, 0.4, 0.4, 0.4, 0.4) if self.conv_dropout else ()
        stages = [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)]
        layers = self.build_stages(shape[0], stages, dropouts)
        size = self.scale_width(512)
        head = make_dense_layers([size * _compute_area(shape, 32), size], outputs, self.dropout)
        return init_glorot_uniform(nn.Sequential(*layers, nn.Flatten(), *make_dropout(self.dropout), *head))


class CNN10(_ImageNetworkSpec):
    """The 10-layer network of koshian2's post on BC learning with large batches."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        layers = self.build_stages(shape[0], [(3, 64), (3, 128), (3, 256)], pool=nn.AvgPool2d)[:-1]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(self.scale_width(256), outputs)]
        return init_glorot_uniform(nn.Sequential(*layers))


class CNN11(_ImageNetworkSpec):
    """The 11-layer network of Tokozume et al. (2018), "Between-class learning for image classification".

    As in the authors' code, convolutions are He-normal, dense weights are uniform within 1 / sqrt(fan_in), which is
    PyTorch's default, and biases are zero.
    """

    dropout: float = Field(0.5, ge=0, lt=1)

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        layers = [*self.build_stages(shape[0], [(2, 64), (2, 128), (4, 256)]), nn.Flatten()]
        hidden = self.scale_width(1024)
        sizes = [self.scale_width(256) * _compute_area(shape, 8), hidden, hidden]
        model = nn.Sequential(*layers, *make_dense_layers(sizes, outputs, self.dropout, norm="none"))
        for layer in model:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            elif isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
        return model


class ResNet18(_ImageNetworkSpec):
    """ResNet-18 (He et al., 2016) for small images: a 3x3 first convolution, with no pooling after it."""

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        channels = self.scale_width(64)
        layers = _make_conv_block(shape[0], channels)
        for size, stride in (64, 1), (128, 2), (256, 2), (512, 2):
            out_channels = self.scale_width(size)
            layers += [Residual(channels, out_channels, stride), Residual(out_channels, out_channels, 1)]
            channels = out_channels
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


class Residual(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        layers = _make_conv_block(in_channels, channels, stride=stride) + _make_conv_block(channels, channels)
        self.branch = nn.Sequential(*layers[:-1])  # the last ReLU follows the addition
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != channels or stride != 1:
            self.shortcut = nn.Sequential(*_make_conv_block(in_channels, channels, 1, stride)[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()
