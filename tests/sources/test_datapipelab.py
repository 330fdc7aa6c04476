import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.names import format_dataset
from bq_lineage.sources.datapipelab.runs import read_pipeline_runs
from bq_lineage.tally import Tally
from tests.spec import validate_events

FIXTURES = Path(__file__).parents[2] / "fixtures" / "datapipelab"
NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
WEBHOOK_URL = "https://chat.example.com/in/7c1e9b"
PARAMS = {"PROJECT": "acme-data", "DAY": "2027-01-01", "WEBHOOK_URL": WEBHOOK_URL}
AZURE_HOST = "@acme.dfs.core.windows.net"


def read_runs(config, params=PARAMS, event_time=NOON, tally=None, **overrides):
    options = {"project": None, "location": "US", "event_time": event_time, "tally": tally or Tally(), **overrides}
    return read_pipeline_runs(config, params=params, **options)


def build_events(runs, sql=None):
    return validate_events(event for run in runs for event in LineagePayloadBuilder(sql).build(run))


def get_inputs_by_output(runs):
    """Map each output of `runs` to its inputs, as a consumer of the events would link them."""
    return {
        format_dataset(Dataset(output["namespace"], output["name"])): [
            format_dataset(Dataset(source["namespace"], source["name"])) for source in event["inputs"]
        ]
        for event in build_events(runs)
        for output in event["outputs"]
    }


def get_node_run(runs, name):
    return next(run for run in runs if run.task.name.endswith(f".{name}"))


def build_node(name, role, node_format, system=None, **options):
    return {"name": name, "type": role, "format": node_format, "options": options, **({role: system} if system else {})}


def build_hive_source(name, query):
    return build_node(name, "source", "hive", "hive", query=query)


def build_hive_sink(*parents, table="out"):
    return build_node("save", "sink", "hive", "spark", parents=parents, database="mart", table=table)


@pytest.fixture
def write_config(tmp_path):
    def write_nodes(*nodes):
        (path := tmp_path / "pipeline.json").write_text(json.dumps(nodes))
        return path

    return write_nodes


def test_each_node_kind_produces_exactly_the_expected_edges():
    assert get_inputs_by_output(read_runs(FIXTURES / "orders.json5")) == {
        "acme-data.mart.totals": ["acme-data.sales.payments"],
        "hive:mart.net_orders": ["hive:sales.orders", "hive:sales.returns"],
        "hive:mart.customers": ["acme-data.crm.customers"],
        "acme-data.mart.contacts": ["acme-data.crm.customers"],
        f"abfss://archive{AZURE_HOST}/stores": [f"abfss://lake{AZURE_HOST}/stores"],
        f"abfss://out{AZURE_HOST}/rates": ["acme-data.finance.rates"],
        "file:/exports/weather.csv": [],
    }


def test_each_node_is_child_run_of_pipeline():
    pipeline_event, *nodes = [
        event for event in build_events(read_runs(FIXTURES / "orders.json5")) if event["eventType"] == "COMPLETE"
    ]
    assert (pipeline_event["job"]["namespace"], pipeline_event["job"]["name"], len(nodes)) == (
        "datapipelab",
        "orders",
        18,
    )
    assert {event["run"]["facets"]["parent"]["run"]["runId"] for event in nodes} == {pipeline_event["run"]["runId"]}
    assert len({event["run"]["runId"] for event in nodes}) == 18
    names_without_datasets = {event["job"]["name"] for event in nodes if not event["inputs"] + event["outputs"]}
    assert names_without_datasets == {
        f"orders.{name}" for name in ("weather", "clear_staging", "announce", "upload", "notify")
    }


def test_bigquery_columns_reach_sinks_that_write_by_name_but_not_by_position():
    runs = read_runs(FIXTURES / "orders.json5")

    def get_column_sources(name):
        return {
            column.name: [source.field for source in column.sources]
            for column in get_node_run(runs, name).flows[0].columns
        }

    assert get_column_sources("refresh_totals") == {"customer_id": ["customer_id"], "total": ["amount"]}
    assert get_column_sources("publish_customers") == {"id": ["id"], "email": ["email"]}
    assert get_column_sources("store_customers") == {}


def test_schemas_expand_columns_of_whole_table_read():
    schemas = {Dataset("bigquery", "acme-data.finance.rates"): Schema((SchemaField("rate", "NUMERIC"),))}
    (flow,) = get_node_run(read_runs(FIXTURES / "orders.json5", schemas=schemas), "export_rates").flows
    assert [(column.name, column.sources[0].field) for column in flow.columns] == [("rate", "rate")]


