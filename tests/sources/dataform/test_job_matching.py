import json
import random
import uuid

import pytest

from bq_lineage.sources.bigquery.formats.job_resource import parse_finished_job
from bq_lineage.sources.bigquery.runs import build_job_run
from bq_lineage.sources.dataform.graph import read_graph
from bq_lineage.sources.dataform.job_matching.matcher import match_jobs_to_actions
from bq_lineage.tally import Tally
from tests.fakes.dataform_api import SHOP_GRAPH_PATH, load_shop_graph, make_hosted_labels, make_wrapper_script
from tests.fakes.dataform_files import FIXTURES_3_0
from tests.history import build_query_job

GRAPH = read_graph(SHOP_GRAPH_PATH)
STATEMENTS_BY_ACTION = {
    action["target"]["name"]: [task["statement"] for task in action.get("tasks", ())]
    for action in json.loads((FIXTURES_3_0 / "execution.json").read_text())["actions"]
}
COMPILED_ACTIONS = {
    action["target"]["name"]: (kind, action)
    for kind in ("tables", "operations", "assertions")
    for action in load_shop_graph()[kind]
}
INVOCATION_ID = "1772330400-0b2446e1-f2ad-4c45-a401-608a44357943"


def make_job(sql, offset_seconds=0, prefix="dataform-", **job_options):
    return build_query_job(
        f"{prefix}{uuid.uuid5(uuid.NAMESPACE_OID, f'{offset_seconds}{sql}')}",
        sql,
        "SCRIPT",
        start_offset_seconds=offset_seconds,
        **job_options,
    )


def make_cli_jobs(name, offset_seconds=0, **job_options):
    return [
        make_job(sql, offset_seconds + 6 * step, **job_options) for step, sql in enumerate(STATEMENTS_BY_ACTION[name])
    ]


def make_hosted_job(name, **changes):
    kind, action = COMPILED_ACTIONS[name]
    labels = make_hosted_labels(INVOCATION_ID, action["target"])
    return make_job(make_wrapper_script(kind, action | changes), prefix="dataform-gcp-", labels=labels)


def get_job_ids(jobs):
    return tuple(job["jobReference"]["jobId"] for job in jobs)


def match_jobs(jobs, graph=GRAPH, tally=None):
    return list(
        match_jobs_to_actions((build_job_run(parse_finished_job(job)) for job in jobs), graph, tally or Tally())
    )


def summarize_matches(runs):
    return sorted((run.action.target.name.rpartition(".")[2] if run.action else "", run.job_ids) for run in runs)


def build_graph(tmp_path, **action_lists):
    (tmp_path / "graph.json").write_text(json.dumps({**load_shop_graph(), **action_lists}))
    return read_graph(tmp_path / "graph.json")


def make_operation(name, *queries):
    return {"target": {"database": "p", "schema": "d", "name": name}, "queries": queries}


@pytest.mark.parametrize("seed", range(3))
def test_jobs_match_their_action_runs_in_any_input_order(seed):
    action_jobs = [
        (name, make_cli_jobs(name, offset_seconds))
        for name in STATEMENTS_BY_ACTION
        if STATEMENTS_BY_ACTION[name]
        for offset_seconds in (0, 8, 86_400)
    ]
    history = [job for _, jobs in action_jobs for job in jobs]
    random.Random(seed).shuffle(history)
    runs = match_jobs(history)
    assert summarize_matches(runs) == sorted((name, get_job_ids(jobs)) for name, jobs in action_jobs)
    assert {run.invocation.id for run in runs} == {None}


def test_jobs_with_different_prefixes_are_not_joined():
    slow = make_cli_jobs("orders_have_customers", 0, prefix="dataform-ci-", duration_seconds=1)
    quick = make_cli_jobs("orders_have_customers", 1, prefix="dataform-nightly-", duration_seconds=1)
    assert {run.job_ids for run in match_jobs(slow + quick)} == {get_job_ids(slow), get_job_ids(quick)}


def test_jobs_with_timestamps_truncated_to_seconds_are_joined():
    jobs = [make_job(sql, duration_seconds=0) for sql in STATEMENTS_BY_ACTION["customer_segments"]]
    assert [run.job_ids for run in match_jobs(reversed(jobs))] == [get_job_ids(jobs)]


def test_other_job_that_writes_action_target_is_not_matched(caplog):
    manual_job = make_job(STATEMENTS_BY_ACTION["stg_payments"][0], prefix="bquxjob_")
    assert summarize_matches(match_jobs([manual_job])) == [("", get_job_ids([manual_job]))]
    assert not caplog.text
    other_project = make_job("INSERT INTO `acme-analytics.shop.orders` (order_id) VALUES (1)")
    assert summarize_matches(match_jobs([other_project])) == [("", get_job_ids([other_project]))]
    assert "match no action" in caplog.text


