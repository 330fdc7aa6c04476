"""`jobs --graph` reports live jobs as the Dataform actions that submitted them."""

from datetime import UTC, datetime, timedelta

import pytest

from bq_lineage import Tally, read_jobs
from tests.command import run_cli
from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.dataform_api import SHOP_GRAPH_PATH
from tests.history import HISTORY, PROJECT, START_TIME, write_jobs
from tests.sources.dataform.test_job_matching import STATEMENTS_BY_ACTION, get_job_ids, make_cli_jobs

OPERATION = "customer_segments"
OPTIONS = ("--graph", SHOP_GRAPH_PATH, "--project", PROJECT)
JOBS_BY_ACTION = {name: make_cli_jobs(name, 60 * index) for index, name in enumerate(STATEMENTS_BY_ACTION)}
ALL_JOBS = [*HISTORY, *(job for jobs in JOBS_BY_ACTION.values() for job in jobs)]


@pytest.fixture
def server(monkeypatch):
    with FakeBigQuery() as server:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", server.url)
        yield server


def list_events(*arguments):
    result = run_cli(*arguments, *OPTIONS)
    assert result.exit_code == 0, result.stderr
    return sorted(result.stdout.splitlines())


def read_live_runs(since, tally=None):
    return list(read_jobs(since=since, graph=SHOP_GRAPH_PATH, project=PROJECT, tally=tally))


@pytest.mark.parametrize("options", [(), ("--exclude", "stg_*"), ("--shard", "1/2")])
def test_live_and_stored_jobs_give_same_events(server, tmp_path, options):
    server.add_jobs(*ALL_JOBS)
    events = list_events("jobs", "--since", START_TIME.isoformat(), *options)
    assert events == list_events("replay", write_jobs(tmp_path / "jobs.json", ALL_JOBS), *options)
    assert any("gcp_bq_pipelines_job" in event for event in events)


def test_window_that_starts_inside_an_action_reports_the_whole_action(server):
    jobs = make_cli_jobs(OPERATION)
    server.add_jobs(*jobs, *make_cli_jobs("stg_orders", -60))
    [run] = read_live_runs(START_TIME + timedelta(seconds=6 * len(jobs) - 2))
    assert (run.kind, run.job_ids) == ("action", get_job_ids(jobs))


def test_action_whose_next_job_may_follow_is_unfinished(server):
    start_time = datetime.now(UTC) - timedelta(minutes=1)
    server.add_jobs(make_cli_jobs(OPERATION, (start_time - START_TIME).total_seconds())[0])
    tally = Tally()
    assert (read_live_runs(start_time, tally), tally.unfinished) == ([], 1)
