"""Readers for arrays, image directories and plain text."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from bigbatch import BigbatchError
from bigbatch.core.datasets import MapStyleData
from bigbatch.data import images

X, Y = np.random.default_rng(0).normal(size=(10, 3)), np.arange(10) % 3


@pytest.fixture
def load_npz(load_data, tmp_path):
    def load(options=None, /, **arrays):
        np.savez(tmp_path / "arrays.npz", **arrays)
        return load_data(tmp_path / "arrays.npz", **options or {})

    return load


def test_array_name_aliases(load_data, load_npz, assert_same_splits, tmp_path):
    splits = load_npz(x_train=X[:7], y_train=Y[:7], x_test=X[7:], y_test=Y[7:])
    assert torch.equal(splits.test.data[0], torch.tensor(X[7:]).float())
    assert splits.test.data[1].tolist() == Y[7:].tolist()
    aliased = {"train_features": X[:7], "train_labels": Y[:7, None], "X_val": X[7:].astype(">f8"), "y_val": Y[7:, None]}
    assert_same_splits(splits, load_npz(**aliased))
    for name, array in aliased.items():
        np.save(tmp_path / name, array)
    assert_same_splits(splits, load_data(tmp_path))
    for labels in Y.astype(float), Y.astype(str), np.eye(3)[Y], Y.astype(np.uint8):
        assert_same_splits(load_npz(x=X, y=Y), load_npz(arr_0=X, arr_1=labels))


@pytest.mark.parametrize(
    ("x", "y", "kind", "class_count"),
    [
        (X, np.append(Y[:9], 1972), "classification", 1973),
        (X, 2 * (Y % 2) - 1, "classification", 2),
        (X, X[:, 0], "regression", 0),
        (X, X[:, :2], "regression", 0),
        (X, np.arange(500, 600, 10), "regression", 0),
        (X, X > 0, "multilabel", 3),
        (np.tile(Y + 2, (10, 1)), np.tile(Y, (10, 1)), "language", 5),
    ],
)
def test_kind_is_inferred_from_arrays(load_npz, x, y, kind, class_count):
    splits = load_npz(x=x, y=y)
    assert (splits.kind, len(splits.classes)) == (kind, class_count)


def test_uint8_images_become_channels_first(load_npz):
    pixels = np.random.default_rng(0).integers(256, size=(10, 5, 6, 3), dtype=np.uint8)
    x = load_npz(x_train=pixels, y_train=Y, x_test=pixels, y_test=Y).train.data[0]
    assert (x.shape, x[1, 2, 3, 4].item()) == ((10, 3, 5, 6), pytest.approx(pixels[1, 3, 4, 2] / 255))
    assert load_npz(x=pixels[..., 0], y=Y).train.data[0].shape == (8, 1, 5, 6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "contains the arrays a, b"),
        ({"x": X, "y": Y, "x_test": X}, "Name them"),
        ({"x": X, "y": Y[:9]}, "has 9 rows"),
        ({"x": np.where(np.arange(10)[:, None] == 4, np.nan, X), "y": Y}, "nan in row 4"),
        ({"x": X, "y": Y.astype(object)}, "Object arrays cannot be loaded"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "must match in example shape"),
        ({"x": X, "y": Y * 10**9}, "expected 2 to 100,000"),
    ],
)
def test_invalid_arrays_raise(load_npz, arrays, message):
    with pytest.raises(BigbatchError, match=message):
        load_npz(**arrays)


def test_fuzzed_arrays(load_data, load_npz, fuzz_file, tmp_path):
    load_npz(x=X, y=Y)
    fuzz_file(tmp_path / "arrays.npz", lambda: load_data(tmp_path / "arrays.npz"))


@pytest.fixture
def image_root(tmp_path):
    for split in "train", "test":
        for name, color in ("cat", (255, 0, 0)), ("dog", (0, 0, 255)):
            (tmp_path / split / name).mkdir(parents=True)
            for index in range(3):
                Image.new("RGB", (6, 4), color).save(tmp_path / split / name / f"{index}.png")
    return tmp_path


def test_image_directory(load_data, assert_same_splits, image_root):
    splits = load_data(image_root)
    x, y = splits.train.data
    assert (splits.classes, x.shape, y.tolist()) == (("cat", "dog"), (6, 3, 4, 6), [0, 0, 0, 1, 1, 1])
    assert x[[0, 5], :, 0, 0].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert load_data(image_root / "train").test.size == 1
    (image_root / "train/.ipynb_checkpoints").mkdir()
    for name in ".DS_Store", "._0.png", "Thumbs.db", "notes.txt":
        (image_root / "train/cat" / name).write_text("not an image")
    (image_root / "train/cat/0.png").rename(image_root / "train/cat/0.PNG")
    assert_same_splits(splits, with_extra_files := load_data(image_root))
    assert "Skipped 1 files" in with_extra_files.note


def test_lazy_images_match_in_memory_images(load_data, assert_same_splits, image_root, monkeypatch):
    in_memory = load_data(image_root)
    monkeypatch.setattr(images, "MAX_IN_MEMORY_BYTES", 0)
    lazy = load_data(image_root, workers=1)
    assert isinstance(lazy.train, MapStyleData)
    assert_same_splits(in_memory, lazy)
    assert torch.equal(next(lazy.train.read(6))[0], in_memory.train.data[0])


def test_exif_rotation_transparency_and_16_bit_images(load_data, image_root):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (4, 6)).save(image_root / "train/cat/0.png", exif=exif)
    Image.new("RGBA", (6, 4), (0, 0, 0, 0)).save(image_root / "train/cat/1.png")
    Image.fromarray(np.full((4, 6), 51 * 257, np.uint16)).save(image_root / "train/cat/2.png")
    assert load_data(image_root).train.data[0][:3].mean((1, 2, 3)).tolist() == pytest.approx([0, 1, 0.2])


def test_invalid_image_directories_raise(load_data, image_root):
    Image.new("L", (9, 9)).save(image_root / "test/dog/big.jpg")
    with pytest.raises(BigbatchError, match=r"big\.jpg is 9x9.*image_size"):
        load_data(image_root)
    assert load_data(image_root, image_size=5).test.data[0].shape == (7, 3, 5, 5)
    (image_root / "test/dog/big.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 6 4\n")
    with pytest.raises(BigbatchError, match=r"big\.jpg cannot be read as an image: cannot identify"):
        load_data(image_root)
    (image_root / "test/dog").rename(image_root / "test/dogs")
    with pytest.raises(BigbatchError, match="dogs is not a class"):
        load_data(image_root)
    with pytest.raises(BigbatchError, match="one subdirectory of images per class"):
        load_data(image_root / "train/cat")


def test_fuzzed_image(load_data, fuzz_file, image_root):
    fuzz_file(image_root / "train/cat/1.png", lambda: load_data(image_root), iterations=40)


def test_text_targets_are_shifted_and_tail_is_test_split(load_data, assert_same_splits, fuzz_file, tmp_path):
    text, path = "".join(f"café {index}\n" for index in range(40)), tmp_path / "story.txt"
    path.write_bytes(text.encode())
    splits = load_data(path, context=7)
    x, y, test = (
        "".join(splits.classes[token] for token in tokens.flatten())
        for tokens in (*splits.train.data, splits.test.data[0])
    )
    assert (x, y, test) == (text[:273], text[1:274], text[279:307])
    with pytest.raises(BigbatchError, match="31 characters, too few for context = 64"):
        load_data(path)
    path.write_bytes(text.replace("\n", "\r\n").replace("é", "e\u0301").encode("utf-8-sig"))
    assert_same_splits(splits, load_data(path, context=7))
    fuzz_file(path, lambda: load_data(path, context=7))
