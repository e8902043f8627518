"""Units, decimal marks, missing values and row IDs give the same result as a clean table, or an error."""

import pyarrow as pa
import pyarrow.parquet
import pytest

from bigbatch import BigbatchError

ROW_COUNT = 60
VALUES = [500 + 41 * (row * 7 % ROW_COUNT) for row in range(ROW_COUNT)]
LABELS = ["ab"[row >= ROW_COUNT // 2] for row in range(ROW_COUNT)]


@pytest.fixture
def write_table(tmp_path):
    def write(columns, delimiter=";", name="table.csv"):
        columns = columns | {"label": columns.get("label", LABELS)}
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / name).write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.fixture
def load_columns(load_data, write_table):
    return lambda columns, delimiter=";", **options: load_data(
        write_table(columns, delimiter), standardize=False, **options
    )


@pytest.mark.parametrize("template", ["{} kg", "{}km/h", "{} m²", "{} m2", "{}°C", "{}%", "${}", "R$ {}", "{} EUR"])
def test_shared_unit_is_removed(load_columns, assert_same_splits, template):
    splits = load_columns({"x": map(template.format, VALUES)})
    assert_same_splits(splits, load_columns({"x": VALUES}))
    assert "Read 'x' as numbers in" in splits.note


def test_unit_with_sign_and_grouping(load_columns, assert_same_splits):
    expected = load_columns({"x": [-value - 0.5 for value in VALUES]})
    assert_same_splits(load_columns({"x": [f"-${value:,}.5" for value in VALUES]}), expected)
    assert_same_splits(load_columns({"x": [f"-{value:,}".replace(",", ".") + ",5 €" for value in VALUES]}), expected)


@pytest.mark.parametrize(
    "values",
    [
        [f"{value} {'kg' if value % 2 else 'lb'}" for value in VALUES],
        [f"EUR {value}" for value in VALUES],
        [value if row % 4 == 0 else "not asked" for row, value in enumerate(VALUES)],
        [f"{value:,}".replace(",", ".") for value in VALUES],
    ],
    ids=["mixed units", "currency code", "mostly text", "thousands"],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_ambiguous_numbers_raise(load_columns, values, delimiter):
    with pytest.raises(BigbatchError, match="column 'x'"):
        load_columns({"x": values, "other": [0.5] * ROW_COUNT}, delimiter)


@pytest.mark.parametrize(
    "names", [("1st", "2nd", "3rd"), ("A11", "A12", "A14"), ("+", "-", "++"), ("None", "Low", "Hi")]
)
def test_categories_stay_categories(load_columns, names):
    assert set(load_columns({"x": names * 20}).features) == {f"x={name}" for name in names}


def test_exponent_is_not_a_unit(load_columns):
    assert load_columns({"x": ["1.5e3"] * ROW_COUNT}).train.data[0][0].item() == 1500


@pytest.mark.parametrize("spelling", ["New York.", "New  York", "new york", "\uff2eew York"])
def test_second_spelling_raises_in_either_file(load_columns, write_table, spelling):
    clean, respelled = {"x": ["New York", "Oslo"] * 30}, {"x": [spelling, "Oslo"] * 30}
    with pytest.raises(BigbatchError, match="differs from 'New York'"):
        load_columns({"x": ["New York", spelling] * 30})
    with pytest.raises(BigbatchError, match=r"test\.csv, line 2.*differs from 'New York'"):
        load_columns(clean, test_data=write_table(respelled, name="test.csv"))


def test_class_names_keep_their_suffix(load_columns):
    assert load_columns({"x": VALUES, "label": ["3G", "4G"] * 30}).classes == ("3G", "4G")


def test_three_decimals_in_a_comma_separated_file(load_columns, assert_same_splits):
    actual = load_columns({"x": [f"{1 + value / 1000:.3f}" for value in VALUES]}, ",")
    assert_same_splits(actual, load_columns({"x": [f"{1 + value / 1000:.4f}" for value in VALUES]}))


def test_test_file_has_its_own_decimal_mark_and_the_same_unit(load_columns, write_table):
    def load_test_value(train_value, test_value):
        test_data = write_table({"x": [test_value] * ROW_COUNT}, "\t", "test.csv")
        return load_columns({"x": [train_value] * ROW_COUNT}, test_data=test_data).test.data[0][0].item()

    assert load_test_value("0.5", "1,25") == load_test_value("0,5 kg", "1.25 kg") == 1.25
    for values in ("0.5", "1,250"), ("0,5", "1.250"), ("0.5 kg", "1.25 lb"):
        with pytest.raises(BigbatchError, match="column 'x'"):
            load_test_value(*values)


def test_decimal_option_does_not_apply_to_parquet_floats(load_data, tmp_path):
    table = pa.table({"typed": [1.125] * ROW_COUNT, "text": ["1.125"] * ROW_COUNT, "label": LABELS})
    pyarrow.parquet.write_table(table, path := tmp_path / "table.parquet")
    assert load_data(path, decimal=",", standardize=False).train.data[0][0].tolist() == [1.125, 1125]


@pytest.mark.parametrize(
    ("column", "marker"),
    [("x", marker) for marker in ("-", "--", "\u2014", ".", "None", "n.a.", "Missing", "-nan", "#DIV/0!", "\\N")]
    + [("label", marker) for marker in ("<NA>", "-", "#NA")],
)
def test_missing_markers(load_columns, assert_same_splits, column, marker):
    clean = {"x": VALUES, "label": LABELS}
    marked = clean | {column: [marker if row % 3 else value for row, value in enumerate(clean[column])]}
    expected = load_columns({name: values[::3] for name, values in clean.items()})
    assert_same_splits(load_columns(marked, drop_missing=True), expected)
    with pytest.raises(BigbatchError, match=f"line 3, column '{column}': the value is missing"):
        load_columns(marked)


@pytest.mark.parametrize("name", ["Unnamed: 0.2", "...1", "row.names", "Row", "Sr. No.", "PassengerId", "user_id", "#"])
def test_named_row_ids_are_not_features(load_columns, name):
    assert list(load_columns({name: VALUES[::-1], "x": VALUES}).features) == ["x"]


def test_row_numbers_are_dropped_only_where_they_encode_the_class(load_columns):
    columns = {"day": range(1, ROW_COUNT + 1), "x": VALUES}
    assert "Ignored the ID column 'day'" in load_columns(columns).note
    assert list(load_columns(columns | {"label": "ab" * 30}).features) == ["day", "x"]


def test_measurements_with_id_like_names_are_features(load_columns):
    columns = {"NO": [value / 7 for value in VALUES], "row": [1, 2, 3] * 20, "acid": VALUES}
    assert list(load_columns(columns).features) == list(columns)


@pytest.mark.parametrize("delimiter", ",\t")
def test_header_without_a_cell_for_row_names(load_data, load_columns, assert_same_splits, tmp_path, delimiter):
    rows = [("x", "label"), *zip(range(1, ROW_COUNT + 1), VALUES, LABELS, strict=True)]
    (path := tmp_path / "r.csv").write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    assert_same_splits(load_data(path, standardize=False), load_columns({"x": VALUES}))


def test_unquoted_decimal_commas_are_not_row_names(load_columns):
    with pytest.raises(BigbatchError, match="line 2 has 3 cells"):
        load_columns({"x": [f"{value},5" for value in VALUES]}, ",")


def test_split_column_may_have_another_name(load_columns):
    splits = load_columns({"x": VALUES, "subset": ["train", "train", "eval"] * 20})
    assert (list(splits.features), splits.test.data[0].flatten().tolist()) == (["x"], VALUES[2::3])
    assert "vehicle=train" in load_columns({"vehicle": ["train", "bus"] * 30}).features
