"""Hashes and fingerprints that identify a run.

A run directory is named by a hash of the data, the user's code, the initial weights, the recipe and the seed. Code can
depend on state that the hash misses, so the header also stores a fingerprint: the initial loss and gradient norm on one
batch. Its last digits vary between machines, so it is compared with a tolerance instead of being hashed.
"""

import uuid
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from bigbatch.core import batches
from bigbatch.core.batches import Batch
from bigbatch.core.batchnorm import make_train_mode_setter
from bigbatch.core.datasets import Data, MapStyleData, StreamData, TensorData
from bigbatch.core.loss import Loss
from bigbatch.core.seeding import CPU, use_seed
from bigbatch.runtime.data_placement import estimate_data_bytes
from bigbatch.runtime.progress import log_message
from bigbatch.store.hashing import Hasher

MAX_HASHED_BYTES = 4 << 30
_BLOCK_SIZE = 1024


def compute_digest(*parts: object) -> str:
    """Hash values, models and code. If some state cannot be read, the digest is random, so it matches nothing."""
    hasher = Hasher()
    hasher.add_value(parts)
    if hasher.errors:
        log_message(f"Stored results cannot be reused or resumed: cannot hash {hasher.errors[0]}.")
        hasher.add_value(uuid.uuid4().hex)
    return hasher.get_digest()


def is_deterministic(data: Data) -> bool:
    return batches.has_equal_tensors(data.sample_batch(32), data.sample_batch(32))


def compute_data_digest(data: Data, dtype: torch.dtype) -> tuple[str, bool]:
    """Return a hash of the data and whether it is complete. Streams and very large datasets are only sampled.

    Values are hashed after conversion to `dtype`, so the hash does not depend on whether the data was preloaded.
    """

    def hash_block(block: Batch) -> str:
        return compute_digest(batches.get_collated(batches.move_to_device(block, CPU, dtype)))

    def hash_code() -> object:
        code = (type(data.dataset), data.collate_fn, data.indices) if isinstance(data, MapStyleData) else ()
        return _hash_data_source(data) or code

    if not isinstance(data, TensorData) and not is_deterministic(data):
        return compute_digest(
            hash_code(), [str(tensor.dtype) for tensor in batches.get_tensors(data.sample_batch(2))]
        ), False
    if isinstance(data, StreamData) or (
        isinstance(data, MapStyleData) and estimate_data_bytes(data) > MAX_HASHED_BYTES
    ):
        return compute_digest(hash_code(), hash_block(data.sample_batch(32))), False
    blocks = list(map(hash_block, data.read(_BLOCK_SIZE)))  # first, because it fills a dataset's cache
    return compute_digest(*blocks, *_hash_data_source(data)), True


def _hash_data_source(data: Data) -> tuple[str, ...]:
    """Hash the code and settings of the user's data source: one pass over it can miss a rare augmentation.

    The caller hashes the examples, so file handles and large arrays are skipped.
    """
    parts: tuple[object, ...]
    match data:
        case MapStyleData() if not type(data.dataset).__module__.startswith("bigbatch."):
            parts = data.dataset, data.collate_fn, data.worker_init_fn, data.indices
        case StreamData(source=DataLoader() as loader):
            parts = type(loader), loader.dataset, loader.collate_fn, loader.worker_init_fn, loader.batch_sampler
        case StreamData():
            parts = (data.source,)
        case _:
            return ()
    hasher = Hasher(is_partial=True)
    hasher.add_value(parts)
    return (hasher.get_digest(),)


def compute_fingerprint(model: nn.Module, loss: Loss, batch: Batch) -> tuple[float, ...]:
    """Return the loss in evaluation mode, the loss in training mode and the gradient norm. Modifies `model`."""
    set_train_mode = make_train_mode_setter(model)
    with use_seed(0, next(model.parameters()).device):
        with torch.no_grad():
            eval_loss = loss(model.eval(), batch)
        train_loss = loss(set_train_mode(), batch)
        train_loss.backward()
    gradients = [parameter.grad.to_dense() for parameter in model.parameters() if parameter.grad is not None]
    return float(eval_loss), float(train_loss.detach()), float(nn.utils.get_total_norm(gradients))


def is_same_fingerprint(first: Sequence[float], second: Sequence[float]) -> bool:
    tolerances = (2e-6, 2e-6, 1e-3)  # rounding can flip a ReLU, which changes the gradient but not the loss
    if not first or not second:  # nondeterministic data has an empty fingerprint
        return len(first) == len(second)
    return bool(np.allclose(first, second, rtol=tolerances, atol=0, equal_nan=True))
