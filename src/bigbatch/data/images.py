"""Image datasets with one directory per class."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from textwrap import shorten

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torch import Tensor

from bigbatch.core.datasets import IndexableData, MapStyleData, TensorData
from bigbatch.core.errors import BigbatchError
from bigbatch.data.checks import wrap_read_errors
from bigbatch.data.splits import SPLIT_NAMES, TEST_FRACTION, Splits, split_train_test
from bigbatch.runtime.progress import show_progress

MAX_IN_MEMORY_BYTES = 2 << 30
"""Decoded images are cached in memory up to this size. It is a constant so that all machines behave the same."""

# Pillow detects the format from the content, and would pass PostScript to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
_WIDE_COLOR = "RGB;16"  # 16 bits per color channel, of which Pillow decodes the upper 8

type PixelRanges = Mapping[str, tuple[float, float]]
"""The values that map to 0 and 1, for Pillow's integer ("I") and floating-point ("F") modes."""


@dataclass(frozen=True)
class ImageFiles:
    """A Dataset of float32 (channels, height, width) images in [0, 1]."""

    files: list[tuple[str, int]]
    mode: str
    size: tuple[int, int]
    pixel_ranges: PixelRanges

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        with _open_image(path) as source:
            image = ImageOps.exif_transpose(source)
            if image.mode[0] in self.pixel_ranges:  # `convert` would clip these modes to 8 bits
                low, high = self.pixel_ranges[image.mode[0]]
                image = Image.fromarray(np.asarray(image, np.float32))
            else:
                low, high = 0, 255
                if image.has_transparency_data:
                    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
                image = image.convert(self.mode)
            pixels = np.array(image if image.size == self.size else ImageOps.fit(image, self.size))
        channels = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).float()
        return channels.sub_(low).div_(high - low).clamp_(0, 1).expand(len(self.mode), -1, -1), label


@contextmanager
def _open_image(path: str) -> Iterator[ImageFile.ImageFile]:
    with wrap_read_errors(path, "an image"), Image.open(path, formats=_FORMATS) as image:
        yield image


def read_images(
    root: Path,
    *,
    test_data: str | None = None,
    test_share: float = TEST_FRACTION,
    data_seed: int = 0,
    image_size: int | None = None,
    workers: int | None = None,
) -> Splits:
    """Read `root/CLASS/...` or `root/{train,validation,test}/CLASS/...`."""
    skipped: list[Path] = []
    directories = _find_split_directories(root, skipped, has_test_data=bool(test_data))
    if test_data:
        directories["test"] = Path(test_data)
    classes = tuple(path.name for path in _list_subdirectories(directories["train"]))
    if len(classes) < 2:
        raise BigbatchError(
            f"{directories['train']} needs one subdirectory of images per class, as in cat/1.png and dog/1.png, "
            f"but has {' and '.join(classes) or 'none'}. Pass the parent of the class directories."
        )
    split_files = {name: _list_labeled_images(directory, classes, skipped) for name, directory in directories.items()}
    if len(split_files) == 1:
        indices = split_train_test(root, len(split_files["train"]), test_share, data_seed)
        split_files = {name: [split_files["train"][index] for index in indices[name].tolist()] for name in indices}
    paths = [path for files in split_files.values() for path, _ in files]
    mode, size, pixel_ranges = _scan_images(paths, image_size)
    fits_in_memory = 4 * len(paths) * len(mode) * size[0] * size[1] <= MAX_IN_MEMORY_BYTES

    def build_split(images: ImageFiles) -> IndexableData:
        if fits_in_memory:
            return _decode_images(images)
        worker_count = min(8, os.cpu_count() or 1) if workers is None else workers
        return MapStyleData(images, torch.arange(len(images)), num_workers=worker_count)

    note = f"Skipped {len(skipped):,} files that are not images of a class, such as {skipped[0]}." if skipped else ""
    for low, high in pixel_ranges.values():
        note += f" Scaled pixel values from [{low:g}, {high:g}] to [0, 1]."
    splits = {name: build_split(ImageFiles(files, mode, size, pixel_ranges)) for name, files in split_files.items()}
    return Splits.from_mapping(splits, classes=classes, note=note.strip())


