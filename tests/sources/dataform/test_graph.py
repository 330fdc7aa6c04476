import gzip
import json
import shutil

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.graph import read_graph
from tests.fakes.dataform_cli import DataformWarehouse, needs_dataform
from tests.fakes.dataform_files import FIXTURES, make_action, make_table, make_target, write_file, write_graph

GRAPH_TEXT = (FIXTURES / "graph.json").read_text()


def index_by_action_name(graph):
    return {action.target.name.rpartition(".")[2]: action for action in graph.actions}


def get_names(datasets):
    return [dataset.name for dataset in datasets]


@pytest.fixture(scope="module")
def shop_graph():
    return read_graph(FIXTURES / "graph.json")


def test_compiled_graph_has_settings_and_declarations(shop_graph):
    assert (shop_graph.default_project, shop_graph.default_dataset, shop_graph.location) == (
        "acme-analytics",
        "shop",
        "US",
    )
    assert shop_graph.core_version == "3.5.0"
    assert dict(shop_graph.variables)["exportBucket"] == "acme-exports"
    assert "acme-raw.web_analytics.events_*" in get_names(shop_graph.declarations)
    assert len(shop_graph.actions) == 28


def test_table_actions_have_kind_queries_and_descriptions(shop_graph):
    actions = index_by_action_name(shop_graph)
    assert [actions[name].kind for name in ("orders", "stg_orders", "daily_sales")] == [
        "table",
        "view",
        "materialized view",
    ]
    events = actions["stg_web_events"]
    customers = actions["customers"]
    assert "2025-01-01" in events.full_query.pre_operations[0]
    assert "MAX(occurred_at)" in events.incremental_query.pre_operations[0]
    assert customers.incremental_query is None
    assert "GRANT" in customers.full_query.post_operations[0]
    assert ("home.country", "ISO 3166 code.") in customers.column_descriptions
    assert (customers.file, customers.tags) == ("definitions/marts/customers.sqlx", ("daily", "pii"))
    assert actions["legacy_orders"].disabled
    assert actions["monthly_revenue"].target.name == "acme-finance.reporting.monthly_revenue"


def test_only_actions_that_write_their_target_have_outputs(shop_graph):
    actions = index_by_action_name(shop_graph)
    assert get_names(actions["basket_pairs"].outputs) == ["acme-analytics.shop.basket_pairs"]
    assert [actions[name].outputs for name in ("export_audience", "orders_have_customers", "churn_review")] == [()] * 3
    assert get_names(actions["clean_deliveries"].outputs) == [
        "acme-analytics.shop_staging.clean_deliveries",
        "acme-analytics.shop_staging.clean_deliveries_errors",
    ]
    assert len(actions["customer_segments"].statements) == 2
    assert actions["shop_orders_assertions_uniqueKey_0"].asserted_table == actions["orders"].target


def test_execution_graph_has_same_actions_as_compiled_graph(shop_graph):
    def summarize_action(action):
        return action.type, action.kind, action.outputs, action.dependencies, action.disabled, action.file

    compiled_actions = index_by_action_name(shop_graph)
    execution_actions = index_by_action_name(read_graph(FIXTURES / "execution.json"))
    assert compiled_actions.keys() - execution_actions.keys() == {"churn_review", "clean_deliveries"}
    assert all(
        summarize_action(execution_actions[name]) == summarize_action(compiled_actions[name])
        for name in execution_actions
    )
    assert "merge `acme-analytics.shop.orders`" in execution_actions["orders"].statements[0]
    assert execution_actions["orders_have_customers"].full_query == compiled_actions["orders_have_customers"].full_query


def test_version_2_inline_tables_are_omitted_and_where_clause_is_applied(tmp_path):
    tables = [
        make_table("d.inlined", type="inline"),
        make_table("d.log", type="incremental", where="x > 0", fileName="definitions\\log.sqlx"),
        make_action("d.enum_number", enumType=3, query="SELECT 1"),
        make_action("d.enum_name", enumType="VIEW", query="SELECT 1"),
    ]
    actions = index_by_action_name(read_graph(write_graph(tmp_path, tables=tables)))
    assert {name: action.kind for name, action in actions.items()} == {
        "log": "table",
        "enum_number": "view",
        "enum_name": "view",
    }
    assert actions["log"].incremental_query.query.endswith("where x > 0")
    assert actions["log"].file == "definitions/log.sqlx"


def test_property_graphs_and_yaml_preparations_have_sources(tmp_path):
    property_graph = make_action(
        "d.social",
        entities=[{"dataSource": make_target("d.people")}],
        relationships=[{"dataSource": make_target("q.e.knows")}],
        graphBody="NODE TABLES (d.people)",
    )
    nodes = "nodes:\n- source: {table: {project: q, dataset: e, table: raw}}\n- source: {nodeId: one}\n"
    preparations = [
        make_action("d.clean", dataPreparationYaml=nodes),
        make_action("d.invalid", dataPreparationYaml="nodes: ["),
    ]
    actions = index_by_action_name(
        read_graph(write_graph(tmp_path, propertyGraphs=[property_graph], dataPreparations=preparations))
    )
    assert get_names(actions["social"].sources) == ["p.d.people", "q.e.knows"]
    assert actions["social"].statements == ("CREATE OR REPLACE PROPERTY GRAPH `p.d.social` NODE TABLES (d.people)",)
    assert get_names(actions["clean"].sources) == ["q.e.raw"]
    assert actions["invalid"].sources == ()


