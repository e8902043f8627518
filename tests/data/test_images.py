"""Split directories and bit depths of image datasets."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from bigbatch import BigbatchError

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


@pytest.fixture
def write_directories(tmp_path):
    def write(parents, children):
        """Write 2 images per child of the first parent, 3 per child of the second, and so on."""
        for image_count, parent in enumerate(parents, 2):
            for child in children:
                (tmp_path / parent / child).mkdir(parents=True)
                for index in range(image_count):
                    Image.new("L", (2, 2)).save(tmp_path / parent / child / f"{index}.png")
        return tmp_path

    return write


@pytest.mark.parametrize(
    "names",
    [
        ("Training Set", "Test Set"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("trainset", "TestImages"),
        ("TRAIN", "evaluation"),
    ],
)
def test_split_directory_names(load_data, write_directories, names):
    splits = load_data(write_directories(names, ["ant", "bee"]))
    assert (splits.classes, splits.train.size, splits.test.size) == (("ant", "bee"), 4, 6)


@pytest.mark.parametrize("child", ["", "images"])
def test_class_names_that_contain_split_names(load_data, write_directories, child):
    names = ("bus", "test_tube", "train") if not child else ("bus", "test_tube")
    assert load_data(write_directories(names, [child])).classes == names


@pytest.mark.parametrize(
    ("parents", "children", "message"),
    [
        (("fit", "check"), ("ant", "bee"), r"\(check, fit\) could be splits or classes"),
        (("ant", "bee"), ("train", "test"), "could be splits or classes"),
        (("train", "test"), ("",), "could be splits or classes"),
        (("train", "unseen"), ("ant", "bee"), "unseen has images"),
        (("train", "test", "unseen"), ("ant", "bee"), "unseen has images"),
        (("train", "val", "dev"), ("ant", "bee"), "both name the validation split"),
    ],
)
def test_ambiguous_directories_raise(load_data, write_directories, parents, children, message):
    with pytest.raises(BigbatchError, match=message):
        load_data(write_directories(parents, children))


def test_other_directory_as_test_data(load_data, write_directories):
    root = write_directories(("train", "unseen"), ("ant", "bee"))
    assert load_data(root, test_data=str(root / "unseen")).test.size == 6


@pytest.fixture
def load_pixels(load_data, tmp_path):
    def load(arrays, suffix, save=lambda array, path: Image.fromarray(array).save(path), **options):
        for index, array in enumerate(arrays):
            (tmp_path / str(index)).mkdir(exist_ok=True)
            save(array, tmp_path / str(index) / f"0.{suffix}")
        return load_data(tmp_path, test_data=str(tmp_path), **options).train.data[0].numpy()

    return load


@pytest.mark.parametrize(
    ("dtype", "low", "high", "suffix"),
    [
        ("u2", 0, 1023, "png"),
        ("u2", 0, 4095, "pgm"),
        (">u2", 0, 16383, "tif"),
        ("u2", 0, 65535, "png"),
        ("i4", 0, 255, "tif"),
        ("i4", -1024, 3071, "tif"),
        ("f4", 0, 1, "tif"),
        ("f4", 0, 255, "tif"),
        ("f4", -1, 1, "tif"),
    ],
)
def test_bit_depths_keep_contrast_and_relative_brightness(load_pixels, dtype, low, high, suffix):
    arrays = [(low + (high - low) * ramp).astype(dtype) for ramp in (RAMP, RAMP / 4)]
    expected = (np.array(arrays, float)[:, None] - low) / (high - low)
    np.testing.assert_allclose(load_pixels(arrays, suffix), expected, atol=1e-6)
    assert load_pixels(arrays, suffix, image_size=4).mean() == pytest.approx(expected.mean(), abs=0.01)


def test_non_finite_pixels_raise(load_pixels):
    with pytest.raises(BigbatchError, match=r"0\.tif has NaN"):
        load_pixels([np.where(RAMP > 0.5, np.nan, RAMP).astype("f4")] * 2, "tif")


def save_48_bit_png(array, path):
    """Pillow cannot write 16 bits per color channel."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in array)
    chunks = b"IHDR" + struct.pack(">2I5B", *array.shape, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    encoded = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


def test_16_bit_color_must_use_its_range(load_pixels):
    np.testing.assert_allclose(load_pixels([RAMP * 65535] * 2, "png", save_48_bit_png)[0, 1], RAMP, atol=1 / 255)
    with pytest.raises(BigbatchError, match="16 bits per color channel"):
        load_pixels([RAMP * 4095] * 2, "png", save_48_bit_png)
