"""Reproducible seeding that restores the caller's global RNG state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*keys: int | str) -> int:
    """Hash `keys` into an independent seed: `derive_seed(seed, "order", epoch)`."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def make_generator(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


def seed_global_rngs(seed: int, device: torch.device = CPU) -> None:
    """Seed the global RNGs of Python, NumPy, torch's CPU and `device`. Other devices are unaffected."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def use_seed(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global RNGs within the block, and restore their state on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        try:
            seed_global_rngs(seed, device)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