def test_jit_action_has_no_compiled_query(tmp_path):
    [jit_action] = read_graph(write_graph(tmp_path, tables=[make_table("d.jit", query="", jitCode="() => 1")])).actions
    assert (jit_action.full_query, jit_action.disabled) == (None, False)


def test_suffixes_apply_to_default_project_and_dataset(tmp_path):
    graph = read_graph(write_graph(tmp_path, {"databaseSuffix": "dev", "schemaSuffix": "pr7"}))
    assert (graph.default_project, graph.default_dataset) == ("p_dev", "d_pr7")


def test_graph_without_default_project_requires_project_argument(tmp_path):
    table_without_project = {**make_table("d.t"), "target": {"schema": "d", "name": "t"}}
    file = write_graph(tmp_path, {"defaultDatabase": ""}, tables=[table_without_project])
    assert read_graph(file, project="billing").actions[0].target.name == "billing.d.t"
    with pytest.raises(LineageError, match="--project"):
        read_graph(file)


@pytest.mark.parametrize(
    "encode_graph",
    [
        lambda text: ('{"level":"INFO","message":"Configuring logger"}\n' + text).encode(),
        lambda text: ('hello\n{ a: 1 }\n{\n  "tables": 3\n}\n{"unclosed": \n[\n\n' + text + "\nnpm notice\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: b"  " + json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["version 2's logger", "console.log", "PowerShell", "byte-order mark", "one line", "gzip"],
)
def test_graph_is_read_regardless_of_encoding_and_surrounding_output(tmp_path, shop_graph, encode_graph):
    (tmp_path / "graph.json").write_bytes(encode_graph(GRAPH_TEXT))
    assert read_graph(tmp_path / "graph.json") == shop_graph


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRAPH_TEXT[:20000], "truncated at line"),
        (GRAPH_TEXT[: GRAPH_TEXT.index("},", 20000) + 1], "truncated"),
        ("{\n", "truncated"),
        (GRAPH_TEXT.replace('"disabled": true', '"disabled": nope', 1), "invalid at line"),
        (GRAPH_TEXT + GRAPH_TEXT, "contains 2"),
        ("", "empty"),
        ('{"name": "shop", "dependencies": {}}', "not a Dataform graph"),
        ("[1, 2]", "not a Dataform graph"),
        ("SELECT 1", "not a Dataform graph"),
        ("Compiling...\n\nCompiled 26 action(s).\n", "without --json"),
        ("Dataform encountered an error: no such directory", "an error from Dataform"),
        ((FIXTURES / "run.log").read_text(), "--results"),
        ((FIXTURES / "run-result.json").read_text(), "--results"),
        ('{"projectConfig": {}, "tables": [{"query": "hunter2"}]}', "`tables.0.target` is missing"),
        ('{"projectConfig": {}, "tables": "hunter2"}', "`tables` has an invalid value"),
        ('{"projectConfig": {"warehouse": "snowflake"}}', "not BigQuery"),
        ('{"projectConfig": ' + "[" * 100_000, "limit of 100 levels"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_graph_file_error_names_path_and_cause(tmp_path, text, message):
    with pytest.raises(LineageError, match=message) as raised:
        read_graph(write_file(tmp_path / "input", text))
    assert str(raised.value).startswith(str(tmp_path / "input"))
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_compile_errors_are_reported_by_file_before_graph_is_validated(tmp_path):
    errors = {"compilationErrors": [{"fileName": "definitions/a.sqlx", "message": "hunter2"}]}
    with pytest.raises(LineageError, match=r"compile errors in definitions/a\.sqlx\. Run"):
        read_graph(write_graph(tmp_path, tables=[{}], graphErrors=errors))


def test_duplicate_target_is_an_error(tmp_path):
    with pytest.raises(LineageError, match=r"2 actions have the target p\.d\.t"):
        read_graph(write_graph(tmp_path, tables=[make_table("d.t"), make_table("d.t")]))


def test_directory_requires_project_settings_and_installed_cli(tmp_path, monkeypatch):
    with pytest.raises(LineageError, match="not a Dataform project"):
        read_graph(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LineageError, match="npm install -g @dataform/cli"):
        read_graph(FIXTURES / "shop")


@needs_dataform
def test_project_directory_is_compiled_by_real_cli(tmp_path, monkeypatch, shop_graph):
    with DataformWarehouse() as warehouse:
        project_directory = warehouse.prepare_project(shutil.copytree(FIXTURES / "shop", tmp_path / "shop"))
        monkeypatch.setenv("PATH", warehouse.env["PATH"])
    write_file(project_directory / "definitions/noise.js", "console.log({ loaded: true });")
    assert read_graph(project_directory) == shop_graph

    write_file(
        project_directory / "definitions/broken.sqlx", 'config { type: "view" }\nSELECT * FROM ${ref("nothing")}'
    )
    with pytest.raises(LineageError, match=r"compile errors in .*definitions/broken\.sqlx"):
        read_graph(project_directory)

    shutil.rmtree(project_directory / "node_modules")
    with pytest.raises(LineageError, match=r"`dataform compile` failed: .*dataform install"):
        read_graph(project_directory)
