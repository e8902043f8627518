"""Re-estimating BatchNorm's running statistics at the final weights."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import nn

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import BatchNorm, compute_group_sizes
from bigbatch.core.datasets import StreamData
from bigbatch.core.seeding import derive_seed, make_generator, use_seed
from bigbatch.runtime.precision import use_full_precision
from bigbatch.training.prepared_task import PreparedTask

_SAMPLE_SIZE = 4096


@torch.no_grad()
def update_batchnorm(prepared: PreparedTask, model: nn.Module, layers: Sequence[BatchNorm], *, group_size: int) -> None:
    """Set the running statistics of `layers` to their mean over groups of training examples.

    Unlike `torch.optim.swa_utils.update_bn`, this takes opaque batches, skips frozen layers and disables dropout,
    as at test time. `model` must be in evaluation mode.
    """
    data, seed = prepared.splits["train"], derive_seed("batchnorm")
    group_count = max(1, _SAMPLE_SIZE // group_size)
    if isinstance(data, StreamData):
        groups: Iterator[Batch] = islice(data.with_batch_size(group_size).iter_source_batches(seed=seed), group_count)
    else:
        indices = torch.randperm(data.size, generator=make_generator(seed))[: group_count * group_size]
        groups = data.load_batches(indices.split(compute_group_sizes(len(indices), group_size)), seed=seed)
    momenta, example_count = [layer.momentum for layer in layers], 0
    with use_seed(seed, prepared.device), use_full_precision(prepared.device):
        for group in groups:
            if (size := batches.count_examples(group)) < 2:
                continue
            example_count += size
            for layer in layers:
                layer.train().momentum = size / example_count  # a cumulative mean, weighted by examples
            prepared.loss(model, batches.move_to_device(group, prepared.device, prepared.dtype))
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval().momentum = momentum
