import gzip
import io
import pickle
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from bigbatch import BigbatchError
from bigbatch.data import cifar, mnist1d


@pytest.fixture
def raw_dir(tmp_path, idx_files):
    (directory := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for name, content in idx_files.items():
        (directory / name).write_bytes(content)
    return directory


def decompress_files(directory):
    for path in directory.glob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()


def test_mnist_layouts_are_equivalent(load_data, assert_same_splits, raw_dir):
    splits = load_data("mnist", data_dir=str(raw_dir.parents[1]))
    x, y = splits.train.data
    assert (x.shape, x.dtype, y.dtype) == ((6, 1, 28, 28), torch.float32, torch.int64)
    torch.testing.assert_close(x[:, 0, 3, 5], y * 10 / 255)
    decompress_files(raw_dir)
    for other in (
        load_data(raw_dir),
        load_data("mnist", data_dir=str(raw_dir)),
        load_data("mnist", data_dir=str(raw_dir.parent)),
    ):
        assert_same_splits(splits, other)


def test_label_count_mismatch_raises(load_data, raw_dir):
    (raw_dir / "train-labels-idx1-ubyte.gz").write_bytes((raw_dir / "t10k-labels-idx1-ubyte.gz").read_bytes())
    with pytest.raises(BigbatchError, match=r"train-labels.* has 3 labels"):
        load_data(raw_dir)


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"])
def test_fuzzed_idx(load_data, fuzz_file, raw_dir, name):
    if not name.endswith(".gz"):
        decompress_files(raw_dir)
    fuzz_file(raw_dir / name, lambda: load_data(raw_dir))


def make_cifar_files(spec, directory, protocol=2):
    """Return a miniature CIFAR with two images per file, and the test split's pixels and labels."""
    files, rng = {}, np.random.default_rng(0)
    for stem in spec.image_counts:
        pixels, labels = rng.integers(256, size=(2, 3072), dtype=np.uint8), rng.integers(spec.class_count, size=2)
        if spec.suffixes[directory]:
            coarse_labels = np.full((2, spec.label_bytes - 1), 19)
            files[f"{directory}/{stem}.bin"] = (
                np.hstack([coarse_labels, labels[:, None], pixels]).astype(np.uint8).tobytes()
            )
        else:
            batch = {b"data": pixels, spec.label_key.encode(): labels.tolist()}
            files[f"{directory}/{stem}"] = pickle.dumps(batch, protocol)
    return files, pixels, labels


def write_files(files, root):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)


def write_archive(files, path):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("spec", [cifar.CIFAR10, cifar.CIFAR100], ids=["10", "100"])
@pytest.mark.parametrize(("file_format", "protocol"), [("binary", 2), ("python", 2), ("python", 4), ("python", 5)])
@pytest.mark.parametrize("archived", [False, True])
def test_cifar_formats(load_data, tmp_path, spec, file_format, protocol, archived):
    files, pixels, labels = make_cifar_files(spec, list(spec.suffixes)[file_format == "python"], protocol)
    write_archive(files, tmp_path / f"cifar-{spec.class_count}-{file_format}.tar.gz") if archived else write_files(
        files, tmp_path
    )
    splits = load_data(f"cifar{spec.class_count}", data_dir=str(tmp_path))
    assert splits.test.data[1].tolist() == labels.tolist()
    assert splits.test.data[0][1, 2, 3, 4].item() == pytest.approx(pixels[1, 2 * 1024 + 3 * 32 + 4] / 255)
    assert (splits.train.size, len(splits.classes)) == (2 * len(spec.image_counts) - 2, spec.class_count)
    assert "not the official dataset" in splits.note


def test_cifar_python2_pickle(load_data, tmp_path):
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + b"\xff" * 3072 + b"tb"
    )
    content = b"\x80\x02}(U\x04data" + array + b"U\x0bfine_labels]K\x2aau."
    write_files({f"cifar-100-python/{stem}": content for stem in ("train", "test")}, tmp_path)
    x, y = load_data(tmp_path / "cifar-100-python").train.data
    assert (x.min(), y.tolist()) == (1, [42])


