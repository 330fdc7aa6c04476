import json

from bq_lineage import Tally, read_stored
from bq_lineage.model import Dataset, Schema, SchemaField
from tests.fakes.bigquery import build_table_reference
from tests.history import PROJECT, build_job, build_query_job, build_script_jobs, to_audit_entry
from tests.work import (
    build_events,
    get_column_sources,
    get_evidence,
    get_output_names,
    get_table_edges,
    get_unresolved_messages,
    replay_jobs,
)

TABLE_A, TABLE_B, TABLE_C, OUTPUT, OTHER_OUTPUT = (f"p.d.{name}" for name in ("a", "b", "c", "o", "other"))
TEMPORARY_TABLE = f"{PROJECT}._script{'0' * 40}.t"
QUERY_ERROR = ("invalidQuery", "It broke")


def build_insert_step(output, source):
    return f"INSERT {output} (x) SELECT x FROM {source}", "INSERT", [source], output


def test_input_is_view_and_not_its_base_tables(tmp_path):
    events = replay_jobs(
        tmp_path,
        build_query_job(
            "j", build_insert_step(OUTPUT, TABLE_A)[0], "INSERT", [TABLE_B, OUTPUT], OUTPUT, views=[TABLE_A], rows=7
        ),
    )
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}
    assert events[1]["outputs"][0]["outputFacets"]["outputStatistics"]["rowCount"] == 7


def test_cache_hit_without_listed_tables_gets_inputs_from_sql(tmp_path):
    events = replay_jobs(tmp_path, build_query_job("j", f"SELECT x FROM {TABLE_A}", "SELECT"), include_reads=True)
    assert [(event["inputs"][0]["name"], event["outputs"]) for event in events] == [(TABLE_A, []), (TABLE_A, [])]


def test_jobs_without_writes_are_counted_as_skipped(tmp_path):
    tally = Tally()
    jobs = [
        build_query_job("j", f"SELECT x FROM {TABLE_A}", "SELECT", [TABLE_A]),
        build_query_job("k", "SELECT 'a", "SELECT", error=QUERY_ERROR),
    ]
    assert replay_jobs(tmp_path, *jobs, tally=tally) == []
    assert tally.skipped.total() == 2


def test_legacy_sql_uses_statistics_without_own_destination(tmp_path):
    legacy_job = build_query_job(
        "j",
        "SELECT x FROM [p:d.a], [p:d.b]",
        "SELECT",
        [TABLE_A, TABLE_B, OUTPUT],
        OUTPUT,
        settings={"useLegacySql": True},
    )
    events = replay_jobs(tmp_path, legacy_job)
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}
    assert get_evidence(events[1]) == "job"


def test_truncated_sql_is_ignored_even_if_it_parses(tmp_path):
    entry = to_audit_entry(build_query_job("j", *build_insert_step(OUTPUT, "p.d.archive")))
    config = entry["protoPayload"]["metadata"]["jobChange"]["job"]["jobConfig"]["queryConfig"]
    config |= {"query": config["query"].removesuffix("rchive"), "queryTruncated": True}
    (tmp_path / "log.json").write_text(json.dumps(entry))
    assert get_table_edges(build_events(read_stored(tmp_path / "log.json"))) == {("p.d.archive", OUTPUT)}


def test_default_dataset_is_inferred_only_if_unambiguous(tmp_path):
    sql = f"INSERT {OUTPUT} (x) SELECT x FROM a"
    unambiguous_events = replay_jobs(
        tmp_path, build_query_job("j", sql, "INSERT", ["p.raw.a"], OUTPUT), record_format="row", location="US"
    )
    assert get_column_sources(unambiguous_events[1]) == {"x": {"p.raw.a.x"}}
    ambiguous_events = replay_jobs(
        tmp_path,
        build_query_job("j", sql, "INSERT", ["p.raw.a", "p.old.a"], OUTPUT),
        record_format="row",
        location="US",
    )
    assert get_table_edges(ambiguous_events) == {("p.raw.a", OUTPUT), ("p.old.a", OUTPUT)}
    assert not any(get_column_sources(ambiguous_events[1]).values())


def test_two_part_name_gets_project_from_listed_tables(tmp_path):
    events = replay_jobs(
        tmp_path,
        build_query_job("j", "INSERT d.o (x) SELECT x FROM d.a", "INSERT", [TABLE_A], OUTPUT),
        record_format="row",
    )
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}


