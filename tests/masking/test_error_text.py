"""Tests for `mask_error`.

Each file in errors/ has one message per line, worded as BigQuery and its clients do. HUSH and 7777 mark data values.
"""

from pathlib import Path

import pytest

from bq_lineage.masking.modes import mask_error

SQL = "SELECT a FROM ds.checked"


def read_messages(file_stem):
    lines = (Path(__file__).parent / "errors" / f"{file_stem}.txt").read_text(encoding="utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in lines]


@pytest.mark.parametrize(
    ("error", "sql"),
    [(error, sql) for error in read_messages("with_values") for sql in ("", SQL)]
    + [(error, SQL) for error in read_messages("raised_by_sql")],
)
def test_mask_error_masks_data_values(error, sql):
    masked = mask_error(error, sql=sql)
    assert "HUSH" not in masked
    assert "7777" not in masked
    assert sql or masked.startswith(error[:1])
    assert mask_error(masked, sql=sql) == masked


@pytest.mark.parametrize("error", read_messages("without_values"))
def test_mask_error_keeps_names_and_positions(error):
    assert mask_error(error) == mask_error(error, sql=SQL) == error


@pytest.mark.parametrize("error", read_messages("with_names"))
def test_mask_error_keeps_name_only_if_it_is_known(error):
    names = ("acme.ds.t", "amuont", "zip", "addr", "uid", "nick", "fare", "my_fn", "ds.f", "zoo.trips_2020_01")
    assert mask_error(error, names=names) == mask_error(error, sql=f"SELECT {', '.join(names)}") == error
    assert mask_error(error, names=()).count("?") > error.count("?")


@pytest.mark.parametrize("value", ["Ann Long", "long.ann", "ann.long", "short-ann", "Ann Page Long"])
def test_mask_error_masks_allowlisted_word_that_is_part_of_value(value):
    assert mask_error(f"No row for {value} in the file", sql=SQL) == "No row for ? in the file"


@pytest.mark.parametrize(
    "template",
    [
        "Query error: Invalid time zone: {} at [3:1]",
        "Bad int64 value: {}\n\nLocation: US\nJob ID: 6cf3fb2e-1234567\n",
        'Unable to parse; line_number: 2103925 column_name: "fare" value: {} File: gs://in/2026-01.csv',
        "Error: no plan for {} at UDF$1(STRING) line 7, columns 8-9",
    ],
)
def test_mask_error_keeps_text_after_value(template):
    assert mask_error(template.format("Ann Lee"), sql=SQL) == template.format("?")


def test_mask_error_keeps_only_words_present_in_masked_sql():
    sql = "SELECT ERROR(CONCAT('overdue invoice of ', name)) FROM t"
    assert mask_error("overdue invoice of Ann", "secrets", sql) == "overdue invoice of ?"
    assert mask_error("overdue invoice of Ann", "literals", sql) == "? of ?"
