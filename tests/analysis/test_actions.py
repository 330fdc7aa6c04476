import json

from benchmarks.graphs import generate_graph
from bq_lineage import read_dataform
from bq_lineage.model import Dataset, Schema, SchemaField
from tests import history
from tests.fakes.bigquery import FakeBigQuery
from tests.work import (
    NOON,
    build_declared_events,
    build_events,
    get_column_sources,
    get_evidence,
    get_final_events,
    get_output_names,
    get_table_edges,
    make_action,
    make_table,
    make_target,
    write_graph,
)


def test_sql_takes_precedence_over_declared_dependencies(tmp_path):
    events = build_declared_events(
        tmp_path, tables=[make_table("a", "SELECT 1 AS x"), make_table("b", "SELECT y FROM p.raw.t", ["a"])]
    )
    assert get_table_edges(events.values()) == {("p.raw.t", "p.d.b")}


def test_star_resolves_through_undeclared_dependencies_in_any_order(tmp_path):
    chain = [make_table(f"t{index}", f"SELECT * FROM p.d.t{index - 1}") for index in range(8, 0, -1)]
    events = build_declared_events(tmp_path, tables=[*chain, make_table("t0", "SELECT 1 AS x")])
    assert get_column_sources(events["p.d.t8"]) == {"x": {"p.d.t7.x"}}


def test_tables_that_read_each_other_are_both_analyzed(tmp_path):
    events = build_declared_events(
        tmp_path, tables=[make_table("a", "SELECT x FROM p.d.b"), make_table("b", "SELECT x FROM p.d.a")]
    )
    assert get_table_edges(events.values()) == {("p.d.a", "p.d.b"), ("p.d.b", "p.d.a")}


def test_disabled_table_still_provides_its_schema(tmp_path):
    tables = [make_table("a", "SELECT 1 AS x", disabled=True), make_table("b", "SELECT * FROM p.d.a", ["a"])]
    events = build_declared_events(tmp_path, tables=tables)
    assert "p.d.a" not in events
    assert get_column_sources(events["p.d.b"]) == {"x": {"p.d.a.x"}}


def test_schemas_argument_resolves_star_on_source_table(tmp_path):
    path = write_graph(tmp_path, tables=[make_table("a", "SELECT * FROM p.raw.t")])
    schemas = {Dataset("bigquery", "p.raw.t"): Schema((SchemaField("Id", "INT64"),))}
    assert "extractionError" in get_final_events(build_events(read_dataform(path)))["p.d.a"]["run"]["facets"]
    assert get_column_sources(get_final_events(build_events(read_dataform(path, schemas=schemas)))["p.d.a"]) == {
        "Id": {"p.raw.t.Id"}
    }


def test_procedure_writes_belong_to_calling_action(tmp_path):
    create_routine = "CREATE PROCEDURE p.d.load() BEGIN INSERT p.d.o (x) SELECT x FROM p.raw.t; END"
    operations = [
        make_action("call", queries=["CALL p.d.load()"]),
        make_action("load", queries=[create_routine], hasOutput=True),
    ]
    events = build_declared_events(tmp_path, operations=operations)
    assert get_table_edges([events["p.d.call"]]) == {("p.raw.t", "p.d.o")}
    assert events["p.d.load"]["outputs"] == []


def test_both_incremental_queries_count_when_executed_one_is_unknown(tmp_path):
    post_operations = ["INSERT p.d.log (n) SELECT COUNT(*) FROM p.raw.new"]
    incremental_fields = {"incrementalQuery": "SELECT b, a FROM p.raw.new", "incrementalPostOps": post_operations}
    events = build_declared_events(
        tmp_path, tables=[make_table("t", "SELECT a, b FROM p.raw.old", type="incremental", **incremental_fields)]
    )
    assert get_column_sources(events["p.d.t"])["a"] == {"p.raw.old.a", "p.raw.new.a"}
    assert "lifecycleStateChange" not in events["p.d.t"]["outputs"][0]["facets"]
    assert get_evidence(events["p.d.t.p.d.log"]) == "possible"


def test_trailing_comment_does_not_hide_next_statement(tmp_path):
    events = build_declared_events(
        tmp_path, tables=[make_table("t", "SELECT x FROM p.raw.t -- end", postOps=["DELETE p.d.o WHERE true"])]
    )
    assert get_output_names(events.values()) == {"p.d.t", "p.d.o"}


def test_declared_dependencies_are_used_only_for_unresolved_sql(tmp_path):
    events = build_declared_events(
        tmp_path,
        tables=[make_table("a", "SELECT 1 AS x"), make_table("b", "\nSELECT FROM FROM", ["a", "check", "grant"])],
        assertions=[make_action("check", ["a"], query="SELECT x FROM p.d.a")],
        operations=[make_action("grant", queries=["GRANT `r` ON TABLE p.d.a TO 'group:g'"])],
    )
    assert get_table_edges(events.values()) == {("p.d.a", "p.d.b")}
    assert get_evidence(events["p.d.b"]) == "declared"
    assert events["p.d.b"]["run"]["facets"]["extractionError"]["errors"][0]["line"] in (1, 2)


