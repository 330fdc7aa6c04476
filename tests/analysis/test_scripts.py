"""Test how a script's child jobs are combined with its SQL."""

import pytest

from tests.analysis.test_jobs import (
    OTHER_OUTPUT,
    OUTPUT,
    QUERY_ERROR,
    TABLE_A,
    TABLE_B,
    TABLE_C,
    TEMPORARY_TABLE,
    build_insert_step,
)
from tests.history import build_query_job, build_script_jobs
from tests.work import (
    get_column_sources,
    get_evidence,
    get_output_names,
    get_table_edges,
    get_unresolved_messages,
    replay_jobs,
)

BEGIN, COMMIT, ROLLBACK = ((f"{word} TRANSACTION", f"{word}_TRANSACTION") for word in ("BEGIN", "COMMIT", "ROLLBACK"))
DYNAMIC_SQL = "EXECUTE IMMEDIATE @statement"


def join_step_sql(*steps):
    return ";\n".join(step[0] for step in steps)


def mark_skipped(job):
    job["statistics"]["query"]["ddlOperationPerformed"] = "SKIP"
    return job


def test_skipped_create_has_no_edge(tmp_path):
    create = f"CREATE TABLE IF NOT EXISTS {OUTPUT} AS SELECT x FROM {TABLE_B}", "CREATE_TABLE_AS_SELECT", [], OUTPUT
    assert replay_jobs(tmp_path, mark_skipped(build_query_job("j", *create))) == []
    parent, first, second = build_script_jobs(
        "s", join_step_sql(create, build_insert_step(OUTPUT, TABLE_A)), [create, build_insert_step(OUTPUT, TABLE_A)]
    )
    assert get_table_edges(replay_jobs(tmp_path, parent, mark_skipped(first), second)) == {(TABLE_A, OUTPUT)}


def test_skipped_create_provides_columns_and_no_lifecycle_change(tmp_path):
    steps = [(f"CREATE TABLE IF NOT EXISTS {OUTPUT} (y INT64)", "CREATE_TABLE", [], OUTPUT)]
    steps.append((f"INSERT {OUTPUT} SELECT x FROM {TABLE_A}", "INSERT", [TABLE_A], OUTPUT))
    parent, first, second = build_script_jobs("s", join_step_sql(*steps), steps)
    _, final_event = replay_jobs(tmp_path, parent, mark_skipped(first), second)
    assert get_column_sources(final_event) == {"y": {f"{TABLE_A}.x"}}
    assert "lifecycleStateChange" not in final_event["outputs"][0]["facets"]


def test_condition_table_adds_no_column_from_unexecuted_branch(tmp_path):
    condition = f"EXISTS (SELECT 1 FROM {TABLE_B} WHERE x > 0)"
    sql = (
        f"IF {condition} THEN {build_insert_step(OUTPUT, TABLE_B)[0]}; "
        f"ELSE {build_insert_step(OUTPUT, TABLE_A)[0]}; END IF"
    )
    events = replay_jobs(
        tmp_path, *build_script_jobs("s", sql, [(condition, "SELECT", [TABLE_B]), build_insert_step(OUTPUT, TABLE_A)])
    )
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}
    assert get_column_sources(events[1]) == {"x": {f"{TABLE_A}.x"}}


def test_read_after_write_is_not_an_input(tmp_path):
    count = f"SELECT COUNT(*) FROM {TABLE_B}"
    sql = (
        f"IF @full THEN {build_insert_step(OUTPUT, TABLE_B)[0]}; "
        f"ELSE {build_insert_step(OUTPUT, TABLE_A)[0]}; END IF; {count}"
    )
    assert get_table_edges(
        replay_jobs(
            tmp_path, *build_script_jobs("s", sql, [build_insert_step(OUTPUT, TABLE_A), (count, "SELECT", [TABLE_B])])
        )
    ) == {(TABLE_A, OUTPUT)}


def test_variable_propagates_source_through_temporary_table_into_branch(tmp_path):
    create_step = (
        f"CREATE TEMP TABLE t AS SELECT x FROM {TABLE_A}",
        "CREATE_TABLE_AS_SELECT",
        [TABLE_A],
        TEMPORARY_TABLE,
    )
    write_step = f"INSERT {OUTPUT} (x) VALUES (v)", "INSERT", [], OUTPUT
    sql = f"DECLARE v INT64; {create_step[0]}; SET v = (SELECT MAX(x) FROM t); IF @go THEN {write_step[0]}; END IF"
    events = replay_jobs(
        tmp_path,
        *build_script_jobs("s", sql, [create_step, ("SELECT MAX(x) FROM t", "SELECT", [TEMPORARY_TABLE]), write_step]),
    )
    assert get_column_sources(events[1]) == {"x": {f"{TABLE_A}.x"}}


def test_table_read_by_temporary_function_remains_input_in_branch(tmp_path):
    write_step = f"INSERT {OUTPUT} (x) SELECT f(x) FROM {TABLE_A}", "INSERT", [TABLE_A, TABLE_B], OUTPUT
    sql = (
        f"CREATE TEMP FUNCTION f(n INT64) AS ((SELECT MAX(y) + n FROM {TABLE_B})); IF @go THEN {write_step[0]}; END IF"
    )
    assert get_table_edges(replay_jobs(tmp_path, *build_script_jobs("s", sql, [write_step]))) == {
        (TABLE_A, OUTPUT),
        (TABLE_B, OUTPUT),
    }


def test_unknown_function_does_not_remove_columns_in_branch(tmp_path):
    write_step = f"INSERT {OUTPUT} (x) SELECT p.lib.clean(x) FROM {TABLE_A}", "INSERT", [TABLE_A], OUTPUT
    events = replay_jobs(tmp_path, *build_script_jobs("s", f"IF @go THEN {write_step[0]}; END IF", [write_step]))
    assert get_column_sources(events[1]) == {"x": {f"{TABLE_A}.x"}}