def test_queries_with_same_fingerprint_keep_significant_literals(tmp_path):
    export = "EXPORT DATA OPTIONS (uri = 'gs://b/{}/*.csv') AS SELECT x FROM p.d.a"
    jobs = [build_query_job(name, export.format(name), "EXPORT_DATA", [TABLE_A]) for name in ("one", "two", "three")]
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, "one"), (TABLE_A, "two"), (TABLE_A, "three")}


def test_children_select_executed_branch_and_condition_remains_input(tmp_path):
    else_branch = f"{build_insert_step(OUTPUT, TABLE_B)[0]}; {build_insert_step(OTHER_OUTPUT, TABLE_B)[0]}"
    sql = (
        f"IF EXISTS (SELECT 1 FROM {TABLE_C}) THEN {build_insert_step(OUTPUT, TABLE_A)[0]}; ELSE {else_branch}; END IF"
    )
    parent, *children = build_script_jobs(
        "s", sql, [(f"EXISTS (SELECT 1 FROM {TABLE_C})", "SELECT", [TABLE_C]), build_insert_step(OUTPUT, TABLE_A)]
    )
    events_with_children, events_without_children = (
        replay_jobs(tmp_path, parent, *children),
        replay_jobs(tmp_path, parent),
    )
    assert get_table_edges(events_with_children) == {(TABLE_A, OUTPUT), (TABLE_C, OUTPUT)}
    assert get_table_edges(events_without_children) == {
        (TABLE_A, OUTPUT),
        (TABLE_B, OUTPUT),
        (TABLE_C, OUTPUT),
        (TABLE_B, OTHER_OUTPUT),
        (TABLE_C, OTHER_OUTPUT),
    }
    assert get_evidence(events_without_children[-1]) == "possible"
    assert events_with_children[0]["job"]["name"] == events_without_children[0]["job"]["name"]


def test_children_resolve_dynamic_sql_through_temporary_tables(tmp_path):
    steps = [
        (f"CREATE TEMP TABLE t AS SELECT x FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [TABLE_A], TEMPORARY_TABLE),
        build_insert_step(OUTPUT, "t"),
    ]
    steps[1] = (steps[1][0], "INSERT", [TEMPORARY_TABLE], OUTPUT)
    events = replay_jobs(tmp_path, *build_script_jobs("s", "EXECUTE IMMEDIATE @one; EXECUTE IMMEDIATE @two", steps))
    assert get_column_sources(events[1]) == {"x": {f"{TABLE_A}.x"}}


def test_unresolved_child_passes_statistics_through_temporary_tables(tmp_path):
    steps = [
        ("CREATE TEMP TABLE t AS SOME NEW SYNTAX", "CREATE_TABLE_AS_SELECT", [TABLE_A], TEMPORARY_TABLE),
        (build_insert_step(OUTPUT, "t")[0], "INSERT", [TEMPORARY_TABLE], OUTPUT),
    ]
    assert get_table_edges(
        replay_jobs(tmp_path, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps))
    ) == {(TABLE_A, OUTPUT)}


def test_variable_of_unknown_procedure_is_not_reported_as_column(tmp_path):
    step = (f"INSERT {OUTPUT} (x) SELECT its_argument FROM {TABLE_A}", "INSERT", [TABLE_A], OUTPUT)
    events = replay_jobs(tmp_path, *build_script_jobs("s", "CALL p.d.load(1)", [step]))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}
    assert get_column_sources(events[1]) == {}


def test_failed_script_reports_only_committed_writes(tmp_path):
    steps = [
        build_insert_step(OUTPUT, TABLE_A),
        ("BEGIN TRANSACTION", "BEGIN_TRANSACTION"),
        build_insert_step(OTHER_OUTPUT, TABLE_B),
        build_insert_step(TABLE_C, TABLE_B),
    ]
    events = replay_jobs(
        tmp_path, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps, error=QUERY_ERROR)
    )
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}
    assert events[1]["eventType"] == "FAIL"


