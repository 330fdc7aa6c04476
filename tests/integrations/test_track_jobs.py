"""The jobs of a tracked client. The real BigQuery client calls a loopback server."""

import io
import re
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.api_core import exceptions
from google.cloud import bigquery
from google.cloud.bigquery import dbapi

from bq_lineage import track
from tests.command import run_cli
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.fakes.warehouse import FakeWarehouse
from tests.integrations.reported import ReportedEvents, get_error_message, get_job_id
from tests.spec import parse_events, validate_events

FAST_RETRY = bigquery.DEFAULT_RETRY.with_delay(initial=0.01)
FAST_JOB_RETRY = bigquery.retry.DEFAULT_JOB_RETRY.with_delay(initial=0.01)


def make_insert_sql(target, source="orders"):
    return f"INSERT `acme-data.mart.{target}` (id) SELECT id FROM `acme-data.raw.{source}`"


def make_edge(target, source="orders"):
    return f"acme-data.raw.{source}", f"acme-data.mart.{target}"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def get_logged_command(caplog):
    return shlex.split(re.search(r"bq-lineage (.*)", caplog.text)[1])


@pytest.fixture
def events_path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def server():
    with FakeWarehouse(location="europe-west2") as server:
        yield server


@pytest.fixture
def client(server):
    return server.create_client()


def test_lineage_passes_through_anonymous_result_table(client, events_path):
    with track(client, job="nightly", to=events_path):
        query = client.query("SELECT id FROM `acme-data.raw.orders`")
        query.result()
        client.extract_table(query.destination, "gs://acme-out/orders.csv").result()
    assert ReportedEvents(events_path).edges == {("acme-data.raw.orders", "orders.csv")}


def test_lineage_passes_through_user_staging_table(client, events_path):
    with track(client, job="nightly", to=events_path, staging_tables="mart.work_*"):
        client.query(make_insert_sql("work_1")).result()
        client.copy_table("acme-data.mart.work_1", "acme-data.mart.a").result()
    assert ReportedEvents(events_path).edges == {make_edge("a")}


def test_every_job_type_is_reported_once_under_tracked_run(server, client, events_path, caplog):
    with track(client, job="nightly", to=events_path):
        client.query(make_insert_sql("a")).result()
        client.query_and_wait(make_insert_sql("b"))
        client.query(make_insert_sql("c"), api_method="QUERY")
        dbapi.connect(client, prefer_bqstorage_client=False).cursor().execute(make_insert_sql("d"))
        client.query_and_wait(
            "SELECT id FROM `acme-data.raw.orders`", job_config=bigquery.QueryJobConfig(destination="acme-data.mart.e")
        )
        client.load_table_from_uri("gs://acme-in/orders/*.csv", "acme-data.raw.orders").result()
        client.load_table_from_file(io.BytesIO(b"1"), "acme-data.raw.uploaded", size=1)
        client.load_table_from_json(
            [{"id": 1}], "acme-data.raw.rows", job_config=bigquery.LoadJobConfig(autodetect=True)
        )
        client.copy_table("acme-data.raw.orders", "acme-data.mart.f")
        client.extract_table("acme-data.mart.f", "gs://acme-out/f.csv")
    reported = ReportedEvents(events_path)
    assert sorted(map(get_job_id, reported.job_events)) == sorted(
        job["jobReference"]["jobId"] for job in server.submitted_jobs
    )
    assert (len(reported.job_events), {reported.get_parent_name(job) for job in reported.job_events}) == (
        10,
        {"nightly"},
    )
    assert reported.edges == {
        *map(make_edge, "abcdef"),
        ("orders", "acme-data.raw.orders"),
        ("acme-data.mart.f", "f.csv"),
    }
    assert reported.events[-1]["job"]["name"] == "nightly"
    assert [record.args[1] for record in caplog.records] == ["acme-data.raw.uploaded", "acme-data.raw.rows"]


