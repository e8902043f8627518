"""MNIST-1D (Greydanus and Kobak). It is generated locally, so it needs no download."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from torch import Tensor

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.core.files import write_atomically
from bigbatch.core.seeding import use_seed
from bigbatch.data.splits import Splits, make_class_names
from bigbatch.runtime.progress import log_message

TRAIN_SIZE, TEST_SIZE = 8000, 4000


def load_mnist1d(directory: Path, download: bool) -> Splits:
    """Generation takes seconds, so the result goes in the user's cache: `directory` may be shared or read-only."""
    filename = f"mnist1d-{version('mnist1d')}-{TRAIN_SIZE + TEST_SIZE}.safetensors"
    cache_path = platformdirs.user_cache_path("bigbatch") / filename
    try:
        data = safetensors.torch.load(cache_path.read_bytes())
    except (OSError, safetensors.SafetensorError):
        data = _generate_dataset()
        with suppress(BigbatchError):
            write_atomically(cache_path, safetensors.torch.save(data))
    train, test = zip(data["x"].split([TRAIN_SIZE, TEST_SIZE]), data["y"].split([TRAIN_SIZE, TEST_SIZE]), strict=True)
    return Splits(TensorData(train), TensorData(test), classes=make_class_names(10))


def _generate_dataset() -> dict[str, Tensor]:
    log_message("Generating MNIST-1D (cached after the first use).")
    with use_seed(0):  # the package seeds the global generators
        from mnist1d.data import get_dataset_args, make_dataset

        settings = get_dataset_args()
        settings.num_samples, settings.train_split = TRAIN_SIZE + TEST_SIZE, 1
        dataset = make_dataset(settings)
    return {"x": torch.from_numpy(dataset["x"]).float(), "y": torch.from_numpy(dataset["y"]).long()}