def test_two_part_names_get_project_from_tables_listed_by_children(tmp_path):
    step = "INSERT d.o (x) SELECT x FROM d.a", "INSERT", [TABLE_A], OUTPUT
    assert get_table_edges(
        replay_jobs(tmp_path, *build_script_jobs("s", join_step_sql(step, step), [step, step]), record_format="row")
    ) == {(TABLE_A, OUTPUT)}


@pytest.mark.parametrize("setting", ["@@dataset_id = @name", "@@dataset_project_id = @name"])
def test_configured_default_dataset_is_ignored_if_script_changes_it(tmp_path, setting):
    names = ("o", "a") if "project" not in setting else ("d.o", "d.a")
    steps = [(build_insert_step(*names)[0], "INSERT", [f"{project}.d.a"], f"{project}.d.o") for project in ("p", "q")]
    sql = f"{steps[0][0]}; SET {setting}; {steps[1][0]}"
    jobs = build_script_jobs("s", sql, steps, settings={"defaultDataset": {"projectId": "p", "datasetId": "d"}})
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, OUTPUT), ("q.d.a", "q.d.o")}


def test_unresolved_child_keeps_sources_of_resolved_temporary_table(tmp_path):
    steps = [(f"CREATE TEMP TABLE t AS SELECT x FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [TABLE_A], TEMPORARY_TABLE)]
    steps.append((f"INSERT {OUTPUT} SOME NEW SYNTAX", "INSERT", [TEMPORARY_TABLE], OUTPUT))
    assert get_table_edges(replay_jobs(tmp_path, *build_script_jobs("s", DYNAMIC_SQL, steps))) == {(TABLE_A, OUTPUT)}


def test_temporary_table_of_missing_child_is_not_resolved_in_default_dataset(tmp_path):
    steps = [("CREATE TEMP TABLE t AS SELECT 1 AS x", "CREATE_TABLE_AS_SELECT", [], TEMPORARY_TABLE)]
    steps.append((build_insert_step(OUTPUT, "t")[0], "INSERT", [TEMPORARY_TABLE], OUTPUT))
    parent, _, last = build_script_jobs("s", "CALL d.load()", steps, settings={"defaultDataset": {"datasetId": "d"}})
    events = replay_jobs(tmp_path, parent, last)
    assert (get_table_edges(events), get_output_names(events)) == (set(), {OUTPUT})
    assert "not in the input" in get_unresolved_messages(events[1])


@pytest.mark.parametrize("record_format", ["resource", "row"])
def test_missing_child_does_not_remove_edges_that_sql_guarantees(tmp_path, record_format):
    steps = [build_insert_step(OUTPUT, TABLE_A), build_insert_step(OUTPUT, TABLE_B)]
    parent, first, _ = build_script_jobs("s", f"{join_step_sql(*steps)}; {DYNAMIC_SQL}", steps)
    events = replay_jobs(tmp_path, parent, first, record_format=record_format)
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}
    assert get_evidence(events[1]) == "sql"


def test_children_beyond_script_size_limit_keep_every_edge(tmp_path):
    steps = [
        (f"{build_insert_step(OUTPUT, source)[0]} /* {'.' * 900_000} */", "INSERT", [source], OUTPUT)
        for source in (TABLE_A, TABLE_B, TABLE_C)
    ]
    assert get_table_edges(replay_jobs(tmp_path, *build_script_jobs("s", DYNAMIC_SQL, steps))) == {
        (TABLE_A, OUTPUT),
        (TABLE_B, OUTPUT),
        (TABLE_C, OUTPUT),
    }


def test_transaction_begun_in_nested_script_can_be_rolled_back(tmp_path):
    parent, inner, *other_children = build_script_jobs(
        "s", DYNAMIC_SQL, [("CALL d.begin()", "SCRIPT"), ROLLBACK, build_insert_step(OUTPUT, TABLE_A)]
    )
    _, *nested = build_script_jobs(
        inner["jobReference"]["jobId"], "", [BEGIN, build_insert_step(OTHER_OUTPUT, TABLE_B)]
    )
    assert get_table_edges(replay_jobs(tmp_path, parent, inner, *nested, *other_children)) == {(TABLE_A, OUTPUT)}


def test_failed_commit_with_exception_handler_writes_nothing(tmp_path):
    steps = [BEGIN, build_insert_step(OTHER_OUTPUT, TABLE_B), COMMIT]
    sql = f"BEGIN {join_step_sql(*steps)}; EXCEPTION WHEN ERROR THEN {build_insert_step(OUTPUT, TABLE_A)[0]}; END"
    jobs = build_script_jobs("s", sql, [*steps, build_insert_step(OUTPUT, TABLE_A)])
    jobs[3]["status"]["errorResult"] = dict(zip(("reason", "message"), QUERY_ERROR, strict=True))
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, OUTPUT)}


def test_row_counts_are_summed_only_if_every_write_has_one(tmp_path):
    def get_output_facets(*counts):
        steps = [
            (f"DELETE {OUTPUT} WHERE true", "DELETE", [], OUTPUT),
            build_insert_step(OUTPUT, TABLE_A),
            build_insert_step(OUTPUT, TABLE_B),
        ]
        parent, *children = build_script_jobs("s", join_step_sql(*steps), steps)
        for child, count in zip(children, counts, strict=True):
            child["statistics"]["query"]["numDmlAffectedRows"] = count
        return replay_jobs(tmp_path, parent, *children)[1]["outputs"][0].get("outputFacets")

    assert get_output_facets(100, 3, 4)["outputStatistics"]["rowCount"] == 7
    assert get_output_facets(100, 3, None) is None