def test_tracked_job_has_same_run_id_as_jobs_command(server, client, events_path):
    server.add_table("acme-data.raw.orders", {"id": "INTEGER"})
    with track(client, to=events_path):
        job = client.query("CREATE TABLE `acme-data.mart.a` AS SELECT * FROM `acme-data.raw.orders`")
    (tracked,) = ReportedEvents(events_path).job_events
    result = run_cli("jobs", f"acme-billing:europe-west2.{job.job_id}", env=server.env)
    (fetched,) = ReportedEvents(parse_events(result.stdout)).job_events
    assert (tracked["run"]["runId"], tracked["outputs"]) == (fetched["run"]["runId"], fetched["outputs"])
    assert list(tracked["outputs"][0]["facets"]["columnLineage"]["fields"]) == ["id"]


@pytest.mark.parametrize("include_reads", [True, False])
def test_jobless_query_is_reported_by_query_id(server, events_path, include_reads):
    client = server.create_client(default_job_creation_mode="JOB_CREATION_OPTIONAL")
    with track(client, to=events_path, include_reads=include_reads):
        assert client.query_and_wait("SELECT id FROM `acme-data.raw.orders`").job_id is None
    actual = [(get_job_id(job), job["inputs"][0]["name"]) for job in ReportedEvents(events_path).job_events]
    assert actual == [("query_1", "acme-data.raw.orders")] * include_reads


def test_fetched_dry_run_rejected_and_untracked_jobs_are_not_reported(server, client, events_path, caplog):
    client.query(make_insert_sql("before"), job_id="before", job_retry=None)
    with track(client, to=events_path):
        client.get_job("before", location="europe-west2").result()
        client.query(make_insert_sql("dry"), bigquery.QueryJobConfig(dry_run=True))
        client.query_and_wait(make_insert_sql("dry"), job_config=bigquery.QueryJobConfig(dry_run=True))
        with pytest.raises(exceptions.Conflict):
            client.query(make_insert_sql("before"), job_id="before", job_retry=None, location="europe-west2")
        server.create_client().query(make_insert_sql("other_client"))
    client.query(make_insert_sql("after"))
    assert (ReportedEvents(events_path).job_events, caplog.records) == ([], [])


def test_failed_job_and_parent_run_report_no_edges_or_data_values(client, events_path):
    parameter = bigquery.QueryJobConfig(query_parameters=[bigquery.ScalarQueryParameter("p", "STRING", "Ann Lee")])
    with pytest.raises(exceptions.NotFound), track(client, job="nightly", to=events_path):
        client.query(
            make_insert_sql("a", "missing") + " WHERE name IN ('Bob Roy', @p) -- for Cy Young", parameter
        ).result()
    reported = ReportedEvents(events_path)
    assert [(event["eventType"], "Not found" in get_error_message(event)) for event in reported.final_events] == [
        ("FAIL", True)
    ] * 2
    assert reported.edges == set()
    assert not re.search("Ann Lee|Bob Roy|Cy Young|caller@", events_path.read_text())


@pytest.mark.parametrize("method", ["query", "query_and_wait"])
def test_data_value_in_sql_error_is_masked_in_parent_run(events_path, method):
    class DataErrorWarehouse(FakeWarehouse):
        def finish_job(self, job):
            job["status"]["errorResult"] = {"reason": "invalidQuery", "message": "Ann Lee owes too much"}
            return job

    with (
        DataErrorWarehouse() as server,
        pytest.raises(exceptions.BadRequest),
        track(client := server.create_client(), to=events_path),
    ):
        list(getattr(client, method)("SELECT ERROR(name || ' owes too much') FROM `p.d.debts`"))
    assert [event["eventType"] for event in ReportedEvents(events_path).final_events] == ["FAIL", "FAIL"]
    assert "Ann Lee" not in events_path.read_text()


def test_script_failing_in_query_and_wait_reports_committed_writes(server, client, events_path):
    with track(client, to=events_path), pytest.raises(exceptions.BadRequest):
        client.query_and_wait(f"{make_insert_sql('a')}; {make_insert_sql('b', 'missing')}")
    reported = ReportedEvents(events_path)
    assert [(job["eventType"], get_job_id(job)) for job in reported.job_events] == [("FAIL", "job_1")]
    assert reported.edges == {make_edge("a")}


