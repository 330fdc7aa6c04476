"""The real datapipelab, and the real Spark, in the environment that DATAPIPELAB_ENV names."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.fakes.warehouse import FakeWarehouse
from tests.integrations.examples import read_doc_examples
from tests.integrations.reported import ReportedEvents, get_error_message, get_job_id

VIRTUAL_ENVIRONMENT = os.environ.get("DATAPIPELAB_ENV")
pytestmark = pytest.mark.skipif(not VIRTUAL_ENVIRONMENT, reason="DATAPIPELAB_ENV is not set; .ci/datapipelab makes one")

# A node creates its own client, which would look for default credentials.
PRELUDE = """
import google.auth, google.auth.credentials
google.auth.default = lambda *args, **options: (google.auth.credentials.AnonymousCredentials(), None)
from bq_lineage.integrations.datapipelab import run_pipeline
"""
CUSTOM_NODE_CODE = """
from google.cloud import bigquery
from bq_lineage import track

class Node:
    def __init__(self, spark, config):
        self.client = bigquery.Client("acme-billing")

    def custom_process(self):
        track.current().reads("gs://acme-in/rates")
        self.client.copy_table("p.d.rates", "p.d.backup").result()
        with track(self.client, job="step"):
            self.client.copy_table("p.d.rates", "p.d.second").result()
        return 42
