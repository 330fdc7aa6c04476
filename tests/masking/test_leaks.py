"""Put secrets and customer values in every input format, and check that none reaches events, logs or state."""

import gzip
import json

import pytest

from tests import history
from tests.command import run_cli
from tests.fakes.bigquery import FakeBigQuery, build_table_reference
from tests.fakes.dataform_api import FakeDataform
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.spec import parse_events
from tests.work import build_events, make_action, make_table, replay_jobs, write_graph

SENSITIVE_VALUES = ("HUSH", "5500005555555559", *history.SECRETS)
SQL_WITH_VALUES = """-- for HUSH-comment
INSERT p.d.o (x) /* HUSH-block */ SELECT CONCAT(x, 'HUSH-one', "HUSH-two", '''HUSH
three''') FROM p.d.a WHERE card = 5500005555555559 AND who = @who # HUSH-hash"""
SQL_WITH_CREDENTIALS = [
    "DECLARE api_token STRING DEFAULT 'HUSH-declared'",
    "INSERT p.d.o (x) -- password: HUSH-comment\nSELECT f('HUSH-variable', 'https://ann:HUSH@example.com/x', "
    "'https://example.com/o?X-Goog-Signature=HUSH', AEAD.ENCRYPT(b'HUSH-keyset', x, '')) FROM p.d.a",
]
ERROR_WITH_VALUE = "Bad int64 value: HUSH-echoed"
LOAD_SETTINGS = {"sourceUris": ["gs://acme-in/people.json"], "destinationTable": build_table_reference("p.d.people")}
JOBS = [
    *history.HISTORY,
    history.build_query_job(
        "planted",
        SQL_WITH_VALUES,
        "INSERT",
        ["p.d.a"],
        "p.d.o",
        labels={"customer": "HUSH-label"},
        settings={"queryParameters": [{"name": "who", "parameterValue": {"value": "HUSH-parameter"}}]},
    ),
    history.build_query_job("failed", SQL_WITH_VALUES, "INSERT", [], "p.d.o", error=("invalidQuery", ERROR_WITH_VALUE)),
    history.build_query_job(
        "raised", "INSERT p.d.o FROM p.d.view", "INSERT", [], error=("invalidQuery", "no plan for HUSH")
    ),
    history.build_job("load-key", "load", LOAD_SETTINGS, error=("invalid", "JSON error: No such field: ann.HUSH.")),
    history.build_job("load-text", "load", LOAD_SETTINGS, error=("invalid", "Row 3 has a bad field HUSH near HUSH")),
    history.build_query_job("unparsed", "INSERT p.d.o NEW SYNTAX 'HUSH-unparsed", "INSERT", ["p.d.a"], "p.d.o"),
    *history.build_script_jobs(
        "dynamic", "EXECUTE IMMEDIATE 'INSERT p.d.o HUSH words'", [(SQL_WITH_VALUES, "INSERT", ["p.d.a"], "p.d.o")]
    ),
    history.build_job(
        "signed",
        "load",
        {"sourceUris": ["https://a:HUSH@example.com/f?sig=HUSH"], "destinationTable": build_table_reference("p.d.o")},
    ),
]


@pytest.fixture
def assert_no_secret_leaks(tmp_path):
    """Return a function that runs a command and asserts that its output and state contain no sensitive value.

    The fake server rejects some events with an error that quotes a value, and fails the final events so that they stay
    in the outbox.
    """

    def inject_fault(call):
        if call.event["eventType"] == "START" and call.request_id < "4":
            return GrpcFault("INVALID_ARGUMENT", "Invalid value: 'HUSH-server'")
        return GrpcFault() if call.event["eventType"] != "START" else None

    def run_and_check(*command, env=None):
        state = tmp_path / "state"
        with FakeLineage(inject_fault) as lineage:
            delivery = ("--to", "-", "--to", "gcp://p/us", "--endpoint", lineage.endpoint, "--timeout", "0.2")
            result = run_cli(*command, *delivery, "--state", state, env=env)
        file_contents = [file.read_bytes() for file in state.rglob("*") if file.is_file()]
        state_bytes = b"".join(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data for data in file_contents)
        assert parse_events(result.stdout)
        assert b"eventType" in state_bytes, "the outbox was not read"
        all_output = result.stdout + result.stderr + state_bytes.decode(errors="replace")
        assert [value for value in SENSITIVE_VALUES if value in all_output] == []

    return run_and_check


@pytest.mark.parametrize("record_format", history.RECORD_FORMATS)
def test_replay_of_stored_jobs_leaks_no_secrets(record_format, tmp_path, assert_no_secret_leaks):
    path = history.write_jobs(tmp_path / "jobs.json", JOBS, record_format)
    with path.open("a") as file:
        file.write('\n{"job_id": "HUSH-broken\n{"job_id": "j", "project_id": "p", "state": "DONE", "end_time": "HUSH"}')
    assert_no_secret_leaks("replay", path, "--include-reads")