def test_rolled_back_write_has_no_edge(tmp_path):
    begin, rollback = ("BEGIN TRANSACTION", "BEGIN_TRANSACTION"), ("ROLLBACK TRANSACTION", "ROLLBACK_TRANSACTION")
    steps = [begin, build_insert_step(OTHER_OUTPUT, TABLE_B), rollback, build_insert_step(OUTPUT, TABLE_A)]
    assert get_table_edges(
        replay_jobs(tmp_path, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps))
    ) == {(TABLE_A, OUTPUT)}


def test_failed_job_has_no_outputs_and_keeps_job_name(tmp_path):
    events = replay_jobs(
        tmp_path,
        build_query_job("good", *build_insert_step(OUTPUT, TABLE_A)),
        build_query_job("bad", *build_insert_step(OUTPUT, TABLE_A), error=QUERY_ERROR),
    )
    assert [event["eventType"] for event in events] == ["START", "COMPLETE", "START", "FAIL"]
    assert get_output_names(events[2:]) == set()
    assert len({event["job"]["name"] for event in events}) == 1


def test_copy_has_columns_of_its_source(tmp_path):
    copy = build_job(
        "j", "copy", {"sourceTable": build_table_reference(TABLE_A), "destinationTable": build_table_reference(OUTPUT)}
    )
    events = replay_jobs(tmp_path, copy, schemas={Dataset("bigquery", TABLE_A): Schema((SchemaField("x", "INT64"),))})
    assert get_column_sources(events[1]) == {"x": {f"{TABLE_A}.x"}}


def test_listed_shards_are_reported_as_wildcard_from_sql(tmp_path):
    sql = f"INSERT {OUTPUT} SOME NEW SYNTAX FROM `p.d.events_*`, {TABLE_A}"
    listed_tables = ["p.d.events_20260301", "p.d.events_20260302", TABLE_B]
    assert get_table_edges(
        replay_jobs(tmp_path, build_query_job("j", sql, "INSERT", listed_tables, OUTPUT, views=[TABLE_A]))
    ) == {
        ("p.d.events_*", OUTPUT),
        (TABLE_A, OUTPUT),
    }


def test_temporary_external_table_resolves_to_its_files(tmp_path):
    settings = {"tableDefinitions": {"t": {"sourceUris": ["gs://b/in/*.csv"]}}, "defaultDataset": {"datasetId": "d"}}
    for sql in (build_insert_step(OUTPUT, "t")[0], f"INSERT {OUTPUT} SOME NEW SYNTAX"):
        assert get_table_edges(
            replay_jobs(tmp_path, build_query_job("j", sql, "INSERT", [], OUTPUT, settings=settings))
        ) == {("in", OUTPUT)}


def test_load_with_truncated_lists_is_unresolved_unless_complete_record_exists(tmp_path):
    load = build_job(
        "j", "load", {"sourceUris": ["gs://b/one", "gs://b/two"], "destinationTable": build_table_reference(OUTPUT)}
    )
    entry = to_audit_entry(load)
    config = entry["protoPayload"]["metadata"]["jobChange"]["job"]["jobConfig"]["loadConfig"]
    config |= {"sourceUris": ["gs://b/one"], "sourceUrisTruncated": True}
    config |= {"schemaJson": '{"fields": [{"na', "schemaJsonTruncated": True}
    truncated_events = replay_jobs(tmp_path, entry)
    assert get_table_edges(truncated_events) == {("one", OUTPUT)}
    assert "lacks" in get_unresolved_messages(truncated_events[1])
    assert get_table_edges(replay_jobs(tmp_path, entry, load)) == {("one", OUTPUT), ("two", OUTPUT)}


def test_extract_without_files_still_reports_source_table(tmp_path):
    extract = build_job(
        "j", "extract", {"sourceTable": build_table_reference(TABLE_A), "destinationUris": ["gs://b/f"]}
    )
    _, final_event = replay_jobs(tmp_path, extract, record_format="row")
    assert [source["name"] for source in final_event["inputs"]] == [TABLE_A]
    assert "lacks" in get_unresolved_messages(final_event)


def test_comment_adds_no_edge_to_jobs_with_same_fingerprint(tmp_path):
    sql = f"INSERT {OUTPUT} SOME NEW SYNTAX FROM {TABLE_A} -- reads "
    jobs = [
        build_query_job(word, sql + word, "INSERT", [TABLE_B], OUTPUT, views=[TABLE_A]) for word in ("b", "nothing")
    ]
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, OUTPUT)}
