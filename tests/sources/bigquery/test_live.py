import copy
from datetime import timedelta

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.sources.bigquery.client import BigQueryClient
from bq_lineage.sources.bigquery.live import fetch_live_runs
from bq_lineage.sources.bigquery.stored import read_stored_runs
from bq_lineage.tally import Tally
from tests.fakes.bigquery import CALLER, FakeBigQuery, build_api_disabled_response, build_error_response
from tests.history import HISTORY, LEDGER, PROJECT, START_TIME, build_query_job, build_script_jobs, write_jobs

BEFORE_START = START_TIME - timedelta(minutes=1)
DELETE_STEP = ("DELETE d.t WHERE true", "DELETE", [], "p.d.t")


@pytest.fixture
def server(monkeypatch):
    with FakeBigQuery(page_size=3) as server:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", server.url)
        server.add_jobs(*HISTORY)
        yield server
    assert {request.method for request in server.requests} <= {"GET"}, "a call could have been billed"


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def fetch_runs(server, tally):
    def fetch_runs(*ids, since=None, is_in_shard=None, project=PROJECT, location=None, **options):
        runs = list(
            fetch_live_runs(
                BigQueryClient(project, location, **options), ids, since=since, is_in_shard=is_in_shard, tally=tally
            )
        )
        return sorted(runs, key=lambda run: run.start_time)

    return fetch_runs


def get_job_ids(runs):
    return [run.job_ids[0] for run in runs]


def copy_with_reference(resource, **reference):
    resource = copy.deepcopy(resource)
    resource["jobReference"] |= reference
    return resource


def test_listed_jobs_equal_replayed_jobs(fetch_runs, tally, tmp_path):
    stored_runs = read_stored_runs(
        [write_jobs(tmp_path / "a.json")], project=None, location=None, is_in_shard=None, tally=Tally()
    )
    assert fetch_runs(since=BEFORE_START) == sorted(stored_runs, key=lambda run: run.start_time)
    assert (tally.unfinished, tally.refused) == (1, 0)


def test_since_filters_by_end_time_and_includes_long_jobs(fetch_runs, server):
    day_seconds = 24 * 3600
    server.add_jobs(
        build_query_job(
            "long", *DELETE_STEP, start_offset_seconds=-2 * day_seconds, duration_seconds=2 * day_seconds + 900
        ),
        build_query_job("old", *DELETE_STEP, start_offset_seconds=-day_seconds),
    )
    server.add_jobs(*build_script_jobs("long_script", "...", [DELETE_STEP] * 7, start_offset_seconds=830))
    runs = fetch_runs(since=START_TIME + timedelta(seconds=840))
    assert [(run.job_ids[0], run.statements, len(run.jobs[0].children)) for run in runs] == [
        ("long", (DELETE_STEP[0],), 0),
        ("long_script", ("...",), 7),
    ]


@pytest.mark.parametrize("offset_milliseconds", [-1, 0, 1])
def test_job_created_at_window_boundary_is_returned_once(fetch_runs, offset_milliseconds):
    since = START_TIME - timedelta(milliseconds=120 + offset_milliseconds)
    assert get_job_ids(fetch_runs(since=since)).count("load_rates") == 1


def test_redacted_jobs_error_names_missing_role(fetch_runs, server, tally, caplog):
    server.list_all = False
    server.add_jobs(build_query_job("mine", *DELETE_STEP) | {"user_email": CALLER})
    assert get_job_ids(fetch_runs(since=START_TIME + timedelta(seconds=1))) == ["mine"]
    assert tally.refused == 1
    assert "BigQuery redacted 11 of other users' jobs" in caplog.text
    assert "roles/bigquery.resourceViewer" in caplog.text


@pytest.mark.parametrize(
    ("text", "project", "location"),
    [
        ("elsewhere:asia-east1.j-1", None, None),
        (" elsewhere.asia-east1.j-1\n", None, None),
        ("elsewhere:j-1", None, "asia-east1"),
        ("projects/elsewhere/jobs/j-1", None, "asia-east1"),
        ("asia-east1.j-1", "elsewhere", "US"),
        ("j-1", "elsewhere", "asia-east1"),
        ("example.com:scoped:asia-east1.j-1", None, None),
    ],
)
def test_each_job_id_syntax_is_accepted(fetch_runs, server, text, project, location):
    job_project = "example.com:scoped" if "scoped" in text else "elsewhere"
    server.add_jobs(
        copy_with_reference(build_query_job("j-1", *DELETE_STEP), projectId=job_project, location="asia-east1")
    )
    assert get_job_ids(fetch_runs(text, project=project, location=location)) == ["j-1"]


