"""MNIST and Fashion-MNIST, from IDX files."""

import gzip
import math
import struct
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from bigbatch.core.datasets import TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.data.checks import wrap_read_errors
from bigbatch.data.download import RemoteFile, fetch_file
from bigbatch.data.splits import Splits, make_class_names

MAX_IDX_BYTES = 1 << 30
_FILENAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def _make_remote_files(url: str, *md5s: str) -> dict[str, RemoteFile]:
    return {name: RemoteFile(f"{url}/{name}.gz", f"md5:{md5}") for name, md5 in zip(_FILENAMES, md5s, strict=True)}


MNIST = _make_remote_files(
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION_MNIST = _make_remote_files(
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)


def load_mnist(name: str, remotes: Mapping[str, RemoteFile], directory: Path, download: bool) -> Splits:
    """Load from torchvision's layout, `directory/name/raw`. `directory` may also be `name` or `raw` itself."""
    raw_dir = directory if directory.parts[-2:] == (name, "raw") else directory / name / "raw"
    if directory.name == name and (directory / "raw").is_dir():
        raw_dir = directory / "raw"
    for stem in _FILENAMES:
        if not (raw_dir / stem).exists():
            fetch_file(remotes[stem], raw_dir / f"{stem}.gz", download=download)
    return read_mnist(raw_dir)


def read_mnist(raw_dir: Path) -> Splits:
    """Read a directory with the four MNIST files, gzipped or not."""
    paths = [raw_dir / stem if (raw_dir / stem).exists() else raw_dir / f"{stem}.gz" for stem in _FILENAMES]
    train, test = _read_split(*paths[:2]), _read_split(*paths[2:])
    if train.data[0].shape[1:] != test.data[0].shape[1:]:
        raise BigbatchError(f"the images of {paths[0]} and {paths[2]} differ in size. Replace the incorrect file.")
    return Splits(train, test, classes=make_class_names(10))


def _read_split(images_path: Path, labels_path: Path) -> TensorData:
    images, labels = read_idx(images_path, ndim=3), read_idx(labels_path, ndim=1)
    if len(images) != len(labels) or labels.max() > 9:
        raise BigbatchError(
            f"{labels_path} has {len(labels):,} labels up to {labels.max()}, but {images_path} needs "
            f"{len(images):,} from 0 to 9. Replace or remove the incorrect file."
        )
    return TensorData((images.unsqueeze(1).float().div_(255), labels.long()))


def read_idx(path: Path, *, ndim: int) -> Tensor:
    """Read a uint8 IDX file: the bytes 0, 0, 8, `ndim`, then the big-endian shape, then the values."""
    with wrap_read_errors(path, "an IDX file"), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        header = file.read(4 + 4 * ndim)
        if header[:4] != bytes([0, 0, 8, ndim]) or len(header) < 4 + 4 * ndim:
            raise ValueError(f"expected the header of a {ndim}-dimensional uint8 array")
        shape = struct.unpack(f">{ndim}I", header[4:])
        if not 0 < (count := math.prod(shape)) <= MAX_IDX_BYTES:
            raise ValueError(f"the header declares {count:,} values; expected 1 to {MAX_IDX_BYTES:,}")
        values = bytearray(file.read(count + 1))
        if len(values) != count:
            raise ValueError(f"found {'more' if len(values) > count else 'fewer'} than the declared {count:,} values")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