def test_readme_syntax_is_supported():
    runs = read_runs(FIXTURES / "signups.json", {"DATABASE": "bank", "WEBHOOK_URL": WEBHOOK_URL})
    assert (get_inputs_by_output(runs), len(runs)) == ({"hive:reports.signups": ["hive:bank.accounts"]}, 5)


def test_node_with_type_spark_is_a_sink(write_config):
    sink_node = {**build_hive_sink("a"), "type": "spark", "sink": None}
    assert get_inputs_by_output(read_runs(write_config(build_hive_source("a", "SELECT * FROM db.t"), sink_node))) == {
        "hive:mart.out": ["hive:db.t"]
    }


def test_no_secret_reaches_event_even_with_masking_off(write_config):
    query = "SELECT aes_decrypt(x, '{DB_PASSWORD}') FROM db.t JOIN csv.`abfss://c@h/{SAS_TOKEN}/x` USING ({JOIN_KEY})"
    params = {"DB_PASSWORD": "tr0ub4dor", "SAS_TOKEN": "sv2027sig", "JOIN_KEY": "order_id"}
    runs = read_runs(FIXTURES / "orders.json5") + read_runs(
        write_config(build_hive_source("a", query), build_hive_sink("a")), params
    )
    text = json.dumps(build_events(runs, "verbatim"))
    assert not [secret for secret in ("7c1e9b", "loader-key", "wx-4f9a71c2", "tr0ub4dor", "sv2027") if secret in text]
    assert "USING (order_id)" in text


@pytest.mark.parametrize(
    ("nodes", "inputs", "unresolved_message"),
    [
        pytest.param(
            [
                build_hive_source("a", "SELECT * FROM db.t"),
                build_node("p", "processor", "query", query="SELECT * FROM A JOIN other"),
            ],
            ["hive:db.t", "hive:default.other"],
            None,
            id="view that is not listed in parents",
        ),
        pytest.param(
            [build_node("p", "processor", "query", query="SELECT * FROM p")],
            ["hive:default.p"],
            None,
            id="node with the same name as its table",
        ),
        pytest.param(
            [
                build_node("p", "processor", "query", query="SELECT * FROM a"),
                build_hive_source("a", "SELECT * FROM db.t"),
            ],
            ["hive:db.t"],
            None,
            id="sources run first",
        ),
        pytest.param(
            [
                build_node("a", "source", "x", "custom", table=["of", "its", "own"]),
                build_node("p", "processor", "query", parents=["a"], query="SELECT * FROM a JOIN its_view JOIN db.t"),
            ],
            ["hive:db.t"],
            "not all known",
            id="views of a custom parent are not tables",
        ),
        pytest.param(
            [
                build_node("a", "processor", "bigquery_api", query="SELECT x FROM `p.d.t`", return_as_spark_df=True),
                build_node("p", "processor", "query", query="SELECT * FROM a"),
            ],
            ["p.d.t"],
            None,
            id="BigQuery result as a view",
        ),
        pytest.param(
            [build_hive_source("p", "SELECT * FROM db.t JOIN {ENV}_db.u")],
            ["hive:db.t"],
            "not all known",
            id="missing parameter",
        ),
        pytest.param(
            [
                build_node(
                    "p", "source", "api", "spark", format="bigquery", table="select x from p.d.t", query="FROM p.d.u"
                )
            ],
            ["p.d.t"],
            None,
            id="connector query in the table option",
        ),
        pytest.param(
            [build_node("p", "source", "api", "spark", format="parquet", path="gs://in/x/*")],
            ["gs://in/x"],
            None,
            id="files",
        ),
        pytest.param(
            [build_node("p", "source", "api", "spark", format="jdbc", table="d.t")], [], "not all known", id="jdbc"
        ),
    ],
)
def test_sink_inputs_are_its_upstream_sources(write_config, nodes, inputs, unresolved_message):
    runs = read_runs(write_config(*nodes, build_hive_sink("p")))
    assert get_inputs_by_output(runs) == {"hive:mart.out": inputs}
    assert [unresolved_message in item.message for item in runs[-1].unresolved] == (
        [True] if unresolved_message else []
    )