"""
SPARK_PROGRAM = """
from pyspark.sql import SparkSession
spark = (
    SparkSession.builder.master("local[1]")
    .config(map={"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.sql.shuffle.partitions": "1"})
    .getOrCreate()
)
spark.sql("CREATE DATABASE shop")
spark.sql("CREATE TABLE shop.orders USING parquet AS SELECT 1 AS id")
spark.sql("CREATE TABLE shop.kept (id INT) USING parquet")
run_pipeline("pipeline.json", spark, to="events.jsonl")
print("rows", spark.table("shop.kept").count())
"""


def make_processor(name, node_format, **options):
    return {"name": name, "type": "processor", "format": node_format, "options": options}


def make_query_node(name, sql, **options):
    return make_processor(
        name, "bigquery_api", **{"project_name": "acme-billing", "return_as_spark_df": False, **options}, query=sql
    )


@pytest.fixture
def server():
    class SingleRowWarehouse(FakeWarehouse):
        def get_result_rows(self, job):
            return [{"id": 1}]

    with SingleRowWarehouse() as server:
        yield server


@pytest.fixture
def run_program(server, tmp_path):
    def run_program(code, *nodes):
        (tmp_path / "pipeline.json").write_text(json.dumps(nodes))
        python = str(Path(VIRTUAL_ENVIRONMENT).absolute() / "bin" / "python")
        env = {**os.environ, **server.env, "SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": python}
        env["PATH"] = os.pathsep.join([str(Path(python).parent), env["PATH"]])
        result = subprocess.run([python, "-c", PRELUDE + code], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (tmp_path / "events.jsonl").exists(), result.stderr
        return result, ReportedEvents(tmp_path / "events.jsonl")

    return run_program


def test_docs_example_reports_node_and_its_job(server, run_program):
    result, reported = run_program(*read_doc_examples("datapipelab.md", "python"))
    (job,) = reported.job_events
    assert (result.returncode, reported.edges) == (0, {("acme-data.raw.orders", "acme-data.mart.totals")})
    assert get_job_id(job) == server.submitted_jobs[0]["jobReference"]["jobId"]
    assert (reported.get_parent_name(job), reported.get_parent_name(reported.get_final_event("totals.refresh"))) == (
        "totals.refresh",
        "totals",
    )


def test_nodes_are_reported_until_first_failure(run_program, tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM_NODE_CODE)
    result, reported = run_program(
        'run_pipeline("pipeline.json", params={"T": "a"}, to="events.jsonl")',
        make_processor("touch", "shell", query="touch made_{T}"),
        make_processor("skipped", "spark", query="INSERT INTO never SELECT * FROM ran"),
        make_processor("mine", "custom", module_name="mine", module_path="mine", class_name="Node"),
        make_query_node("broken", "INSERT `p.d.{T}` (id) SELECT id FROM `p.d.missing`"),
        make_processor("late", "shell", query="touch late"),
    )
    node_statuses = [
        (event["job"]["name"], event["eventType"])
        for event in reported.final_events
        if event["job"]["namespace"] == "datapipelab"
    ]
    assert node_statuses == [
        ("pipeline.touch", "COMPLETE"),
        ("pipeline.mine", "COMPLETE"),
        ("pipeline.broken", "FAIL"),
        ("pipeline", "FAIL"),
    ]
    assert [(reported.get_parent_name(job), job["eventType"]) for job in reported.job_events] == [
        ("pipeline.mine", "COMPLETE"),
        ("step", "COMPLETE"),
        ("pipeline.broken", "FAIL"),
    ]
    assert reported.edges == {("p.d.rates", "p.d.backup"), ("p.d.rates", "p.d.second")}
    assert reported.get_final_event("pipeline.mine")["inputs"][0]["name"] == "rates"
    assert (result.returncode, (tmp_path / "made_a").exists(), (tmp_path / "late").exists()) == (1, True, False)
    assert "skips node skipped" in result.stderr
    assert "google.api_core.exceptions.NotFound" in result.stderr


@pytest.mark.parametrize(
    ("node", "error_class_name"),
    [
        (make_processor("n", "shell", query="false {WEBHOOK_URL} k3y"), "CalledProcessError"),
        (make_query_node("n", "SELECT '{WEBHOOK_URL}'", credentials_path="keys/k3y.json"), "FileNotFoundError"),
    ],
)
def test_secrets_in_error_are_masked_in_verbatim_mode(run_program, node, error_class_name):
    code = 'run_pipeline("pipeline.json", params={"WEBHOOK_URL": "in/k3y"}, to="events.jsonl", sql="verbatim")'
    _, reported = run_program(code, node)
    assert [get_error_message(event).partition(":")[0] for event in reported.final_events] == [
        error_class_name,
        error_class_name,
    ]
    assert "k3y" not in json.dumps(reported.events)


def test_failed_node_reports_no_output(run_program):
    sql = make_processor("copy", "query", query="INSERT INTO shop.kept SELECT * FROM shop.orders")
    _, reported = run_program('run_pipeline("pipeline.json", spark=None, to="events.jsonl")', sql)
    node = reported.get_final_event("pipeline.copy")
    assert (node["eventType"], node["inputs"][0]["name"], reported.edges) == ("FAIL", "shop.orders", set())


def test_pipeline_runs_despite_invalid_lineage_options(run_program, tmp_path):
    code = 'open("events.jsonl", "w"); print(run_pipeline("pipeline.json", to="ftp://x", sql="none"))'
    result, _ = run_program(code, make_processor("touch", "shell", query="touch made"))
    assert (result.returncode, (tmp_path / "made").exists()) == (0, True)
    assert "must be one of" in result.stderr


@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
def test_reported_edges_match_rows_written_by_spark(run_program):
    result, reported = run_program(
        SPARK_PROGRAM,
        {
            "name": "orders",
            "type": "source",
            "source": "spark",
            "format": "spark",
            "options": {"query": "TABLE shop.orders"},
        },
        make_query_node("paid", "SELECT id FROM `p.d.payments`", return_as_spark_df=True),
        make_processor("both", "query", parents=["orders"], query="SELECT id FROM orders JOIN Paid USING (id)"),
        {
            "name": "keep",
            "type": "sink",
            "sink": "spark",
            "format": "spark",
            "options": {"parents": ["both"], "database": "shop", "table": "kept", "overwrite": True},
        },
    )
    assert "rows 1" in result.stdout, result.stderr
    assert reported.edges == {("shop.orders", "shop.kept"), ("p.d.payments", "shop.kept")}
    assert [event["eventType"] for event in reported.final_events] == ["COMPLETE"] * 6
