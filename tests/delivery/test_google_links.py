"""The table and column links that the Data Lineage API stores for our events."""

import itertools
import json
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from bq_lineage import track
from bq_lineage.delivery.destinations.google import quota
from tests import history
from tests.command import run_cli
from tests.delivery.sample import deliver_events, make_emitter, make_event, make_facet, make_table, wait_until
from tests.delivery.test_command import DATAFORM_ARGUMENTS
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.fakes.lineage_store import map_to_fqn
from tests.fakes.warehouse import FakeWarehouse
from tests.spec import parse_events, validate_events

START_TIME = datetime.now(UTC) - timedelta(days=25)


def make_write_event(number, sources, *, columns=None, day=0, target="acme-dw.mart.t", errors=(), **members):
    """Return a COMPLETE of one job that reads the tables `sources`. `columns` maps outputs to `table.field` paths."""
    fields = {
        column: {
            "inputFields": [
                make_table(f"p.d.{path.partition('.')[0]}")
                | {"field": path.partition(".")[2], "transformations": [{"type": "DIRECT", "subtype": "IDENTITY"}]}
            ]
        }
        for column, path in (columns or {}).items()
    }
    event = make_event(
        number,
        eventTime=(START_TIME + timedelta(days=day)).isoformat(),
        job={"namespace": "tests", "name": "load"},
        inputs=[make_table(f"p.d.{name}") for name in sources],
        outputs=[make_table(target, **({"columnLineage": make_facet(fields=fields)} if fields else {}))],
        validate=False,
    )
    event["run"]["facets"] = {"bq_lineage": make_facet(**{"evidence": "sql"} | members)}
    if errors:
        event["run"]["facets"]["extractionError"] = make_facet(errors=[{"level": level} for level in errors])
    return event


def get_source_tables(server):
    return sorted(source.rpartition(".")[2] for source, _ in server.table_links)


def get_column_paths(server):
    return [(".".join(source_path), ".".join(target_path)) for _, source_path, _, target_path, _ in server.column_links]


def list_requests(server, method_name):
    return [request for name, request in server.method_calls if name == method_name]


def list_expected_links(events):
    """Return the table links and the column links of the COMPLETE `events`."""
    table_links = set()
    column_links = []
    for event in events:
        for output in event["outputs"] if event["eventType"] == "COMPLETE" else ():
            target = map_to_fqn(output["namespace"], output["name"])
            table_links |= {(map_to_fqn(source["namespace"], source["name"]), target) for source in event["inputs"]}
            for name, column in output.get("facets", {}).get("columnLineage", {}).get("fields", {}).items():
                for source in column["inputFields"]:
                    is_copy = {item["subtype"] for item in source["transformations"]} == {"IDENTITY"}
                    source_end = map_to_fqn(source["namespace"], source["name"]), tuple(source["field"].split("."))
                    column_links.append(
                        (*source_end, target, tuple(name.split(".")), "EXACT_COPY" if is_copy else "OTHER")
                    )
    return table_links, sorted(column_links)


@pytest.fixture(scope="module")
def fixture_links():
    events = parse_events(run_cli(*DATAFORM_ARGUMENTS, "--to", "-").stdout)
    assert any(event["eventType"] == "FAIL" and event["inputs"] and event["outputs"] for event in events)
    table_links, column_links = list_expected_links(events)
    assert {link[-1] for link in column_links} == {"EXACT_COPY", "OTHER"}
    return table_links, column_links


def make_google_arguments(server):
    return *DATAFORM_ARGUMENTS, "--to", "gcp", "--endpoint", server.endpoint


def test_fixture_run_stores_exactly_its_completed_edges_despite_faults(fixture_links):
    event_faults = itertools.cycle([None, GrpcFault(), None, GrpcFault(store_event=True), None])
    column_faults = itertools.cycle([GrpcFault(store_event=True), None, GrpcFault("RESOURCE_EXHAUSTED"), None])
    with FakeLineage(lambda call: next(event_faults)) as server:
        server.method_faults["CreateLineageEvent"] = lambda request: next(column_faults)
        assert run_cli(*make_google_arguments(server), "--column-links").exit_code == 0
        call_count = server.call_count
        assert run_cli(*make_google_arguments(server), env={"BQ_LINEAGE_COLUMN_LINKS": "1"}).exit_code == 0
    assert (server.table_links, server.column_links) == fixture_links
    assert server.call_count == call_count


