"""`--run-id-version 7`: the same run has the same UUIDv7 from every source, and parent references match."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from bq_lineage import LineageError, LineagePayloadBuilder, read_dataform, track
from bq_lineage.model import Parent
from tests import history
from tests.command import run_cli
from tests.delivery.sample import make_event
from tests.fakes.warehouse import FakeWarehouse
from tests.spec import parse_events
from tests.work import FIXTURES, NOON, SHOP_ARGUMENTS, build_events


def run_command(*command, version=7):
    result = run_cli(*command, "--to", "-", "--run-id-version", version)
    assert result.exit_code == 0, result.stderr
    return parse_events(result.stdout)


def get_run_ids(events):
    return [event["run"]["runId"] for event in events]


def get_timestamp(run_id):
    return datetime.fromtimestamp((uuid.UUID(run_id).int >> 80) / 1000, UTC)


def assert_consistent_uuid7_ids(events):
    """Assert that each run has its own UUIDv7 and two events, and that every reference names one of the runs."""
    jobs_by_run_id = {event["run"]["runId"]: event["job"]["name"] for event in events}
    assert {uuid.UUID(run_id).version for run_id in jobs_by_run_id} == {7}
    assert len(jobs_by_run_id) * 2 == len(events)
    parents = [event["run"]["facets"]["parent"] for event in events if "parent" in event["run"]["facets"]]
    part_of_references = filter(None, (event["run"]["facets"]["bq_lineage"].get("partOf") for event in events))
    for reference in (*parents, *(parent["root"] for parent in parents), *part_of_references):
        assert jobs_by_run_id[reference["run"]["runId"]] == reference["job"]["name"]


def read_shop_runs(**options):
    return list(read_dataform(FIXTURES / "graph.json", results=FIXTURES / "run.log", **options))


@pytest.mark.parametrize(
    "command",
    [
        ("dataform", *SHOP_ARGUMENTS),
        ("dataform", FIXTURES / "graph.json"),
        ("dataform", FIXTURES / "graph.json", "--results", FIXTURES / "run-result.json"),
        ("replay", FIXTURES / "jobs"),
        ("datapipelab", FIXTURES / "datapipelab/signups.json"),
    ],
)
def test_ids_are_deterministic_and_equal_to_converted_stored_events(command, tmp_path):
    events = run_command(*command)
    assert_consistent_uuid7_ids(events)
    assert run_command(*command) == events
    assert run_cli(*command, "--to", tmp_path / "events.jsonl").exit_code == 0
    converted_events = run_command("replay", tmp_path / "events.jsonl")
    assert_consistent_uuid7_ids(converted_events)
    assert sorted(get_run_ids(converted_events)) == sorted(get_run_ids(events))


def test_job_has_same_id_in_every_record_format(tmp_path):
    job = history.build_query_job("j", "DELETE p.d.o WHERE true", "DELETE", [], "p.d.o", start_offset_seconds=61.25)
    paths = [history.write_jobs(tmp_path / f"{name}.json", [job], name) for name in history.RECORD_FORMATS]
    [run_id] = {run_id for path in paths for run_id in get_run_ids(run_command("replay", path))}
    assert get_timestamp(run_id) == history.START_TIME


def test_console_log_has_same_ids_throughout_one_day():
    def build_run_ids(hours):
        return get_run_ids(build_events(read_shop_runs(event_time=NOON + timedelta(hours=hours)), run_id_version=7))

    assert build_run_ids(-12) == build_run_ids(11)
    assert set(map(get_timestamp, build_run_ids(0))) == {NOON - timedelta(hours=12)}


def test_ids_do_not_depend_on_end_time_or_status():
    runs = read_shop_runs(event_time=NOON)
    later_runs = [replace(run, end_time=NOON + timedelta(days=2), status="ABORT") for run in runs]
    assert get_run_ids(build_events(later_runs, run_id_version=7)) == get_run_ids(build_events(runs, run_id_version=7))


def test_action_that_starts_after_midnight_names_its_parent():
    parent_run, *action_runs = read_shop_runs(event_time=NOON)
    next_day = NOON + timedelta(days=1)
    runs = [parent_run, *(replace(run, start_time=next_day, end_time=next_day) for run in action_runs)]
    assert_consistent_uuid7_ids(build_events(runs, run_id_version=7))
    assert_consistent_uuid7_ids(build_events(build_events(runs), run_id_version=7))


def test_hosted_parent_has_time_of_invocation_id_when_only_jobs_are_known():
    run = read_shop_runs(event_time=NOON)[1]
    invocation = replace(run.invocation, id="1772330400-0b2446e1", run_type="hosted", start_time=None)
    parent = build_events([replace(run, invocation=invocation)], run_id_version=7)[0]["run"]["facets"]["parent"]
    assert get_timestamp(parent["run"]["runId"]) == datetime(2026, 3, 1, tzinfo=UTC)


def test_scheduler_parent_id_is_not_changed():
    task = Parent(str(uuid.UUID(int=1, version=4)), "airflow", "dag.task")
    start_event = build_events(read_shop_runs(), parent=task, run_id_version=7)[0]
    assert start_event["run"]["facets"]["parent"]["run"]["runId"] == task.run_id


def test_events_of_other_producer_keep_one_id_per_run():
    stored_events = [
        make_event(1, "START", eventTime="2026-03-02T01:59:00Z"),
        make_event(1, "COMPLETE", eventTime="2026-03-02T02:01:00Z"),
        make_event(2, "START", eventTime="2026-03-02T01:59:00Z"),
    ]
    events = build_events(stored_events, run_id_version=7)
    start_id, final_id, other_id = get_run_ids(events)
    assert start_id == final_id != other_id
    assert uuid.UUID(start_id).version == 7
    assert build_events(events, run_id_version=7) == events


def test_nested_tracked_runs_and_jobs_have_uuid7_ids(tmp_path, monkeypatch):
    monkeypatch.setenv("BQ_LINEAGE_RUN_ID_VERSION", "7")
    with FakeWarehouse() as warehouse:
        client = warehouse.create_client()
        with track(client, to=tmp_path / "events.jsonl") as run, track(job="inner"):
            client.query("INSERT `acme-data.mart.totals` (id) SELECT id FROM `acme-data.raw.orders`").result()
    events = parse_events((tmp_path / "events.jsonl").read_text())
    assert_consistent_uuid7_ids(events)
    assert (len(events), events[0]["run"]["runId"]) == (6, run.run_id)


def test_other_version_is_invalid():
    assert run_cli("replay", FIXTURES / "jobs", "--run-id-version", 4).exit_code == 2
    with pytest.raises(LineageError, match="run_id_version=4"):
        LineagePayloadBuilder(run_id_version=4)
