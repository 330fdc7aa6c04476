import json

import pytest

from bq_lineage import LineagePayloadBuilder
from tests.spec import validate_events


def build_facet(name, version, /, **members):
    url = f"https://openlineage.io/spec/facets/{version}/{name}.json#/$defs/{name}"
    return {"_producer": "https://example.com/other", "_schemaURL": url, **members}


def build_custom_facet(**members):
    url = "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunFacet"
    return {"_producer": "urn:other", "_schemaURL": url, **members}


def build_masked_event(run=None, job=None, output=None, sql=None):
    """Build another producer's event, mask it, and check that the result is valid and that masking is idempotent."""
    event = {
        "eventType": "FAIL",
        "eventTime": "2027-01-02T03:00:00Z",
        "producer": "urn:other",
        "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": "01890000-0000-7000-8000-000000000000", "facets": run or {}},
        "job": {"namespace": "n", "name": "j", "facets": job or {}},
        "inputs": [],
        "outputs": [output] if output else [],
    }
    validate_events([event])
    (result,) = LineagePayloadBuilder(sql).build(event)
    validate_events([result])
    assert LineagePayloadBuilder(sql).build(result) == [result]
    return result


@pytest.mark.parametrize("column", ["token", "password", "sql", "stackTrace", "secret: old", "ann@example.com"])
def test_dataset_and_column_names_are_not_masked(column):
    dataset = {"namespace": "abfss://raw@acme.dfs.core.windows.net", "name": "token=abc/ann@example.com.csv"}
    source = {**dataset, "field": column, "transformations": [{"type": "DIRECT", "subtype": "IDENTITY"}]}
    facets = {
        "schema": build_facet("SchemaDatasetFacet", "1-2-0", fields=[{"name": column, "type": "STRING"}]),
        "columnLineage": build_facet("ColumnLineageDatasetFacet", "1-2-0", fields={column: {"inputFields": [source]}}),
    }
    assert build_masked_event(output={**dataset, "facets": facets})["outputs"] == [{**dataset, "facets": facets}]


def test_url_credentials_are_removed_and_host_is_kept():
    source = build_facet(
        "DatasourceDatasetFacet", "1-0-1", name="shop", uri="postgres://a:HUSH@db:5432/x?ssl=1&password=b"
    )
    (output,) = build_masked_event(
        output={"namespace": "postgres://a:b@db:5432", "name": "t", "facets": {"dataSource": source}}
    )["outputs"]
    assert output["namespace"] == "postgres://db:5432"
    assert output["facets"]["dataSource"]["uri"] == "postgres://db:5432/x?ssl=1&password=?"


@pytest.mark.parametrize("sql", [None, "omit"])
def test_values_in_other_producers_facets_are_masked(sql):
    task = {"sql": ["SELECT 'HUSH'"], "credentials": {"key": "HUSH"}, "passcode": 77777, "retries": 3}
    run = {
        "airflow": build_custom_facet(task=task),
        "bigQuery_job": build_custom_facet(cached=False, properties='{"parameterValue": "HUSH"}'),
        "spark.logicalPlan": build_custom_facet(plan=[{"value": "HUSH"}]),
        "errorMessage": build_facet(
            "ErrorMessageRunFacet", "1-0-1", message="no row for HUSH", programmingLanguage="java"
        ),
    }
    transformation = {"type": "DIRECT", "description": "CONCAT(a, 'HUSH')"}
    fields = {
        "b": {"inputFields": [{"namespace": "n", "name": "s", "field": "a", "transformations": [transformation]}]}
    }
    lineage = {"columnLineage": build_facet("ColumnLineageDatasetFacet", "1-2-0", fields=fields)}
    event = build_masked_event(run, output={"namespace": "n", "name": "t", "facets": lineage}, sql=sql)
    assert "HUSH" not in json.dumps(event)
    assert "77777" not in json.dumps(event)
    assert event["run"]["facets"]["airflow"]["task"]["retries"] == 3


def test_dollar_quoted_strings_are_masked():
    job = {"sql": build_facet("SQLJobFacet", "1-1-0", query="SELECT $$Ann$$, $a$Bo's$a$, $1 FROM t")}
    assert build_masked_event(job=job)["job"]["facets"]["sql"]["query"] == "SELECT '?', '?', $1 FROM t"


def test_arguments_of_airflow_run_are_masked():
    dag_run = {"run_id": "manual__1", "conf": {"name": "Ann", "pins": [1234], "full": True}}
    task = {"task_id": "export", "op_kwargs": {"who": "Ann"}, "bash_command": "export.sh Ann"}
    facet = build_masked_event({"airflow": build_custom_facet(dagRun=dag_run, task=task)})["run"]["facets"]["airflow"]
    assert facet["dagRun"] == {"run_id": "manual__1", "conf": {"name": "?", "pins": ["?"], "full": True}}
    assert facet["task"] == {"task_id": "export", "op_kwargs": {"who": "?"}, "bash_command": "?"}
