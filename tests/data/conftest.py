import gzip
import struct

import numpy as np
import pytest
import torch

from bigbatch import BigbatchError
from bigbatch.core import batches
from bigbatch.data import DataSpec, load


@pytest.fixture(scope="session")
def load_data():
    """Load data from `[task]` keys, without downloading."""
    return lambda data, **options: load(DataSpec(data=str(data), **options), download=False)


@pytest.fixture(scope="session")
def assert_same_splits():
    def assert_same(actual, expected):
        assert (actual.kind, actual.classes) == (expected.kind, expected.classes)
        for actual_split, expected_split in (actual.train, expected.train), (actual.test, expected.test):
            assert batches.has_equal_tensors(
                actual_split.get_batch(torch.arange(actual_split.size)),
                expected_split.get_batch(torch.arange(expected_split.size)),
            )

    return assert_same


@pytest.fixture(scope="session")
def fuzz_file():
    """Corrupt a file in many seeded ways. Each must load as finite values, or raise an error that names the file."""

    def run_fuzzer(path, load_splits, iterations=120):
        original, rng, error_count = path.read_bytes(), np.random.default_rng(0), 0
        for _ in range(iterations):
            # Corrupt mostly near the ends, where headers and indexes are.
            offset = int(rng.choice([rng.integers(200), -1 - rng.integers(200), rng.integers(len(original))]))
            offset, noise = offset % len(original), rng.bytes(rng.integers(1, 5))
            tails = [b"", noise + original[offset:], noise + original[offset + len(noise) :], original[offset + 1 :]]
            path.write_bytes(original[:offset] + tails[rng.integers(4)])
            try:
                splits = load_splits()
            except BigbatchError as error:
                error_count += 1
                message = str(error)
            else:
                assert all(tensor.isfinite().all() for tensor in (*splits.train.data, *splits.test.data))
                continue
            assert path.stem in message
        assert error_count

    return run_fuzzer


@pytest.fixture
def idx_files():
    """The gzipped files of a tiny MNIST, in which image i is filled with 10 * i and has the label i."""

    def encode_idx(array):
        return gzip.compress(
            bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
        )

    files = {}
    for prefix, count in ("train", 6), ("t10k", 3):
        labels = np.arange(count, dtype=np.uint8)
        files[f"{prefix}-images-idx3-ubyte.gz"] = encode_idx(np.tile(10 * labels[:, None, None], (1, 28, 28)))
        files[f"{prefix}-labels-idx1-ubyte.gz"] = encode_idx(labels)
    return files