def test_failed_query_is_reported_without_job_id_when_listing_is_denied(server, client, events_path):
    server.inject_fault(403, path="/jobs$")
    with track(client, to=events_path), pytest.raises(exceptions.BadRequest):
        client.query_and_wait(make_insert_sql("a", "missing"))
    (job,) = ReportedEvents(events_path).job_events
    assert (job["eventType"], job["outputs"], "externalQuery" in job["run"]["facets"]) == ("FAIL", [], False)


def test_job_retried_under_new_id_is_two_runs(server, client, events_path):
    server.failure_reasons.append("jobRateLimitExceeded")
    with track(client, to=events_path):
        client.query(make_insert_sql("a"), job_retry=FAST_JOB_RETRY).result()
    assert [job["eventType"] for job in ReportedEvents(events_path).job_events] == ["FAIL", "COMPLETE"]


@pytest.mark.parametrize("fault", [503, 429, None])
@pytest.mark.parametrize("method", ["query", "query_and_wait"])
def test_retried_request_is_one_run(server, client, events_path, caplog, fault, method):
    server.inject_fault(fault)
    with track(client, to=events_path):
        getattr(client, method)(make_insert_sql("a"), retry=FAST_RETRY)
    assert ([job["eventType"] for job in ReportedEvents(events_path).job_events], caplog.records) == (["COMPLETE"], [])


def test_job_with_lost_response_is_reported(events_path):
    class LostResponseWarehouse(FakeWarehouse):
        def handle_request(self, request):
            response = super().handle_request(request)
            return None if len(self.requests) == 1 else response

    with LostResponseWarehouse() as server, track(client := server.create_client(), to=events_path):
        client.query(make_insert_sql("a"), retry=FAST_RETRY).result()
    assert (len(ReportedEvents(events_path).job_events), ReportedEvents(events_path).edges) == (1, {make_edge("a")})


def test_jobs_from_many_threads_are_all_reported(client, events_path):
    with track(client, job="nightly", to=events_path), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: client.query(make_insert_sql(f"t{number}")), range(40)))
    reported = ReportedEvents(events_path)
    assert reported.edges == {make_edge(f"t{number}") for number in range(40)}
    assert [reported.get_parent_name(job) for job in reported.job_events] == ["nightly"] * 40


def get_parent_names_by_table(reported):
    return {job["outputs"][0]["name"].rpartition(".")[2]: reported.get_parent_name(job) for job in reported.job_events}


def test_job_belongs_to_innermost_nested_run(client, events_path):
    with track(client, job="outer", to=events_path):
        client.query(make_insert_sql("a"))
        with track(client, job="inner", to=events_path), ThreadPoolExecutor(1) as pool:
            client.query(make_insert_sql("b"))
            pool.submit(client.query, make_insert_sql("c"))
        with track(job="clientless"):
            client.query(make_insert_sql("d"))
        client.query(make_insert_sql("e"))
    assert get_parent_names_by_table(ReportedEvents(events_path)) == {
        "a": "outer",
        "b": "inner",
        "c": "inner",
        "d": "clientless",
        "e": "outer",
    }


def test_concurrent_runs_keep_own_jobs_and_ambiguous_job_has_no_parent(client, events_path):
    barrier = threading.Barrier(3, timeout=30)

    def run_job(name):
        with track(client, job=name, to=events_path):
            barrier.wait()
            client.query(make_insert_sql(name))
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(run_job, "ab")
        barrier.wait()
        client.query(make_insert_sql("stray"))
        barrier.wait()
        list(results)
    assert get_parent_names_by_table(ReportedEvents(events_path)) == {"a": "a", "b": "b", "stray": None}


def test_client_is_restored_on_exit(client, events_path):
    client.load_table_from_file = custom_method = lambda *args: "own"
    client.query("SELECT 1")
    original_attributes = dict(vars(client)), dict(vars(client._connection))
    with track(client, to=events_path), track(client, to=events_path):
        assert client.load_table_from_file is not custom_method
    assert (vars(client), vars(client._connection)) == original_attributes