@pytest.mark.parametrize("recovery", ["flush", "rerun"])
def test_kill_while_column_links_are_written_loses_and_repeats_no_link(fixture_links, recovery):
    is_killed = threading.Event()
    call_counter = itertools.count()

    def block_later_calls(request):
        if next(call_counter) >= 3:
            is_killed.wait(30)

    with FakeLineage() as server:
        server.method_faults["CreateLineageEvent"] = block_later_calls
        arguments = [*map(str, make_google_arguments(server)), "--column-links"]
        with subprocess.Popen([sys.executable, "-m", "bq_lineage", *arguments]) as process:
            wait_until(lambda: len(server.method_calls) > 8 and server.column_links)
            process.kill()
        assert 0 < len(server.column_links) < len(fixture_links[1])
        server.method_faults["CreateLineageEvent"] = None
        assert run_cli(*(["flush"] if recovery == "flush" else arguments)).exit_code == 0
        assert (server.table_links, server.column_links) == fixture_links
        is_killed.set()
        call_count = server.call_count
        assert (run_cli(*arguments).exit_code, server.call_count) == (0, call_count)


def test_column_links_are_off_by_default_and_can_be_added_to_sent_events(fixture_links):
    with FakeLineage() as server:
        run_cli(*make_google_arguments(server))
        assert (server.table_links, server.method_calls) == (fixture_links[0], [])
        event_count = len(server.events)
        assert run_cli(*make_google_arguments(server), "--column-links").exit_code == 0
        call_count = server.call_count
        run_cli(*make_google_arguments(server), "--column-links")
    assert (server.column_links, len(server.events), server.call_count) == (fixture_links[1], event_count, call_count)


def test_failed_script_links_only_its_committed_write(tmp_path):
    jobs = [job for job in history.HISTORY if "script_refunds" in json.dumps(job)]
    with FakeLineage() as server:
        arguments = "--to", "gcp", "--to", "-", "--endpoint", server.endpoint
        result = run_cli("replay", history.write_jobs(tmp_path / "jobs.json", jobs), *arguments)
    assert [event["eventType"] for event in parse_events(result.stdout) if event["outputs"]] == ["START", "FAIL"]
    assert server.table_links == {(f"bigquery:{history.CHARGES}", f"bigquery:{history.REFUNDS}")}


@pytest.mark.parametrize("event_type", ["START", "FAIL", "ABORT"])
def test_only_google_receives_unfinished_work_without_datasets(event_type, tmp_path):
    event = make_event(1, event_type)
    with FakeLineage() as server:
        deliver_events(event, server, to=["gcp", tmp_path / "events.jsonl"])
    assert server.events == [event | {"inputs": [], "outputs": []}]
    assert server.calls[0].parent == "projects/acme-dw/locations/us"
    assert parse_events((tmp_path / "events.jsonl").read_text()) == [event]


def test_datasets_that_another_producer_lists_only_in_start_are_linked_on_completion():
    events = [make_event(1, "START"), make_event(1, inputs=[]), make_event(2, "START"), make_event(2, "FAIL")]
    with FakeLineage() as server:
        deliver_events(events, server)
    assert server.table_links == {("bigquery:acme-raw.shop.orders", "bigquery:acme-dw.mart.t1")}


def test_update_deletes_only_superseded_links_of_its_own_run():
    first_sources = [f"s{index}" for index in range(250)]
    with FakeLineage() as server:
        server.max_page_size = 2
        deliver_events([make_write_event(1, first_sources), make_write_event(2, ["other"])], server)
        assert server.method_calls == []
        delete_faults = iter([GrpcFault(store_event=True)])
        server.method_faults["DeleteLineageEvent"] = lambda request: next(delete_faults, None)
        report = deliver_events(make_write_event(1, ["s7", "new"]), server)
        assert deliver_events(make_write_event(1, first_sources), server).already_sent == 1
    assert (report.updated, report.remedies, get_source_tables(server)) == (1, (), ["new", "other", "s7"])


@pytest.mark.parametrize(
    "update",
    [
        make_write_event(1, ["a", "b", "c"]),
        make_write_event(1, ["a"], errors=["statement"]),
        make_write_event(1, ["a"], evidence="declared"),
        make_write_event(1, ["a"], evidence="possible"),
        make_write_event(1, ["a"]) | {"eventType": "FAIL"},
        make_write_event(1, ["a"], target="acme-dw.mart.second") | {"run": make_event(1)["run"]},
    ],
)
def test_update_that_disproves_no_edge_deletes_nothing(update):
    with FakeLineage() as server:
        deliver_events(make_write_event(1, ["a", "b"], evidence="declared"), server)
        assert deliver_events(update, server).updated == 1
    assert list_requests(server, "DeleteLineageEvent") == []


