"""Tests that the inputs of EXTERNAL_QUERY reach Google's API, which rejects an event with an unknown namespace."""

from tests.command import run_cli
from tests.delivery.sample import deliver_events
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events


def test_connection_table_is_sent_in_custom_namespace(tmp_path):
    file = tmp_path / "orders.sql"
    file.write_text("CREATE TABLE d.orders AS SELECT * FROM EXTERNAL_QUERY('us.db', 'SELECT id FROM public.orders')")
    events = parse_events(run_cli("sql", file, "--project", "p", "--location", "us", "--to", "-").stdout)
    with FakeLineage() as server:
        report = deliver_events(events, server)
    assert (report.waiting, report.rejected) == (0, 0)
    final_event = server.events[-1]
    [column_source] = final_event["outputs"][0]["facets"]["columnLineage"]["fields"]["id"]["inputFields"]
    datasets = {(dataset["namespace"], dataset["name"]) for dataset in (*final_event["inputs"], column_source)}
    assert datasets == {("custom", "bigquery-connection://p.us.db/public.orders")}
