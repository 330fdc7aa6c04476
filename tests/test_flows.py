import pytest

from bq_lineage import names
from bq_lineage.flows import build_copy_columns, merge_flows
from bq_lineage.model import ColumnLineage, ColumnSource, Flow, Schema
from bq_lineage.sql.parsing.types import parse_field

TABLE_A, TABLE_B, OUTPUT_TABLE = (names.make_table_dataset("acme", "ds", name) for name in ("a", "b", "out"))


def test_merge_flows_returns_union_with_strongest_evidence():
    first = Flow(OUTPUT_TABLE, (TABLE_B,), "possible", (ColumnLineage("Id", (ColumnSource(TABLE_B, "k"),)),))
    second = Flow(OUTPUT_TABLE, (TABLE_A,), "job", (ColumnLineage("id", (ColumnSource(TABLE_A, "k"),)),))
    assert merge_flows([first, second]) == Flow(
        OUTPUT_TABLE,
        (TABLE_A, TABLE_B),
        "job",
        (ColumnLineage("Id", (ColumnSource(TABLE_A, "k"), ColumnSource(TABLE_B, "k"))),),
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (("DROP", "CREATE"), "OVERWRITE"),
        (("CREATE", None, "ALTER"), "CREATE"),
        (("CREATE", "DROP"), "DROP"),
        (("ALTER", "TRUNCATE", None), "TRUNCATE"),
        ((None, "OVERWRITE"), "OVERWRITE"),
    ],
)
def test_merge_flows_returns_net_change(changes, expected):
    assert merge_flows(Flow(OUTPUT_TABLE, lifecycle_change=change) for change in changes).lifecycle_change == expected


def test_merge_flows_ignores_change_with_possible_evidence():
    assert (
        merge_flows(
            [Flow(OUTPUT_TABLE), Flow(OUTPUT_TABLE, evidence="possible", lifecycle_change="DROP")]
        ).lifecycle_change
        is None
    )


def test_build_copy_columns_maps_each_leaf_to_same_source_path():
    schema = Schema((parse_field("s", "ARRAY<STRUCT<a INT64>>"), parse_field("n", "INT64")))
    assert build_copy_columns(TABLE_A, schema) == (
        ColumnLineage("s.a", (ColumnSource(TABLE_A, "s.a"),)),
        ColumnLineage("n", (ColumnSource(TABLE_A, "n"),)),
    )