@pytest.mark.parametrize("method_name", ["ListLineageEvents", "DeleteLineageEvent"])
def test_missing_delete_permission_is_logged_once_and_updates_are_delivered(method_name, caplog):
    with FakeLineage() as server:
        server.method_faults[method_name] = GrpcFault("PERMISSION_DENIED")
        deliver_events([make_write_event(number, ["old"]) for number in range(5)], server)
        report = deliver_events([make_write_event(number, ["new"]) for number in range(5)], server)
    assert (report.updated, report.waiting, report.rejected, get_source_tables(server)) == (5, 0, 0, ["new", "old"])
    assert caplog.text.count("--role=roles/datalineage.editor") == 1


@pytest.mark.parametrize(
    ("errors", "expected_paths"),
    [((), [("x", "x"), ("z", "y")]), (["column"], [("x", "x"), ("x", "x"), ("y", "y"), ("z", "y")])],
)
def test_update_replaces_column_links_unless_its_columns_are_incomplete(errors, expected_paths):
    with FakeLineage() as server:
        first_event = make_write_event(1, ["a"], columns={"x": "a.x", "y": "a.y"}, errors=errors)
        deliver_events(first_event, server, column_links=True)
        update = make_write_event(1, ["a"], columns={"x": "a.x", "y": "a.z"}, errors=errors)
        deliver_events(update, server, column_links=True)
    assert get_column_paths(server) == expected_paths


def test_column_links_are_written_100_per_call_with_derived_ids_and_field_paths(tmp_path):
    columns = {f"c{index}": f"a.c{index}" for index in range(248)} | {"s.net": "a.pay.net", "deep": "a" + ".f" * 25}
    event = make_write_event(1, ["a"], columns=columns, target="example.com:acme.mart.order lines")
    with FakeLineage() as server, FakeLineage() as second_server:
        deliver_events(event, server, column_links=True)
        deliver_events(event, second_server, column_links=True, state=tmp_path)
    requests = list_requests(server, "CreateLineageEvent")
    assert [len(request.lineage_event.links) for request in requests] == [100, 100, 50]
    assert len({request.request_id for request in requests}) == 3
    assert requests == list_requests(second_server, "CreateLineageEvent")
    assert server.events == [event]
    target = "bigquery:`example.com:acme`.mart.`order lines`"
    assert server.table_links == {("bigquery:p.d.a", target)}
    assert server.column_links[-2:] == [
        ("bigquery:p.d.a", ("f",) * 20, target, ("deep",), "OTHER"),
        ("bigquery:p.d.a", ("pay", "net"), target, ("s", "net"), "EXACT_COPY"),
    ]


def test_column_links_are_sent_when_they_change_and_every_seven_days():
    events = [make_write_event(day, ["a"], columns={"x": "a.x" if day < 17 else "a.y"}, day=day) for day in range(20)]
    with FakeLineage() as server:
        for start in range(0, 20, 5):
            assert deliver_events(events[start : start + 5], server, column_links=True).sent == 5
    send_times = [
        request.lineage_event.start_time.ToDatetime(UTC) for request in list_requests(server, "CreateLineageEvent")
    ]
    assert sorted((time - START_TIME).days for time in send_times) == [0, 7, 14, 17]


def test_column_links_have_their_own_quota(monkeypatch):
    monkeypatch.setattr(quota, "get_write_quota", lambda location: 4)
    wide_event = make_write_event(0, ["a"], columns={f"c{index}": "a.x" for index in range(600)})
    with FakeLineage() as server, make_emitter(server, column_links=True, rate=None, tasks=2) as emitter:
        emitter.emit(wide_event)
        wait_until(lambda: "quota for CreateLineageEvent" in str(emitter.report.remedies))
        emitter.emit(make_event(1))
        wait_until(lambda: emitter.report.sent)
        assert emitter.close(0).waiting == 1
    assert len(server.method_calls) == 2


@pytest.mark.parametrize("code", ["INVALID_ARGUMENT", "PERMISSION_DENIED", "UNIMPLEMENTED"])
def test_rejected_column_links_do_not_affect_table_links(code):
    events = [make_write_event(1, ["a"], columns={"x": "a.x"}), make_write_event(2, ["b"])]
    with FakeLineage() as server:
        server.method_faults["CreateLineageEvent"] = GrpcFault(code)
        report = deliver_events(events, server, column_links=True)
        assert (report.sent, report.rejected, get_source_tables(server)) == (1, 1, ["a", "b"])
        assert "table links were stored, but not its column links" in report.remedies[0]
        server.method_faults.clear()
        deliver_events(events, server, column_links=True)
    assert (get_column_paths(server), len(server.events)) == ([("x", "x")], 2)