def test_incremental_run_is_detected_from_job_sql():
    rebuilt = make_job(
        f"create or replace table `acme-analytics.shop.orders` as {COMPILED_ACTIONS['orders'][1]['query']}"
    )
    jobs = [rebuilt, *make_cli_jobs("orders"), *make_cli_jobs("stg_web_events"), *make_cli_jobs("customers")]
    assert [run.is_incremental for run in match_jobs(jobs)] == [False, True, True, None]


def test_failed_job_ends_its_operation():
    failed = make_job(STATEMENTS_BY_ACTION["customer_segments"][0], error=("accessDenied", "Access denied"))
    rerun = make_cli_jobs("customer_segments", 60)
    first, second = match_jobs([failed, *rerun])
    assert (first.status, first.error, first.job_ids) == ("FAIL", "Access denied", get_job_ids([failed]))
    assert len(first.statements) == 2
    assert (second.status, second.job_ids) == ("COMPLETE", get_job_ids(rerun))


def test_partially_exported_action_is_matched_only_with_its_last_job():
    tally = Tally()
    create, call = make_cli_jobs("customer_segments")
    view, count = make_cli_jobs("orders_have_customers")
    assert summarize_matches(match_jobs([create, view], tally=tally)) == [("", get_job_ids([create]))]
    assert tally.unfinished == 1
    assert summarize_matches(match_jobs([call, count])) == [
        ("customer_segments", get_job_ids([call])),
        ("orders_have_customers", get_job_ids([count])),
    ]


def test_jobs_one_day_apart_are_not_joined():
    view = make_cli_jobs("orders_have_customers")[0]
    count = make_cli_jobs("orders_have_customers", 86_400)[1]
    assert [run.job_ids for run in match_jobs([view, count])] == [get_job_ids([count])]


def test_query_shared_by_operations_is_matched_by_next_job(tmp_path):
    graph = build_graph(
        tmp_path,
        operations=[
            make_operation("a", "CALL d.lock()", "CALL d.a()"),
            make_operation("b", "CALL d.lock()", "CALL d.b()"),
            make_operation("c", "CALL d.twin()"),
            make_operation("d", "CALL d.twin()"),
        ],
    )
    texts = ("CALL d.lock()", "CALL d.b()", "CALL d.lock()", "CALL d.a()", "CALL d.twin()")
    jobs = [make_job(sql, 10 * index) for index, sql in enumerate(texts)]
    assert summarize_matches(match_jobs(jobs, graph)) == [
        ("", get_job_ids(jobs[4:])),
        ("a", get_job_ids(jobs[2:4])),
        ("b", get_job_ids(jobs[:2])),
    ]


def test_post_operation_that_creates_another_target_matches_its_own_action():
    two_table_job = make_job(
        STATEMENTS_BY_ACTION["stg_payments"][0]
        + ";\ncreate or replace table `acme-analytics.shop.customers` as SELECT 1"
    )
    assert summarize_matches(match_jobs([two_table_job])) == [("stg_payments", get_job_ids([two_table_job]))]


def test_job_without_sql_is_matched_only_if_it_created_target():
    table = "acme-analytics.shop.sessions"
    jobs = [
        build_query_job(f"dataform-{kind}", "", kind, writes=table) for kind in ("CREATE_TABLE_AS_SELECT", "UPDATE")
    ]
    assert summarize_matches(match_jobs(jobs)) == [("", get_job_ids(jobs[1:])), ("sessions", get_job_ids(jobs[:1]))]


def test_hosted_labels_identify_action_and_invocation():
    jobs = {name: make_hosted_job(name) for name in COMPILED_ACTIONS}
    runs = match_jobs(jobs.values())
    assert summarize_matches(runs) == sorted((name, get_job_ids([job])) for name, job in jobs.items())
    assert {run.invocation.id for run in runs} == {INVOCATION_ID}


def test_hosted_job_without_labels_has_no_invocation_id():
    unlabeled_job = make_hosted_job("orders")
    del unlabeled_job["configuration"]["labels"]
    [run] = match_jobs([unlabeled_job])
    assert (run.action.target.name, run.invocation.id) == ("acme-analytics.shop.orders", None)


def test_ambiguous_labels_are_resolved_by_sql(tmp_path):
    similar_operations = [make_operation("x" * 63 + suffix, f"CALL d.{suffix}()") for suffix in ("one", "two")]
    labels = make_hosted_labels(INVOCATION_ID, similar_operations[1]["target"])
    jobs = [
        make_job(sql, prefix="dataform-gcp-", labels=labels) for sql in ("BEGIN CALL d.two(); END;", "CALL d.old()")
    ]
    runs = match_jobs(jobs, build_graph(tmp_path, operations=similar_operations))
    assert summarize_matches(runs) == [("", get_job_ids(jobs[1:])), ("x" * 63 + "two", get_job_ids(jobs[:1]))]


def test_hosted_job_of_another_environment_is_not_matched():
    kind, action = COMPILED_ACTIONS["orders"]
    target = {**action["target"], "schema": "shop_dev"}
    other_job = make_job(
        make_wrapper_script(kind, {**action, "target": target}), labels=make_hosted_labels(INVOCATION_ID, target)
    )
    assert match_jobs([other_job])[0].action is None
