"""Tests that the size of an event is linear in the size of its SQL."""

import json

import pytest

from tests.command import run_cli


def join_items(template, column_count, separator=", "):
    return separator.join(template.format(index) for index in range(column_count))


def build_merge(count):
    return (
        f"MERGE d.o t USING d.u s ON t.id = s.id WHEN MATCHED AND ({join_items('t.c{0} != s.c{0}', count, ' OR ')}) "
        f"THEN UPDATE SET {join_items('c{0} = s.c{0}', count)}"
    )


def build_shared_condition(count):
    return (
        f"CREATE TABLE d.o AS SELECT {join_items('IF(changed, c{0}, NULL) AS c{0}', count)} "
        f"FROM (SELECT *, {join_items('c{0} > 0', count, ' OR ')} AS changed FROM d.u)"
    )


def build_named_window(count):
    return (
        f"CREATE TABLE d.o AS SELECT {join_items('LAG(c{0}) OVER w AS c{0}', count)} "
        f"FROM d.u WINDOW w AS (ORDER BY {join_items('k{0}', count)})"
    )


def build_sorted_struct(count):
    fields = join_items("c{0}", count)
    return f"CREATE TABLE d.o AS SELECT ARRAY_AGG(STRUCT({fields}) ORDER BY {fields})[OFFSET(0)].* FROM d.u"


def build_shared_operand(count):
    return (
        f"CREATE TABLE d.o AS SELECT {join_items('k{0} / total AS c{0}', count)} "
        f"FROM (SELECT *, {join_items('c{0}', count, ' + ')} AS total FROM d.u)"
    )


def build_final_event(tmp_path, sql):
    file = tmp_path / "wide.sql"
    file.write_text(sql)
    return run_cli("sql", file, "--project", "p", "--to", "-").stdout.splitlines()[-1]


@pytest.mark.parametrize(
    "build_sql", [build_merge, build_shared_condition, build_named_window, build_sorted_struct, build_shared_operand]
)
def test_sources_shared_by_all_columns_are_listed_once(tmp_path, build_sql):
    small_event, large_event = (build_final_event(tmp_path, build_sql(count)) for count in (150, 300))
    assert len(large_event) < 2.1 * len(small_event)
    lineage = json.loads(large_event)["outputs"][0]["facets"]["columnLineage"]
    assert len(lineage["dataset"]) >= 300
    assert {len(column["inputFields"]) for column in lineage["fields"].values()} == {1}


def test_direct_sources_that_are_listed_once_are_reported(tmp_path):
    event = json.loads(build_final_event(tmp_path, build_shared_operand(150)))
    assert event["outputs"][0]["facets"]["columnLineage"]["fields"]["c0"]["unresolved"]
    assert "too many column edges" in event["run"]["facets"]["extractionError"]["errors"][0]["errorMessage"]


def test_small_flow_keeps_indirect_sources_on_columns(tmp_path):
    lineage = json.loads(build_final_event(tmp_path, build_named_window(20)))["outputs"][0]["facets"]["columnLineage"]
    assert len(lineage["fields"]["c0"]["inputFields"]) == 21
