"""Compatibility of models with the channels-last memory format."""

from torch import nn


def supports_channels_last(model: nn.Module) -> bool:
    """On CPU, oneDNN corrupts memory in the backward pass of a strided 1x1 convolution with under 16 input channels."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1))
    return not any(layer.stride != (1, 1) and layer.in_channels // layer.groups < 16 for layer in layers)
