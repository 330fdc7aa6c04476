"""Apply the rules in Marquez's source code to the events: how it names jobs, and which column edges it keeps."""

from bq_lineage import read_dataform, read_sql
from bq_lineage.model import Parent
from tests import history
from tests.work import (
    FIXTURES,
    NOON,
    build_declared_events,
    build_events,
    get_final_events,
    make_action,
    make_table,
    replay_jobs,
    write_graph,
)

TWO_WRITES = ["INSERT p.d.first (x) SELECT x FROM p.d.a", "INSERT p.d.second (x) SELECT x FROM p.d.b"]


def find_duplicated_parents(events):
    """Return the parents that Marquez would create again, because their stored name is not the one in a facet."""
    stored_names, duplicated_names = {}, set()
    for event in events:
        name = event["job"]["name"]
        if parent := event["run"]["facets"].get("parent"):
            parent_name = parent["job"]["name"]
            if stored_names.setdefault(parent["run"]["runId"], parent_name) != parent_name:
                duplicated_names.add(parent_name)
            name = f"{parent_name}.{name.removeprefix(f'{parent_name}.')}"
        stored_names[event["run"]["runId"]] = name
    return duplicated_names


def get_schema_fields(dataset):
    return dataset.get("facets", {}).get("schema", {}).get("fields")


def get_column_names(dataset):
    return [field["name"] for field in get_schema_fields(dataset) or ()]


def test_top_level_column_edges_of_complete_tables_are_kept_from_each_event_alone():
    runs = read_dataform(FIXTURES / "graph.json", results=FIXTURES / "run.log", schemas=FIXTURES / "schemas.json")
    kept_count, dropped_edges = 0, []
    for event in get_final_events(build_events(runs)).values():
        input_columns = {(dataset["name"], name) for dataset in event["inputs"] for name in get_column_names(dataset)}
        for output in filter(get_schema_fields, event["outputs"]):
            for column, field in output["facets"].get("columnLineage", {}).get("fields", {}).items():
                for source in field["inputFields"]:
                    if column in get_column_names(output) and (source["name"], source["field"]) in input_columns:
                        kept_count += 1
                    elif "." not in column + source["field"]:
                        dropped_edges.append((source["name"], source["field"], output["name"], column))
    assert dropped_edges == []
    assert kept_count > 50


def test_input_schema_equals_schema_that_its_writer_sent(tmp_path):
    descriptor = {"columns": [{"path": ["x"], "description": "Net"}]}
    tables = [make_table("a", "SELECT 1 AS x", actionDescriptor=descriptor), make_table("b", "FROM p.d.a", ["a"])]
    events = build_declared_events(tmp_path, tables=tables)
    expected_fields = [{"name": "x", "type": "INT64", "description": "Net"}]
    assert get_schema_fields(events["p.d.b"]["inputs"][0]) == expected_fields
    assert get_schema_fields(events["p.d.a"]["outputs"][0]) == expected_fields


def test_job_inputs_have_supplied_schemas(tmp_path):
    sql = f"INSERT p.d.o (id) SELECT customer_id FROM `{history.ORDERS}`"
    job = history.build_query_job("j", sql, "INSERT", [history.ORDERS], "p.d.o")
    assert "customer_id" in get_column_names(
        replay_jobs(tmp_path, job, schemas=FIXTURES / "schemas.json")[1]["inputs"][0]
    )
    assert get_schema_fields(replay_jobs(tmp_path, job)[1]["inputs"][0]) is None


def test_script_input_has_schema_from_earlier_script(tmp_path):
    (tmp_path / "1.sql").write_text("CREATE TABLE p.d.a AS SELECT 1 AS x")
    (tmp_path / "2.sql").write_text("CREATE TABLE p.d.b AS SELECT x FROM p.d.a")
    assert get_column_names(build_events(read_sql(tmp_path))[-1]["inputs"][0]) == ["x"]


def test_child_run_of_action_has_no_second_parent(tmp_path):
    operations = [make_action("same_dataset", queries=TWO_WRITES), make_action("other_dataset", queries=TWO_WRITES)]
    operations[1]["target"]["schema"] = "other"
    events = build_events(read_dataform(write_graph(tmp_path, operations=operations), event_time=NOON))
    assert find_duplicated_parents(events) == set()
    final_events = get_final_events(events)
    facets = final_events["p.other.other_dataset.p.d.first"]["run"]["facets"]
    assert facets["parent"]["run"]["runId"] == final_events["p.d"]["run"]["runId"]
    assert facets["bq_lineage"]["partOf"]["run"]["runId"] == final_events["p.other.other_dataset"]["run"]["runId"]


def test_child_run_of_scheduled_script_has_no_second_parent(tmp_path):
    (tmp_path / "script.sql").write_text(";".join(TWO_WRITES))
    task = Parent("01890000-0000-7000-8000-000000000000", "airflow", "dag.task")
    events = build_events(read_sql(tmp_path), parent=task)
    assert (len(events), find_duplicated_parents(events)) == (6, set())
