"""The GoogleSQL analyzer accepts the SQL examples in the docs."""

import re

import pytest

from tests.googlesql.analyzer import Catalog, get_analyzer
from tests.integrations.examples import ROOT, read_doc_examples

TABLE_REFERENCE_TYPE = "STRUCT<project_id STRING, dataset_id STRING, table_id STRING>"
JOBS_VIEW_COLUMNS = {
    **dict.fromkeys(("project_id", "job_id", "parent_job_id", "job_type", "statement_type", "state"), "STRING"),
    **dict.fromkeys(("query", "query_dialect", "transaction_id"), "STRING"),
    **dict.fromkeys(("creation_time", "start_time", "end_time"), "TIMESTAMP"),
    **dict.fromkeys(("referenced_tables", "referenced_logical_views"), f"ARRAY<{TABLE_REFERENCE_TYPE}>"),
    "cache_hit": "BOOL",
    "destination_table": TABLE_REFERENCE_TYPE,
    "error_result": "STRUCT<reason STRING, location STRING, debug_info STRING, message STRING>",
    "labels": "ARRAY<STRUCT<key STRING, value STRING>>",
    "dml_statistics": "STRUCT<inserted_row_count INT64, deleted_row_count INT64, updated_row_count INT64>",
    "session_info": "STRUCT<session_id STRING>",
}
COLUMNS_BY_TABLE = {
    "acme-billing.region-us.INFORMATION_SCHEMA.JOBS": JOBS_VIEW_COLUMNS,
    "job_export": JOBS_VIEW_COLUMNS,
    "acme-data.raw.orders": {"amount": "NUMERIC"},
    "acme-data.mart.totals": {"total": "NUMERIC"},
}
BACKFILL_STATEMENTS = read_doc_examples("replay.md", "sql")[0].strip().removesuffix(";").split(";")
INLINE_STATEMENTS = sorted(
    {sql for page in ROOT.glob("docs/*.md") for sql in re.findall(r'"((?:INSERT|SELECT) [^"\n]+)"', page.read_text())}
)


@pytest.mark.parametrize("sql", BACKFILL_STATEMENTS + INLINE_STATEMENTS, ids=lambda sql: " ".join(sql.split()[:2]))
def test_analyzer_accepts_statement(sql):
    analyzer = get_analyzer()
    catalog = Catalog()
    paths = analyzer.extract_table_paths(sql)
    for path in paths:
        columns = COLUMNS_BY_TABLE[".".join(path)].items()
        catalog.tables[catalog.qualify_path(path)] = [(name, analyzer.parse_type(type_)) for name, type_ in columns]
    assert analyzer.analyze_statement(sql, analyzer.register_catalog(catalog, paths))


def test_export_statement_reads_no_information_schema_view():
    [export_sql] = (sql for sql in BACKFILL_STATEMENTS if "EXPORT DATA" in sql)
    assert get_analyzer().extract_table_paths(export_sql) == [("job_export",)]