def test_pickle_does_not_execute_code(load_data, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    write_files({f"cifar-100-python/{stem}": pickle.dumps(Touch()) for stem in ("train", "test")}, tmp_path)
    with pytest.raises(BigbatchError, match="was not run"):
        load_data("cifar100", data_dir=str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_archive_is_not_extracted(load_data, tmp_path):
    files = make_cifar_files(cifar.CIFAR10, "cifar-10-batches-bin")[0]
    (tmp_path / "data").mkdir()
    write_archive(
        {"../outside": b"x", str(tmp_path / "absolute"): b"x"} | files, tmp_path / "data/cifar-10-binary.tar.gz"
    )
    assert load_data("cifar10", data_dir=str(tmp_path / "data")).train.size == 10
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cifar-10-binary.tar.gz", "data"]


def test_truncation_at_record_boundary_raises(tmp_path):
    spec = cifar.CIFAR10._replace(image_counts=dict.fromkeys(cifar.CIFAR10.image_counts, 2))
    files = make_cifar_files(spec, "cifar-10-batches-bin")[0]
    write_files(files | {"cifar-10-batches-bin/data_batch_3.bin": bytes(3073)}, tmp_path)
    with pytest.raises(BigbatchError, match=r"data_batch_3\.bin has 1 images, expected 2"):
        cifar.load_cifar(spec, tmp_path, False)


@pytest.mark.parametrize("name", ["cifar-100-binary/test.bin", "cifar-100-python/test", "cifar-100-binary.tar.gz"])
def test_fuzzed_cifar(fuzz_file, tmp_path, name):
    files = make_cifar_files(cifar.CIFAR100, name.split("/")[0].removesuffix(".tar.gz"))[0]
    write_files(files, tmp_path) if "/" in name else write_archive(files, tmp_path / name)
    fuzz_file(tmp_path / name, lambda: cifar.load_cifar(cifar.CIFAR100, tmp_path, False))


def test_mnist1d_preserves_rng_state_and_recovers_from_truncated_cache(monkeypatch, assert_same_splits, tmp_path):
    monkeypatch.setattr(mnist1d.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(mnist1d, "TRAIN_SIZE", 80)
    monkeypatch.setattr(mnist1d, "TEST_SIZE", 20)
    rng_state = random.getstate(), np.random.get_state()[1].tolist()
    generated = mnist1d.load_mnist1d(tmp_path, False)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == rng_state
    assert (generated.train.data[0].shape, generated.test.size) == ((80, 40), 20)
    assert_same_splits(generated, mnist1d.load_mnist1d(tmp_path, False))
    [cache_path] = tmp_path.iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:500])
    assert_same_splits(generated, mnist1d.load_mnist1d(tmp_path, False))


def test_datasets_are_cached_and_subsets_are_seeded_and_nested(load_data, raw_dir):
    def load_labels(**options):
        return load_data("mnist", data_dir=str(raw_dir), **options).train.data[1].tolist()

    assert (
        load_data("mnist", data_dir=str(raw_dir), train_size=4).train
        is load_data("mnist", data_dir=str(raw_dir), train_size=4).train
    )
    assert set(load_labels(train_size=2)) < set(load_labels(train_size=4)) < set(load_labels(train_size=99))
    assert len({tuple(load_labels(train_size=3, data_seed=seed)) for seed in range(4)}) > 1


@pytest.mark.parametrize(
    ("name", "sizes", "mean"),
    [("mnist", (60_000, 10_000), [0.1307]), ("cifar10", (50_000, 10_000), [0.4914, 0.4822, 0.4465])],
)
def test_real_datasets_match_published_means(load_data, real_data_directory, name, sizes, mean):
    splits = load_data(name, data_dir=str(real_data_directory))
    assert (splits.train.size, splits.test.size) == sizes
    assert splits.train.data[0].mean((0, 2, 3)).tolist() == pytest.approx(mean, abs=1e-4)
