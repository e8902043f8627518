"""Select and call the reader for a `DataSpec`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from bigbatch.core.errors import BigbatchError, make_unknown_name_error
from bigbatch.data import arrays, cifar, images, mnist, mnist1d, speech, text
from bigbatch.data.checks import wrap_read_errors
from bigbatch.data.download import get_data_directory
from bigbatch.data.functions import read_from_function
from bigbatch.data.spec import DataSpec
from bigbatch.data.splits import Splits

type Reader = Callable[..., Splits]

BUILT_IN: dict[str, Reader] = {
    "mnist1d": mnist1d.load_mnist1d,
    "mnist": partial(mnist.load_mnist, "MNIST", mnist.MNIST),
    "fashion-mnist": partial(mnist.load_mnist, "FashionMNIST", mnist.FASHION_MNIST),
    "cifar10": partial(cifar.load_cifar, cifar.CIFAR10),
    "cifar100": partial(cifar.load_cifar, cifar.CIFAR100),
    "timit": speech.load_timit,
    "spoken-digits": speech.load_spoken_digits,
    "shakespeare": text.load_shakespeare,
}
_COMMON_KEYS = {"data", "data_dir", "data_seed", "train_size", "test_size", "kind"}


def load(spec: DataSpec, *, download: bool = True, function: Callable[[], Any] | None = None) -> Splits:
    """Load the built-in dataset or file named by `spec.data`, or the result of `function` if given.

    Recently used built-in datasets are cached, so callers share the same tensors.
    """
    if function is not None:
        return _call_reader(spec, read_from_function, function, str(spec.data))
    if spec.data in BUILT_IN:
        options = spec.model_dump(include=set(DataSpec.model_fields)) | {
            "data_dir": str(get_data_directory(spec.data_dir))
        }
        return _load_built_in(_CacheKey(DataSpec(**options), download))
    path = Path(str(spec.data))
    return _call_reader(spec, _select_reader(path, spec), path)


def is_table(spec: DataSpec) -> bool:
    suffix = Path(spec.data or "").suffix.lower()
    return suffix in (".csv", ".tsv", ".parquet", ".pq") or (suffix == ".txt" and spec.label is not None)


@dataclass(frozen=True)
class _CacheKey:
    spec: DataSpec
    download: bool = field(compare=False)


@lru_cache(maxsize=4)
def _load_built_in(key: _CacheKey) -> Splits:
    spec = key.spec
    return _call_reader(spec, BUILT_IN[str(spec.data)], get_data_directory(spec.data_dir), key.download)


def _call_reader(spec: DataSpec, reader: Reader, *arguments: Any) -> Splits:
    options = spec.model_dump(include=set(DataSpec.model_fields), exclude_none=True)
    accepted = inspect.signature(reader).parameters
    if unsupported := sorted(options.keys() - accepted.keys() - _COMMON_KEYS):
        raise BigbatchError(f"{', '.join(unsupported)} does not apply to data = {spec.data!r}. Remove it.")
    splits = reader(*arguments, **{key: value for key, value in options.items() if key in accepted})
    if spec.kind == "regression" and splits.kind != "regression":
        raise BigbatchError(f"the labels of {spec.data!r} are classes, so it cannot be used for regression.")
    return splits.subset(train_size=spec.train_size, test_size=spec.test_size, seed=spec.data_seed)


def _select_reader(path: Path, spec: DataSpec) -> Reader:
    with wrap_read_errors(path, "data"):
        if not path.exists():
            hint = (
                "Check the path."
                if path.suffix
                else f"It is an {make_unknown_name_error('dataset', path.name, BUILT_IN)}"
            )
            raise BigbatchError(f"{path}: no such file or directory. {hint}")
        if path.is_dir():
            return _select_directory_reader(path)
    suffix = path.suffix.lower()
    if is_table(spec):
        from bigbatch.data.tables import read_table  # pyarrow is slow to import

        return read_table
    if suffix == ".npz":
        return arrays.read_arrays
    if suffix in (".txt", ".md"):
        return text.read_text
    raise BigbatchError(
        f"{path} is not a .csv, .tsv, .parquet, .npz or .txt file, or a directory. Convert it, "
        'or load it with a function: data = "module:function".'
    )


def _select_directory_reader(path: Path) -> Reader:
    for variant in cifar.CIFAR10, cifar.CIFAR100:
        if path.name in variant.suffixes:
            return partial(cifar.load_cifar, variant, download=False)
    readers: dict[str, Reader] = {
        "train-images-idx3-ubyte*": mnist.read_mnist,
        "*.npy": arrays.read_arrays,
        "*/[dD][rR][1-8]/*/*.[pP][hH][nN]": speech.read_timit,
    }
    return next((reader for pattern, reader in readers.items() if any(path.glob(pattern))), images.read_images)
