import pytest

from bq_lineage.errors import LineageError
from bq_lineage.model import Dataset, OutputStatistics, Schema, SchemaField
from bq_lineage.sources.bigquery.formats.job_resource import parse_finished_job
from tests.fakes.bigquery import FakeBigQuery, build_table_reference
from tests.history import HISTORY, build_job, build_query_job

TABLE_T = Dataset("bigquery", "p.d.t")
TABLE_U = Dataset("bigquery", "p.d.u")
JOBS_BY_ID = {resource["jobReference"]["jobId"]: parse_finished_job(resource) for resource in HISTORY}


def parse_query_job(statement_type, settings=(), **statistics):
    query_settings = {"query": "...", "useLegacySql": False, **dict(settings)}
    return parse_finished_job(build_job("j", "query", query_settings, {"statementType": statement_type, **statistics}))


def test_load_job_has_source_directory_and_schema():
    load = JOBS_BY_ID["load_rates"]
    assert (load.type, load.input_datasets, load.lifecycle_change) == (
        "LOAD",
        (Dataset("gs://acme-in", "rates"),),
        "OVERWRITE",
    )
    assert load.schema == Schema((SchemaField("currency", "STRING"), SchemaField("rate", "NUMERIC")))
    assert load.output_statistics == OutputStatistics(31, 744)


def test_extract_job_writes_destination_directory():
    extract = JOBS_BY_ID["extract_revenue"]
    assert (extract.output_datasets, extract.output_statistics) == (
        (Dataset("gs://acme-out", "revenue"),),
        OutputStatistics(file_count=2),
    )


def test_extract_job_reads_model_and_writes_single_uri():
    settings = {"sourceModel": {"projectId": "p", "datasetId": "d", "modelId": "t"}, "destinationUri": "gs://b/model/"}
    extract = parse_finished_job(build_job("j", "extract", settings))
    assert (extract.input_datasets, extract.output_datasets) == ((TABLE_T,), (Dataset("gs://b", "model"),))


@pytest.mark.parametrize("operation", [None, "COPY", "CLONE", "SNAPSHOT", "RESTORE"])
def test_copy_job_statement_type_is_its_operation(operation):
    tables = {
        "sourceTable": build_table_reference("p.d.t@1772413205000"),
        "destinationTable": build_table_reference("p.d.u"),
    }
    copy = parse_finished_job(build_job("j", "copy", tables | {"operationType": operation}))
    assert (copy.type, copy.statement_type, copy.input_datasets, copy.output_datasets) == (
        "COPY",
        operation or "COPY",
        (TABLE_T,),
        (TABLE_U,),
    )


def test_only_error_result_fails_job_and_stopped_job_is_aborted():
    resource = build_query_job("j", "SELECT 1", "SELECT")
    resource["status"]["errors"] = [{"reason": "invalid", "message": "A row was skipped."}]
    statuses = (
        parse_finished_job(resource).status,
        JOBS_BY_ID["script_refunds"].status,
        JOBS_BY_ID["cancelled_delete"].status,
    )
    assert statuses == ("COMPLETE", "FAIL", "ABORT")


def test_unfinished_jobs_and_dry_runs_return_none():
    assert JOBS_BY_ID["still_running"] is None
    assert parse_finished_job(build_query_job("j", "SELECT 1", "SELECT", dryRun=True)) is None


@pytest.mark.parametrize(
    ("statement_type", "table", "change"),
    [("SELECT", "p.d.t", "OVERWRITE"), ("SELECT", "p.d.t$20260301", None), ("INSERT", "p.d.t", None)],
)
def test_only_truncating_whole_destination_is_overwrite(statement_type, table, change):
    job = parse_query_job(
        statement_type, {"destinationTable": build_table_reference(table), "writeDisposition": "WRITE_TRUNCATE"}
    )
    assert (job.output_datasets, job.lifecycle_change) == ((TABLE_T,), change)


@pytest.mark.parametrize(("operation", "change"), [("REPLACE", "OVERWRITE"), ("DROP", "DROP"), ("SKIP", None)])
def test_ddl_job_has_target_and_lifecycle_change(operation, change):
    job = parse_query_job("CREATE_VIEW", ddlTargetTable=build_table_reference("p.d.t"), ddlOperationPerformed=operation)
    assert (job.output_datasets, job.lifecycle_change) == ((TABLE_T,), change)


def test_rename_reads_old_table_and_writes_new_table():
    job = parse_query_job(
        "ALTER_TABLE", ddlTargetTable=build_table_reference("p.d.t"), ddlDestinationTable=build_table_reference("p.d.u")
    )
    assert (job.input_datasets, job.output_datasets, job.lifecycle_change) == ((TABLE_T,), (TABLE_U,), "RENAME")


def test_row_count_comes_from_last_stage_except_for_dml():
    plan = [{"recordsWritten": "900"}, {"recordsWritten": "20"}]
    assert parse_query_job("CREATE_TABLE_AS_SELECT", queryPlan=plan).output_statistics == OutputStatistics(20)
    assert parse_query_job("UPDATE", queryPlan=plan, numDmlAffectedRows="3").output_statistics == OutputStatistics(3)
    assert parse_query_job("DELETE", queryPlan=plan, numDmlAffectedRows="3").output_statistics == OutputStatistics(0)


@pytest.mark.parametrize(
    ("settings", "statement_type", "is_legacy_sql"),
    [
        ({"query": "SELECT a FROM [p:d.t]"}, "SELECT", True),
        ({"query": "#standardSQL\nSELECT 1"}, "SELECT", False),
        ({"query": "SELECT 1", "useLegacySql": False}, "SELECT", False),
        ({"query": "SELECT 1; SELECT 2"}, "SCRIPT", False),
    ],
)
def test_legacy_sql_is_default_only_where_it_is_possible(settings, statement_type, is_legacy_sql):
    assert (
        parse_finished_job(build_job("j", "query", settings, {"statementType": statement_type})).legacy_sql
        is is_legacy_sql
    )


def test_default_dataset_and_external_tables_are_parsed():
    definitions = {"ext": {"sourceUris": ["gs://b/x/*.csv"]}}
    job = parse_query_job("SELECT", {"defaultDataset": {"datasetId": "d"}, "tableDefinitions": definitions})
    assert job.default_dataset == ("acme-billing", "d")
    assert job.external_tables == (("ext", (Dataset("gs://b", "x"),)),)


def test_python_client_resource_parses_to_same_job():
    with FakeBigQuery() as server:
        server.add_jobs(*HISTORY)
        assert (
            parse_finished_job(server.create_client().get_job("merge_ledger")._properties) == JOBS_BY_ID["merge_ledger"]
        )


def test_malformed_resource_error_names_field():
    with pytest.raises(LineageError, match=r"statistics\.endTime: not a timestamp"):
        parse_finished_job(HISTORY[0] | {"statistics": {"endTime": "soon"}})