def test_assertion_has_inputs_and_no_output(tmp_path):
    assertion = make_action("check", ["a"], query="SELECT x FROM p.d.a WHERE x < 0", parentAction=make_target("a"))
    event = build_declared_events(tmp_path, tables=[make_table("a", "SELECT 1 AS x")], assertions=[assertion])[
        "p.d.check"
    ]
    assert [source["name"] for source in event["inputs"]] == ["p.d.a"]
    assert event["outputs"] == []


def test_routine_is_neither_declared_input_nor_declared_output(tmp_path):
    dynamic_sql, create_routine = "EXECUTE IMMEDIATE @statement", "CREATE FUNCTION p.d.f(x INT64) AS (x)"
    operations = [make_action("f", ["a"], queries=[create_routine, dynamic_sql], hasOutput=True)]
    operations.append(make_action("o", ["a", "f"], queries=[dynamic_sql], hasOutput=True))
    events = build_declared_events(tmp_path, tables=[make_table("a", "SELECT 1 AS x")], operations=operations)
    assert get_table_edges(events.values()) == {("p.d.a", "p.d.o")}


def test_pre_operation_on_target_does_not_hide_unresolved_query(tmp_path):
    unparsable_table = make_table(
        "t", "SELECT FROM FROM", ["a"], preOps=["DELETE p.d.t WHERE x IN (SELECT x FROM p.raw.gone)"]
    )
    event = build_declared_events(tmp_path, tables=[make_table("a", "SELECT 1 AS x"), unparsable_table])["p.d.t"]
    assert (get_table_edges([event]), get_evidence(event)) == (
        {("p.d.a", "p.d.t"), ("p.raw.gone", "p.d.t")},
        "declared",
    )


def test_appending_data_preparation_writes_error_table_and_does_not_overwrite(tmp_path):
    members = {"query": "FROM p.raw.t |> SELECT x", "errorTable": make_target("bad"), "load": {"append": {}}}
    events = build_declared_events(tmp_path, dataPreparations=[make_action("clean", **members)])
    assert get_table_edges(events.values()) == {("p.raw.t", "p.d.clean"), ("p.raw.t", "p.d.bad")}
    assert "lifecycleStateChange" not in events["p.d.clean"]["outputs"][0]["facets"]


def test_property_graph_has_edges_in_execution_graph(tmp_path):
    tasks = [{"statement": "CREATE OR REPLACE PROPERTY GRAPH `p.d.g` NODE TABLES (p.d.a KEY (x))"}]
    events = build_declared_events(tmp_path, actions=[make_action("g", ["a"], type="propertyGraph", tasks=tasks)])
    assert get_table_edges(events.values()) == {("p.d.a", "p.d.g")}


def read_dynamic_action_event(tmp_path, monkeypatch, bigquery):
    dynamic_sql = "EXECUTE IMMEDIATE (SELECT statement FROM p.raw.plans)"
    path = write_graph(tmp_path, operations=[make_action("dynamic", queries=[dynamic_sql])])
    (tmp_path / "run.log").write_text(
        "Operation completed successfully:  d.dynamic \n \t jobId: dataform-1,\n \t Bytes billed: 0 B\n"
    )
    step = ("INSERT p.d.o (x) SELECT * FROM p.raw.t", "INSERT", ["p.raw.t"], "p.d.o")
    bigquery.add_jobs(*history.build_script_jobs("dataform-1", dynamic_sql, [step]))
    bigquery.add_table("p.raw.t", [{"name": "id", "type": "INTEGER"}])
    for name, value in bigquery.env.items():
        monkeypatch.setenv(name, value)
    runs = read_dataform(path, results=tmp_path / "run.log", project=history.PROJECT, fetch=True)
    return get_final_events(build_events(runs))["p.d.dynamic"]


def test_fetched_jobs_and_schemas_resolve_dynamic_sql(tmp_path, monkeypatch):
    with FakeBigQuery() as bigquery:
        event = read_dynamic_action_event(tmp_path, monkeypatch, bigquery)
    assert get_table_edges([event]) == {("p.raw.t", "p.d.o")}
    assert get_evidence(event) == "job"
    assert get_column_sources(event) == {"x": {"p.raw.t.id"}}


def test_workers_do_not_change_result(tmp_path):
    graph = generate_graph(330, seed=1)
    for entry in graph["tables"][::7]:
        entry["dependencyTargets"] = []
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    serial_runs, parallel_runs = (
        list(read_dataform(tmp_path / "graph.json", event_time=NOON, workers=index)) for index in (0, 1)
    )
    assert [(run.flows, run.unresolved) for run in parallel_runs] == [
        (run.flows, run.unresolved) for run in serial_runs
    ]