def test_sink_writes_only_its_first_parent(write_config):
    runs = read_runs(
        write_config(
            build_hive_source("a", "SELECT * FROM db.t"),
            build_hive_source("b", "SELECT * FROM db.u"),
            build_hive_sink("b", "a"),
        )
    )
    assert get_inputs_by_output(runs) == {"hive:mart.out": ["hive:db.u"]}


def test_parents_are_used_when_sql_cannot_be_parsed(write_config):
    unparsable_node = build_node("p", "processor", "query", parents=["a"], query="SELECT FROM FROM")
    downstream_node = build_node("q", "processor", "query", query="SELECT * FROM p")
    runs = read_runs(
        write_config(
            build_hive_source("a", "SELECT * FROM db.t"), unparsable_node, downstream_node, build_hive_sink("q")
        )
    )
    assert (get_inputs_by_output(runs), runs[-1].flows[0].evidence) == ({"hive:mart.out": ["hive:db.t"]}, "declared")
    assert "could not be parsed" in get_node_run(runs, "p").unresolved[0].message


def test_missing_parameter_is_reported_and_produces_no_dataset():
    runs = read_runs(FIXTURES / "orders.json5", {}, project="elsewhere")
    assert not [
        name
        for item in get_inputs_by_output(runs).items()
        for name in (item[0], *item[1])
        if "PROJECT" in name or "elsewhere" in name
    ]
    assert "{PROJECT}" in get_node_run(runs, "refresh_totals").unresolved[0].message
    assert get_inputs_by_output(runs)["hive:mart.net_orders"] == ["hive:sales.orders", "hive:sales.returns"]


def test_node_of_unknown_type_is_skipped_with_warning(write_config, caplog):
    tally = Tally()
    runs = read_runs(
        write_config(build_node("p", "source", "query", "Oracle", query="SELECT * FROM t"), build_hive_sink("p")),
        tally=tally,
    )
    assert (get_inputs_by_output(runs), len(runs), tally.skipped) == (
        {"hive:mart.out": []},
        2,
        {"unknown node type": 1},
    )
    assert "node p" in caplog.text


def test_run_ids_are_stable_for_same_day_and_configuration():
    def get_run_ids(event_time=NOON, **params):
        return {
            event["run"]["runId"]
            for event in build_events(read_runs(FIXTURES / "orders.json5", PARAMS | params, event_time))
        }

    assert get_run_ids() == get_run_ids(NOON + timedelta(hours=3)) == get_run_ids(WEBHOOK_URL="rotated")
    assert get_run_ids().isdisjoint(get_run_ids(NOON + timedelta(days=1)) | get_run_ids(PROJECT="other"))


def test_run_id_is_stable_across_releases():
    pipeline_event = build_events(read_runs(FIXTURES / "orders.json5"))[0]
    assert pipeline_event["run"]["runId"] == "3a6f0aba-42f8-5aed-adc0-6e75ac3e59f9"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_supported(tmp_path, encoding):
    (path := tmp_path / "orders.json5").write_text((FIXTURES / "orders.json5").read_text(), encoding, newline="\r\n")
    assert read_runs(path) == read_runs(FIXTURES / "orders.json5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON5"),
        ('[\n{"name": {N}, "password": "hunter2"}]', r"json:2: not valid JSON5.*--param"),
        ('{"password": "hunter2"}', "a list of nodes"),
        ('["hunter2"]', "node 1: not a JSON object"),
        ('[{"name": "a", "type": "hunter2", "format": "hive"}]', "node 1: `type`"),
        ('[{"name": "a", "type": "sink", "format": "hive", "options": {"parents": "hunter2"}}]', "`parents`"),
        ('[{"name": "a", "type": "sink", "format": "hive", "options": {"parents": ["b"]}}]', "no node is named b"),
        pytest.param("[" * 100_000, "limit of 32 levels", id="very deep"),
        pytest.param("[" * 33 + "]" * 33, "limit of 32 levels", id="deep"),
        pytest.param("[//\n" + "1," * 2**17 + "]", "limit of 256 KiB for JSON5", id="large JSON5"),
        pytest.param(" " * 2**21, "limit of 1 MiB", id="large"),
    ],
)
def test_invalid_config_error_has_reason_and_no_values(tmp_path, text, message):
    (path := tmp_path / "pipeline.json").write_text(text)
    with pytest.raises(LineageError, match=message) as exception_info:
        read_runs(path)
    assert "hunter2" not in str(exception_info.value)