def test_job_is_reported_before_run_ends(client, events_path):
    with track(client, to=events_path):
        client.query(make_insert_sql("a"))
        wait_until(lambda: events_path.exists() and events_path.read_text().count("\n") == 3)
    assert len(ReportedEvents(events_path).events) == 4


def test_exit_waits_for_running_job(server, client, events_path):
    with track(client, to=events_path):
        client.query(make_insert_sql("a", "slow"))
        threading.Timer(0.2, server.finish_running_jobs).start()
    assert ReportedEvents(events_path).edges == {make_edge("a", "slow")}


def test_job_running_past_timeout_is_logged_with_recovery_command(server, client, events_path, caplog):
    with track(client, to=events_path, wait=2):
        client.query(make_insert_sql("a", "slow"))
    assert ReportedEvents(events_path).job_events == []
    server.finish_running_jobs()
    assert run_cli(*get_logged_command(caplog), env=server.env).exit_code == 0
    assert ReportedEvents(events_path).edges == {make_edge("a", "slow")}


def test_lineage_falls_back_to_sql_when_fetch_is_denied(server, client, events_path):
    with track(client, to=events_path):
        client.query_and_wait(make_insert_sql("a"))
        server.inject_fault(403, times=100)
    assert ReportedEvents(events_path).edges == {make_edge("a")}


def test_outage_leaves_events_in_outbox_and_logs_flush_command(client, tmp_path, caplog):
    with FakeLineage(lambda call: GrpcFault()) as lineage:
        with track(client, to="gcp", endpoints=[lineage.endpoint], state=tmp_path, wait=2):
            client.query(make_insert_sql("a"))
        lineage.fault = None
        assert get_logged_command(caplog)[0] == "flush"
        assert run_cli(*get_logged_command(caplog)).exit_code == 0
    assert (len(lineage.events), ReportedEvents(validate_events(lineage.events)).edges) == (4, {make_edge("a")})


def test_cloud_run_without_bucket_logs_jobs_command(server, client, monkeypatch, caplog):
    with FakeLineage(lambda call: GrpcFault("PERMISSION_DENIED")) as lineage:
        with monkeypatch.context() as cloud_run:
            cloud_run.setenv("CLOUD_RUN_JOB", "nightly")
            with track(client, to="gcp", endpoints=[lineage.endpoint]):
                client.query(make_insert_sql("a"))
        lineage.fault = None
        assert get_logged_command(caplog)[0] == "jobs"
        assert "datalineage.producer" in caplog.text
        assert run_cli(*get_logged_command(caplog), env=server.env).exit_code == 0
    assert ReportedEvents(validate_events(lineage.events)).edges == {make_edge("a")}


def test_missing_location_sends_nothing_to_google_and_logs_error(client, caplog):
    with FakeLineage() as lineage, track(client, to="gcp", endpoints=[lineage.endpoint]):
        pass
    assert (lineage.calls, "Pass location=" in caplog.text) == ([], True)


def test_recovery_command_omits_destination_credentials(server, client, caplog):
    with track(client, to=server.url.replace("//", "//ann:hunter2@") + "/lineage?token=hunter2", wait=1):
        client.query(make_insert_sql("a", "slow"))
    assert f"--to {server.url}/lineage\n" in caplog.text
    assert "hunter2" not in caplog.text


def test_exit_does_not_block_on_unresponsive_bigquery(events_path):
    unblocked = threading.Event()

    class UnresponsiveWarehouse(FakeWarehouse):
        def handle_request(self, request):
            if request.method == "GET":
                unblocked.wait()
            return super().handle_request(request)

    with UnresponsiveWarehouse() as server:
        with track(client := server.create_client(), to=events_path, wait=2):
            client.query_and_wait(make_insert_sql("a"))
        unblocked.set()
    assert ReportedEvents(events_path).edges == {make_edge("a")}
