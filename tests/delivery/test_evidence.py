"""Test that a final event with stronger evidence updates its run, and that one with weaker evidence is not sent."""

import pytest

from bq_lineage import read_stored
from bq_lineage.model import Dataset, Schema, SchemaField
from tests.analysis.test_jobs import OTHER_OUTPUT, OUTPUT, TABLE_A, TABLE_B, build_insert_step
from tests.analysis.test_staging import STAGING_TABLE, build_create_step, build_jobs
from tests.delivery.sample import deliver_events, make_event, make_table
from tests.fakes.lineage import FakeLineage
from tests.history import build_query_job, build_script_jobs
from tests.work import FIXTURES, build_events, replay_jobs


@pytest.fixture
def deliver(tmp_path):
    """Return a function that delivers events with a new emitter and shared state, and returns its two counts."""
    with FakeLineage() as server:

        def deliver_and_count(events):
            report = deliver_events(events, server, state=tmp_path / "state")
            assert report.waiting == 0
            return report.sent, report.updated

        yield deliver_and_count


def read_fixture(name):
    return build_events(read_stored(FIXTURES / "jobs" / name))


def test_rows_are_not_sent_after_resources(deliver):
    assert deliver(read_fixture("resources.json"))[0] > 0
    assert deliver(read_fixture("information_schema.jsonl")) == (0, 0)


def test_resources_update_rows(deliver):
    deliver(read_fixture("information_schema.jsonl"))
    assert deliver(read_fixture("resources.json")) == (0, 2)  # the load and the extract


def test_weaker_event_in_same_batch_is_not_sent(deliver):
    events = read_fixture("resources.json")
    assert deliver(events + read_fixture("information_schema.jsonl")) == (len(events), 0)


def test_export_without_writer_is_not_sent_after_export_with_writer(deliver, tmp_path):
    writer, reader = build_jobs(build_create_step(STAGING_TABLE, TABLE_A), build_insert_step(OUTPUT, STAGING_TABLE))
    assert deliver(replay_jobs(tmp_path, writer, reader)) == (2, 0)
    assert deliver(replay_jobs(tmp_path, reader)) == (0, 0)


@pytest.mark.parametrize(("order", "expected_counts"), [(1, (0, 0)), (-1, (0, 1))])
def test_schemas_are_stronger_evidence(deliver, tmp_path, order, expected_counts):
    job = build_query_job(
        "j", f"CREATE TABLE {OUTPUT} AS SELECT * FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [], OUTPUT
    )
    schemas = {Dataset("bigquery", TABLE_A): Schema((SchemaField("x", "INT64"),))}
    first_events, second_events = [replay_jobs(tmp_path, job, schemas=schemas), replay_jobs(tmp_path, job)][::order]
    deliver(first_events)
    assert deliver(second_events) == expected_counts


def test_branch_that_did_not_run_is_not_sent_after_children(deliver, tmp_path):
    step = build_insert_step(OUTPUT, TABLE_A)
    sql = f"IF @full THEN {step[0]}; ELSE {build_insert_step(OTHER_OUTPUT, TABLE_B)[0]}; END IF"
    parent, child = build_script_jobs("s", sql, [step])
    assert deliver(replay_jobs(tmp_path, parent, child)) == (2, 0)
    assert deliver(replay_jobs(tmp_path, parent)) == (0, 0)


def test_children_without_script_are_not_sent_after_script(deliver, tmp_path):
    steps = [build_insert_step(OUTPUT, source) for source in (TABLE_A, TABLE_B)]
    jobs = build_script_jobs("s", ";\n".join(step[0] for step in steps), steps)
    deliver(replay_jobs(tmp_path, *jobs))
    assert deliver(replay_jobs(tmp_path, jobs[1])) == (0, 0)


def test_event_of_other_producer_is_always_an_update(deliver):
    deliver([make_event(1)])
    assert deliver([make_event(1, inputs=[], outputs=[make_table("acme-dw.mart.other")])]) == (0, 1)
