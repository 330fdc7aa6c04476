"""Test that a job's record decides how the table names in its SQL are qualified and spelled."""

import pytest

from tests.analysis.test_jobs import OUTPUT, TABLE_A
from tests.history import PROJECT, build_query_job, build_script_jobs
from tests.work import get_column_sources, get_table_edges, replay_jobs

OTHER_PROJECT_DEFAULT = {"defaultDataset": {"projectId": "data", "datasetId": "raw"}}


@pytest.mark.parametrize("record_format", ["resource", "row", "audit"])
@pytest.mark.parametrize("output", [f"{PROJECT}.mart.o", "data.mart.o"])
def test_two_part_name_gets_listed_project(tmp_path, record_format, output):
    sql = "INSERT mart.o (x) SELECT x FROM s"
    job = build_query_job("j", sql, "INSERT", ["data.raw.s", output], output, settings=OTHER_PROJECT_DEFAULT)
    _, event = replay_jobs(tmp_path, job, record_format=record_format)
    assert get_table_edges([event]) == {("data.raw.s", output)}
    assert get_column_sources(event) == {"x": {"data.raw.s.x"}}


def test_fully_qualified_view_is_not_replaced_by_base_table_with_same_name(tmp_path):
    job = build_query_job("j", f"INSERT {OUTPUT} (x) SELECT x FROM shared.d.a", "INSERT", [f"{PROJECT}.d.a"], OUTPUT)
    assert get_table_edges(replay_jobs(tmp_path, job)) == {("shared.d.a", OUTPUT)}


def test_script_uses_one_spelling_for_each_table(tmp_path):
    steps = [
        ("CREATE TABLE p.D.O AS SELECT x FROM p.D.A", "CREATE_TABLE_AS_SELECT", [TABLE_A], OUTPUT),
        ("INSERT p.d.O SELECT y FROM p.d.A", "INSERT", [TABLE_A], OUTPUT),
    ]
    _, event = replay_jobs(tmp_path, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps))
    assert get_table_edges([event]) == {(TABLE_A, OUTPUT)}
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x", f"{TABLE_A}.y"}}


def test_tables_that_differ_only_in_case_stay_distinct(tmp_path):
    sql = f"INSERT {OUTPUT} (x) SELECT x FROM p.d.a UNION ALL SELECT x FROM p.d.A"
    events = replay_jobs(tmp_path, build_query_job("j", sql, "INSERT", [TABLE_A, "p.d.A"], OUTPUT))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), ("p.d.A", OUTPUT)}


def test_wildcard_gets_spelling_of_its_shards(tmp_path):
    sql = f"INSERT {OUTPUT} (x) SELECT x FROM `p.D.EVENTS_*`"
    events = replay_jobs(tmp_path, build_query_job("j", sql, "INSERT", ["p.d.events_1", "p.d.events_2"], OUTPUT))
    assert get_table_edges(events) == {("p.d.events_*", OUTPUT)}


def test_unqualified_name_gets_listed_spelling_without_default_dataset(tmp_path):
    job = build_query_job("j", "INSERT O (x) SELECT x FROM A", "INSERT", [TABLE_A], OUTPUT)
    assert get_column_sources(replay_jobs(tmp_path, job, record_format="row")[1]) == {"x": {f"{TABLE_A}.x"}}