def _parse_split_name(directory: Path) -> str | None:
    """Return the split that a name such as `training_set`, `TestImages` or `val2017` refers to."""
    words = (
        word.lower().removesuffix("set").removesuffix("data")
        for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", directory.name)
    )
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def _find_split_directories(root: Path, skipped: list[Path], *, has_test_data: bool) -> dict[str, Path]:
    """Return each split's directory. If the subdirectories of `root` are classes, `root` is the training split."""
    children = {path: {child.name for child in _list_subdirectories(path)} for path in _list_subdirectories(root)}
    split_names = {path: _parse_split_name(path) for path in children}
    # A class can be named "train" too, but it holds images and not directories.
    if not any(children[path] and name == "train" for path, name in split_names.items()):
        shared_names = [name for name, count in Counter(chain(*children.values())).items() if count > 1]
        if len(shared_names) > 1 or (len(set(split_names.values())) > 1 and all(split_names.values())):
            raise BigbatchError(
                f"the subdirectories of {root} ({shorten(', '.join(path.name for path in children), 100)}) could be "
                "splits or classes. Arrange the images as train/CLASS/1.png and, optionally, test/CLASS/1.png."
            )
        return {"train": root}
    directories: dict[str, Path] = {}
    for path, name in split_names.items():
        if name and directories.setdefault(name, path) != path:
            raise BigbatchError(f"{directories[name]} and {path} both name the {name} split. Rename or move one.")
    for path in (path for path, name in split_names.items() if not name):
        files = _list_files(path)
        could_be_split = children[path] & children[directories["train"]] or len(directories) == 1
        if could_be_split and not has_test_data and any(map(_is_image, files)):
            raise BigbatchError(
                f"{path} has images, but its name is not train, validation or test. "
                "Rename it, move it, or pass it as test_data."
            )
        if not could_be_split:
            skipped += files
    return directories


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _list_subdirectories(root: Path) -> list[Path]:
    with wrap_read_errors(root, "a directory"):
        return sorted((path for path in root.iterdir() if path.is_dir() and not _is_ignored(path.name)), key=str)


def _list_files(directory: Path) -> list[Path]:
    paths = sorted((path for path in directory.rglob("*") if not path.is_dir()), key=str)
    return [path for path in paths if not any(map(_is_ignored, path.relative_to(directory).parts))]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _list_labeled_images(root: Path, classes: tuple[str, ...], skipped: list[Path]) -> list[tuple[str, int]]:
    files: list[tuple[str, int]] = []
    for directory in _list_subdirectories(root):
        if directory.name not in classes:
            raise BigbatchError(f"{directory} is not a class of the training images. Rename or remove it.")
        paths = _list_files(directory)
        skipped += [path for path in paths if not _is_image(path)]
        images = [(str(path), classes.index(directory.name)) for path in paths if _is_image(path)]
        if not images:
            raise BigbatchError(f"{directory} has no {', '.join(_FORMATS)} images. Add images or remove it.")
        files += images
    if not files:
        raise BigbatchError(f"{root} has no class directories. Put its images in one subdirectory per class.")
    return files


def _scan_images(paths: list[str], image_size: int | None) -> tuple[str, tuple[int, int], PixelRanges]:
    """Return the Pillow mode, size and pixel ranges to decode with. This also detects most corrupt files early."""
    sizes: dict[tuple[int, int], str] = {}
    extrema: dict[str, list[tuple[float, float, str]]] = {}
    is_grayscale = True
    with show_progress("Checking images", len(paths)) as advance:
        for path in paths:
            with _open_image(path) as image:
                is_wide = any(re.search(r"(RGB.?|LA);16[BLN]", str(tile.args)) for tile in image.tile)
                if is_wide or image.mode[0] in "IF":
                    pixels = np.asarray(image.convert("RGB") if is_wide else image)
                    if not np.isfinite(pixels).all():
                        raise BigbatchError(f"{path} has NaN or infinite pixel values. Replace them.")
                    entry = float(pixels.min()), float(pixels.max()), path
                    extrema.setdefault(_WIDE_COLOR if is_wide else image.mode[0], []).append(entry)
                is_transposed = image_size is None and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
                sizes.setdefault((image.height, image.width) if is_transposed else image.size, path)
                is_grayscale = is_grayscale and Image.getmodebase(image.mode) == "L"
            if len(sizes) > 1 and image_size is None:
                examples = " and ".join(f"{file} is {width}x{height}" for (width, height), file in sizes.items())
                raise BigbatchError(f"the images differ in size: {examples}. Resize them, as in image_size = 64.")
            advance(1)
    size = (image_size, image_size) if image_size else next(iter(sizes))
    return "L" if is_grayscale else "RGB", size, _choose_pixel_ranges(extrema, len(paths))


def _choose_pixel_ranges(extrema: Mapping[str, list[tuple[float, float, str]]], image_count: int) -> PixelRanges:
    """Choose one range per mode for the whole dataset, so that images keep their relative brightness.

    A file does not state how many of its bits are in use, so this takes the fewest bits that hold every value.
    """
    ranges = {}
    for mode, entries in extrema.items():
        minima, maxima, paths = zip(*entries, strict=True)
        low, high = min(0, *minima), max(1, *maxima)
        if mode == _WIDE_COLOR:
            if high < 64 and len(entries) == image_count:
                raise BigbatchError(
                    f"{paths[0]} has 16 bits per color channel, but no image uses the upper 2, and only the upper 8 "
                    "can be decoded. Rescale the images to the full range, or save them with 8 bits per channel."
                )
        elif mode == "I" and high >= 1 << 12 and len(entries) < image_count:
            ranges[mode] = low, max(high, 65535)  # among 8-bit images, assume the same scale at 16 bits
        else:
            ranges[mode] = low, high if low else max(high, 2 ** int(high).bit_length() - 1)
    return ranges


def _decode_images(images: ImageFiles) -> TensorData:
    pixels = torch.empty(len(images), len(images.mode), *reversed(images.size))
    with show_progress("Reading images", len(images)) as advance:
        for index in range(len(images)):
            pixels[index] = images[index][0]
            advance(1)
    return TensorData((pixels, torch.tensor([label for _, label in images.files])))