def test_track_sends_column_links():
    with FakeWarehouse() as bigquery, FakeLineage() as server:
        client = bigquery.create_client()
        with track(client, to="gcp", endpoints=[server.endpoint], location="US", column_links=True):
            client.query_and_wait("INSERT `p.d.t` (id) SELECT id + 1 FROM `p.d.source`")
    assert server.column_links == [("bigquery:p.d.source", ("id",), "bigquery:p.d.t", ("id",), "OTHER")]


@pytest.mark.parametrize("name", ["acme-dw.my-cat.ns.t", "example.com:acme-dw.my-cat.ns.t"])
def test_lakehouse_table_does_not_fail_its_event(name):
    event = make_write_event(1, ["a", "cat.ns.b"], columns={"x": "a.x"}, target=name)
    with FakeLineage() as server:
        report = deliver_events(event, server, column_links=True)
    target = f"custom:bigquery:{name}"
    assert (report.sent, server.calls[0].parent) == (1, f"projects/{name.removesuffix('.my-cat.ns.t')}/locations/us")
    assert server.table_links == {("bigquery:p.d.a", target), ("custom:bigquery:p.d.cat.ns.b", target)}
    assert [link[2] for link in server.column_links] == [target]


def test_origin_names_project_and_location_of_request():
    with FakeLineage() as server:
        arguments = "--to", "gcp://acme-catalog/europe-west1", "--endpoint", server.endpoint, "--origin", "BIGQUERY"
        assert run_cli(*DATAFORM_ARGUMENTS, *arguments).exit_code == 0
    origin_names = {event["job"]["facets"]["gcp_lineage"]["origin"]["name"] for event in server.events}
    assert origin_names == {"projects/acme-catalog/locations/europe-west1"}


@pytest.mark.parametrize("run_id_version", [5, 7])
@pytest.mark.parametrize("executed_tables", ["x", "xy"])
def test_child_jobs_remove_links_of_branches_that_did_not_run(executed_tables, run_id_version, tmp_path):
    statements = {table: f"INSERT `p.d.{table}` (id) SELECT id FROM `p.d.source`" for table in "xyz"}
    sql = "".join(f"IF RAND() < 0.5 THEN {statement}; END IF;\n" for statement in statements.values())
    steps = [(statements[table], "INSERT", ["p.d.source"], f"p.d.{table}") for table in executed_tables]
    jobs = history.build_script_jobs("branches", sql, steps)
    with FakeLineage() as server, FakeLineage() as fresh_server:

        def replay_jobs(jobs, server):
            path = history.write_jobs(tmp_path / "jobs.json", jobs)
            options = "--to=gcp", "--endpoint", server.endpoint, "--run-id-version", run_id_version, "--column-links"
            assert run_cli("replay", path, *options).exit_code == 0
            return "".join(sorted(target[-1] for _, target in server.table_links))

        assert replay_jobs(jobs[:1], server) == "xyz"
        assert replay_jobs(jobs, server) == replay_jobs(jobs, fresh_server) == executed_tables
        call_count = server.call_count
        assert replay_jobs(jobs, server) == replay_jobs(jobs[:1], server) == executed_tables
    assert (server.call_count, server.column_links) == (call_count, fresh_server.column_links)
    assert "ABORT" in {event["eventType"] for event in validate_events(server.events)}
    assert "ABORT" not in {event["eventType"] for event in fresh_server.events}


@pytest.mark.parametrize("is_table_created", [True, False])
def test_failed_action_links_its_table_only_if_child_job_created_it(is_table_created, tmp_path):
    query = "SELECT id FROM `p.d.source`"
    create = f"create or replace table `p.d.t` as {query}"
    post_operation = "ASSERT (SELECT COUNT(*) FROM `p.d.t`) > 0"
    target = {"database": "p", "schema": "d", "name": "t"}
    graph = {"tables": [{"type": "table", "target": target, "query": query, "postOps": [post_operation]}]}
    (tmp_path / "graph.json").write_text(json.dumps(graph | {"projectConfig": {"defaultDatabase": "p"}}))
    steps = [(create, "CREATE_TABLE_AS_SELECT", ["p.d.source"], "p.d.t"), (post_operation, "ASSERT", ["p.d.t"], None)]
    jobs = history.build_script_jobs(
        "dataform-1", f"{create};\n{post_operation}", steps[: 1 + is_table_created], error=("invalidQuery", "Failed")
    )
    with FakeLineage() as server:
        options = "--graph", tmp_path / "graph.json", "--to=gcp", "--endpoint", server.endpoint
        run_cli("replay", history.write_jobs(tmp_path / "jobs.json", jobs), *options)
    assert [(event["eventType"], event["job"]["namespace"]) for event in server.events[1:]] == [("FAIL", "dataform")]
    assert get_source_tables(server) == ["source"] * is_table_created
