import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from bigbatch import BigbatchError

ROWS = [f"{1000 + 37.5 * row},{['Oslo', 'Zürich'][row % 2]},{['cat', 'dog', 'owl'][row % 3]}" for row in range(20)]
CLEAN_CSV = "\n".join(["size,town,animal", *ROWS, ""])


@pytest.fixture
def load_table(load_data, tmp_path):
    def load(content, **options):
        (tmp_path / "table.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_data(tmp_path / "table.csv", **{"label": "animal"} | options)

    return load


def test_encoding_uses_only_training_rows(load_table):
    splits = load_table("n,town,animal,split\n1,b,dog,train\n3,a,cat,Train\n100,c,dog,test\n2,a,cat,val\n")
    assert (splits.classes, list(splits.features)) == (("cat", "dog"), ["n", "town=a", "town=b"])
    assert [tensor.tolist() for tensor in splits.train.data] == [[[-1, 0, 1], [1, 1, 0]], [1, 0]]
    assert splits.test.data[0].tolist() == [[98, 0, 0]]
    assert splits.validation.data[0].tolist() == [[0, 1, 0]]


def test_test_split_is_seeded_and_disjoint(load_table):
    def load_sizes(**options):
        splits = load_table(CLEAN_CSV, standardize=False, **options)
        return [split.data[0][:, 0].tolist() for split in (splits.train, splits.test)]

    train, test = load_sizes()
    assert (len(test), sorted(train + test)) == (4, [1000 + 37.5 * row for row in range(20)])
    assert load_sizes() == [train, test] != load_sizes(data_seed=1)


def test_test_file_may_reorder_columns(load_table, tmp_path):
    (tmp_path / "test.csv").write_text("Animal;town;size\nowl;Oslo;7\n")
    splits = load_table(CLEAN_CSV, test_data=str(tmp_path / "test.csv"), standardize=False)
    assert (splits.train.size, splits.test.data[0].tolist(), splits.test.data[1].tolist()) == (20, [[7, 1, 0]], [2])


CSV_VARIANTS = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "grouped thousands": CLEAN_CSV.replace(",", ";").replace(".", ",").replace("\n1", "\n1."),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "blank rows": CLEAN_CSV.replace("owl\n", "owl\n\n,,\n  \n"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "title": "Animals, by town\n\n" + CLEAN_CSV,
    "trailing delimiters": CLEAN_CSV.replace("\n", ",\n"),
    "header case": CLEAN_CSV.replace("animal", "Animal"),
    "decomposed accents": CLEAN_CSV.replace("ü", "u\u0308", 2),
    "saved index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN_CSV.splitlines())),
    "identifier": "".join(f"{row or 'Id'},{line}\n" for row, line in enumerate(CLEAN_CSV.splitlines())),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_are_equivalent(load_table, assert_same_splits, variant):
    assert_same_splits(load_table(CSV_VARIANTS[variant]), load_table(CLEAN_CSV))


def test_parquet_matches_csv(load_data, load_table, assert_same_splits, fuzz_file, tmp_path):
    expected = load_table(CLEAN_CSV)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(tmp_path / "table.csv"), path := tmp_path / "table.parquet")
    assert_same_splits(load_data(path, label="animal"), expected)
    fuzz_file(path, lambda: load_data(path, label="animal"), iterations=60)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN_CSV.replace("\n1075.0", "\n\n"), {}, "line 5, column 'size': the value is missing"),
        (CLEAN_CSV.replace("1075.0", "NA"), {}, r"line 4, column 'size': the value is missing \(NA\)"),
        (CLEAN_CSV.replace("1075.0", "1O75"), {}, "line 4, column 'size': '1O75' is not"),
        (CLEAN_CSV.replace("1075.0", "1e99"), {}, "line 4.*float32"),
        (CLEAN_CSV.replace("\n1", "\n$1", 15), {}, "line 2.*not a plain number"),
        (CLEAN_CSV.replace("1075.0", "1,075.0"), {}, "line 4 has 4 cells"),
        (CLEAN_CSV.replace("1075.0", '"1075.0'), {}, "line 4.*quotation marks"),
        (CLEAN_CSV.replace("dog", "Cat", 1), {}, "line 3.*'Cat' differs from 'cat'"),
        (CLEAN_CSV.replace("town", "size"), {}, "two columns named 'size'"),
        (CLEAN_CSV.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN_CSV.encode("utf-16-le"), {}, "not UTF-8"),
        ("n;animal\n1,234;cat\n2,500;dog\n", {}, "line 2.*'1,234' could have a decimal mark"),
        ("n,animal\n1,cat\n2,cat\n", {}, "has 1 class"),
        ("n,answer\n1,y\n2,n\n3,y\n", {"label": None}, "add label"),
        ("size,animal\n", {}, "no rows"),
        ("", {}, "is empty"),
        ("name,animal\n" + "".join(f"animal {row},{row % 2}\n" for row in range(30)), {}, "'name' has 24 distinct"),
        (CLEAN_CSV, {"label": "animl"}, "Did you mean 'animal'"),
        (CLEAN_CSV, {"ignore": ["twon"]}, "Did you mean 'town'"),
        (CLEAN_CSV, {"kind": "regression"}, "contains text"),
        (CLEAN_CSV, {"context": 8}, "context does not apply"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_table_raises(load_table, content, options, message):
    with pytest.raises(BigbatchError, match=message):
        load_table(content, **options)


def test_options_suggested_by_errors(load_table):
    with_missing = CLEAN_CSV.replace("1075.0", "")
    assert "Dropped 1 rows" in load_table(with_missing, drop_missing=True).note
    assert list(load_table(with_missing, ignore=["size"]).features) == ["town=Oslo", "town=Zürich"]
    assert "town=NA" in load_table(CLEAN_CSV.replace("Oslo", "NA"), categorical=["town"]).features
    for decimal, value in (",", 1.25), (".", 1250):
        splits = load_table("n;animal\n1,250;cat\n1,250;dog\n", decimal=decimal, standardize=False)
        assert splits.train.data[0].item() == value


def make_csv(labels):
    return "n,animal\n" + "".join(f"{row},{label}\n" for row, label in enumerate(labels))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [([-1, 1] * 5, ("-1", "1")), ([2.0, 10.0] * 5, ("2", "10")), ([0.5, 1.5] * 5, ()), (range(100, 900, 10), ())],
)
def test_kind_is_inferred_from_labels(load_table, labels, classes):
    splits = load_table(make_csv(labels))
    assert (splits.kind, splits.classes) == ("classification" if classes else "regression", classes)


def test_ambiguous_integer_labels_require_kind(load_table):
    content = make_csv(list(range(30)) * 3)
    with pytest.raises(BigbatchError, match="could be classes or regression targets"):
        load_table(content)
    assert len(load_table(content, kind="classification").classes) == 30
    splits = load_table(content, kind="regression")
    y, (mean, scale) = splits.train.data[1], splits.units
    assert (y.mean().item(), y.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)
    rows = torch.round(splits.train.data[0][:, 0] * splits.features["n"][1] + splits.features["n"][0])
    np.testing.assert_allclose(y * scale + mean, rows % 30, atol=1e-4)


def test_fuzzed_csv(load_data, load_table, fuzz_file, tmp_path):
    load_table(CSV_VARIANTS["quotes"])
    fuzz_file(tmp_path / "table.csv", lambda: load_data(tmp_path / "table.csv", label="animal"), iterations=300)