def test_jobs_command_leaks_no_secrets(assert_no_secret_leaks):
    with FakeBigQuery() as bigquery:
        bigquery.add_jobs(*JOBS)
        assert_no_secret_leaks("jobs", "--since", "2026-03-01", "--project", history.PROJECT, env=bigquery.env)


def test_sql_command_leaks_no_secrets(tmp_path, assert_no_secret_leaks):
    (tmp_path / "load.sql").write_text(
        ";\n".join([*SQL_WITH_CREDENTIALS, SQL_WITH_VALUES + "\n", "NEW SYNTAX 'HUSH-unparsed'"])
    )
    assert_no_secret_leaks("sql", tmp_path / "load.sql", "--declared")


def write_graph_with_secrets(directory):
    labeled_table = make_table("t", "SELECT 1 AS x", actionDescriptor={"bigqueryLabels": {"token": "HUSH-label"}})
    operations = [make_action("o", queries=[";\n".join(SQL_WITH_CREDENTIALS)])]
    return write_graph(directory, {"partnerSecret": "HUSH-variable"}, tables=[labeled_table], operations=operations)


def test_dataform_cli_run_leaks_no_secrets(tmp_path, assert_no_secret_leaks):
    job_line_template = " \n \t jobId: dataform-{},\n \t Bytes billed: 0 B\n"
    output = (
        f"Table created:  d.t [table]{job_line_template.format(1)}"
        f"Operation failed:  d.o{job_line_template.format(2)}  bigquery error: {ERROR_WITH_VALUE}\n"
    )
    (tmp_path / "run.log").write_text(output)
    key = json.dumps({"private_key": "HUSH-key"})
    (tmp_path / ".df-credentials.json").write_text(json.dumps({"projectId": "p", "credentials": key}))
    assert_no_secret_leaks("dataform", write_graph_with_secrets(tmp_path), "--results", tmp_path / "run.log")


def test_hosted_dataform_invocation_leaks_no_secrets(tmp_path, assert_no_secret_leaks):
    with FakeDataform(git_url="https://ann:HUSH-git@git.example.com/shop.git") as dataform:
        name = dataform.add_invocation(
            dataform.add_compilation(json.loads(write_graph_with_secrets(tmp_path).read_text())), states={"o": "FAILED"}
        )
        assert_no_secret_leaks("dataform", name, "--no-fetch", env=dataform.env)


def test_replay_of_other_producers_events_leaks_no_secrets(tmp_path, assert_no_secret_leaks):
    def build_facet(name, version, **members):
        url = f"https://openlineage.io/spec/facets/{version}/{name}.json#/$defs/{name}"
        return {"_producer": "urn:other", "_schemaURL": url, **members}

    error_fields = {"message": ERROR_WITH_VALUE, "programmingLanguage": "java", "stackTrace": "at HUSH"}
    variables = [{"name": "DB_PASSWORD", "value": "HUSH-variable"}]
    run_facets = {
        "errorMessage": build_facet("ErrorMessageRunFacet", "1-0-1", **error_fields),
        "environmentVariables": build_facet("EnvironmentVariablesRunFacet", "1-0-0", environmentVariables=variables),
    }
    event = {
        "eventType": "FAIL",
        "eventTime": "2027-01-02T03:00:00Z",
        "producer": "urn:other",
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": "01890000-0000-7000-8000-000000000000", "facets": run_facets},
        "job": {
            "namespace": "n",
            "name": "j",
            "facets": {"sql": build_facet("SQLJobFacet", "1-1-0", query=SQL_WITH_VALUES)},
        },
        "inputs": [{"namespace": "postgres://ann:HUSH@db:5432", "name": "shop.orders"}],
        "outputs": [],
    }
    (tmp_path / "events.json").write_text(json.dumps(event))
    assert_no_secret_leaks("replay", tmp_path / "events.json")


def test_load_job_error_keeps_only_names_from_job(tmp_path):
    settings = {**LOAD_SETTINGS, "schema": {"fields": [{"name": "nickname", "type": "STRING"}]}}
    error = ("invalid", "Error in table p.d.people: field nickname is not valid near field ann.lee")
    events = replay_jobs(tmp_path, history.build_job("load", "load", settings, error=error))
    message = events[-1]["run"]["facets"]["errorMessage"]["message"]
    assert message == "Error in table p.d.people: field nickname is not valid ? field ?"


def test_replay_masks_load_error_that_earlier_release_stored(tmp_path):
    final_event = replay_jobs(tmp_path, history.build_job("load", "load", LOAD_SETTINGS, error=("invalid", "x")))[-1]
    final_event["run"]["facets"]["errorMessage"]["message"] = "Row 3 is for Ann Lee"
    [replayed_event] = build_events([final_event])
    assert replayed_event["run"]["facets"]["errorMessage"]["message"] == "Row 3 is for ?"
