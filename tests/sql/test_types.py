import pytest

from bq_lineage.model import SchemaField
from bq_lineage.sql.parsing.types import parse_field


@pytest.mark.parametrize(
    ("data_type", "expected"),
    [
        ("integer", SchemaField("x", "INT64")),
        ("NUMERIC(10, 2)", SchemaField("x", "NUMERIC")),
        ("STRING COLLATE 'und:ci'", SchemaField("x", "STRING")),
        ("RANGE<DATE>", SchemaField("x", "RANGE")),
        (
            "ARRAY<STRUCT<date DATE NOT NULL, `from` ARRAY<BYTES(4)>>>",
            SchemaField(
                "x", "STRUCT", (SchemaField("date", "DATE"), SchemaField("from", "BYTES", repeated=True)), repeated=True
            ),
        ),
    ],
)
def test_parse_field_accepts_information_schema_types(data_type, expected):
    assert parse_field("x", data_type) == expected


@pytest.mark.parametrize(
    "data_type", ["", "ARRAY", "ARRAY<INT64", "STRUCT<a INT64,>", "INT64 INT64", "'", "ARRAY<" * 9999]
)
def test_parse_field_raises_on_malformed_type(data_type):
    with pytest.raises(ValueError, match="the type of x"):
        parse_field("x", data_type)
