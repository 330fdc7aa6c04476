from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import Job, Run, RunEvent, RunState
from openlineage.client.facet_v2 import sql_job

from bq_lineage.integrations.airflow_transport import TRANSPORT_TYPE
from tests.spec import parse_events


def test_sql_in_airflow_events_is_masked(tmp_path):
    client = OpenLineageClient(config={"transport": {"type": TRANSPORT_TYPE, "to": str(tmp_path / "events.jsonl")}})
    job = Job("airflow", "dag.task", {"sql": sql_job.SQLJobFacet("DELETE FROM t WHERE name = 'Ann'")})
    run = Run("01890000-0000-7000-8000-000000000000")
    client.emit(RunEvent(eventType=RunState.START, eventTime="2027-01-02T03:00:00Z", run=run, job=job))
    [event] = parse_events((tmp_path / "events.jsonl").read_text())
    assert event["job"]["facets"]["sql"]["query"] == "DELETE FROM t WHERE name = '?'"