def test_job_requested_in_several_ways_is_returned_once(fetch_runs):
    child_id = HISTORY[5]["jobReference"]["jobId"]
    assert fetch_runs(child_id, "script_balances") == fetch_runs("script_balances") != []
    assert fetch_runs("US.script_balances", "load_rates", since=BEFORE_START) == fetch_runs(since=BEFORE_START)


def test_missing_and_unfinished_jobs_do_not_affect_other_jobs(fetch_runs, tally, caplog):
    assert get_job_ids(fetch_runs("gone", "still_running", "load_rates")) == ["load_rates"]
    assert (tally.refused, tally.unfinished) == (1, 1)
    assert "acme-billing:gone: no such job" in caplog.text


def test_shard_does_not_fetch_children_of_other_shards(fetch_runs, server):
    assert get_job_ids(fetch_runs(since=BEFORE_START, is_in_shard=lambda job_id: job_id == "script_refunds")) == [
        "script_refunds"
    ]
    assert {request.query.get("parentJobId") for request in server.requests} == {None, "script_refunds"}


@pytest.mark.parametrize("fault", [503, 500, build_error_response(403, reason="rateLimitExceeded"), None])
def test_transient_error_is_retried(fetch_runs, server, fault):
    server.inject_fault(fault)
    assert len(fetch_runs(since=BEFORE_START)) == 11


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "kept failing"),
        (403, "Grant roles/bigquery.resourceViewer on project acme-billing"),
        (401, "gcloud auth application-default login"),
        (build_api_disabled_response(PROJECT), "gcloud services enable bigquery.googleapis.com --project acme-billing"),
        (build_error_response(403, "Quota exceeded.", "quotaExceeded"), "Quota exceeded"),
    ],
)
@pytest.mark.parametrize("options", [{"since": BEFORE_START}, {}])
def test_persistent_error_message_names_cause(fetch_runs, server, fault, message, options):
    server.inject_fault(fault, times=1000)
    with pytest.raises(LineageError, match=message):
        fetch_runs(*([] if options else ["load_rates"]), **options, retry_timeout=0.3)


def test_unknown_project_raises_instead_of_returning_no_jobs(fetch_runs, server):
    server.inject_fault(404)
    with pytest.raises(LineageError, match="found no such project"):
        fetch_runs(since=BEFORE_START)


@pytest.mark.parametrize(
    ("job_ids", "options", "message"),
    [(["a/b?c"], {}, "not a job id"), ([], {"since": BEFORE_START, "project": None}, "--project")],
)
def test_invalid_arguments_raise_with_explanation(fetch_runs, job_ids, options, message):
    with pytest.raises(LineageError, match=message):
        fetch_runs(*job_ids, **options)


@pytest.mark.parametrize("credentials", [None, {"type": "service_account"}])
def test_credentials_error_explains_fix(credentials):
    with pytest.raises(LineageError, match="Download it again" if credentials else "application-default login"):
        _ = BigQueryClient(None, None, credentials).project


def test_finished_jobs_are_cached_and_unfinished_jobs_are_refetched(server):
    client = BigQueryClient(None, None, client=server.create_client())
    refs = [(PROJECT, None, name) for name in ("script_balances", "still_running", "gone", "../datasets")]
    assert [len(job.children) for job in client.fetch_jobs(refs).values()] == [2]
    server.add_jobs(build_query_job("still_running", *DELETE_STEP))
    server.requests.clear()
    assert list(client.fetch_jobs(refs)) == ["script_balances", "still_running"]
    assert sorted(request.path.rpartition("/")[2] for request in server.requests) == ["gone", "still_running"]


def test_schemas_are_cached_and_omit_missing_or_forbidden_tables(server):
    server.add_table(LEDGER, {"id": "INTEGER"})
    server.add_table("p.d.private", {"id": "INTEGER"})
    server.inject_fault(403, path="private")
    names = [LEDGER, "p.d.private", "p.d.gone", "p.d.x?y", "p.d.INFORMATION_SCHEMA.TABLES", "p._SESSION.t"]
    tables = [*(Dataset("bigquery", name) for name in names), Dataset("gs://b", "a.b.c")]
    client = BigQueryClient(None, None)
    assert (
        client.fetch_schemas(tables)
        == client.fetch_schemas(tables)
        == {tables[0]: Schema((SchemaField("id", "INT64"),))}
    )
    assert len(server.requests) == 3


def test_wildcard_has_schema_of_newest_matching_table(server):
    for index, name in enumerate(["events_4", "events_3", "events_2", "events_5", "events_1", "other"]):
        server.add_table(f"p.d.{name}", {name: "STRING"}, creationTime=str(1772413205000 + index))
    schemas = BigQueryClient(None, None).fetch_schemas(
        [Dataset("bigquery", "p.d.events_*"), Dataset("bigquery", "p.d.none_*")]
    )
    assert list(schemas.values()) == [Schema((SchemaField("events_1", "STRING"),))]
