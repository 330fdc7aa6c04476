import csv
import gzip
import io
import json

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.sources.bigquery.schema_files import MAX_SCHEMA_FILE_CHARACTERS, format_schemas, read_schemas
from tests.command import run_cli
from tests.fakes.bigquery import build_table_reference
from tests.history import write_jobs
from tests.test_cases import collect_column_edges

TABLE = Dataset("bigquery", "p.d.t")
SCHEMA = Schema(
    (SchemaField("id", "INT64"), SchemaField("items", "STRUCT", (SchemaField("ok", "BOOL"),), repeated=True))
)
ITEMS_FIELD = {"name": "items", "type": "RECORD", "mode": "REPEATED", "fields": [{"name": "ok", "type": "BOOLEAN"}]}
TABLE_RESOURCE = {
    "tableReference": build_table_reference("p.d.t"),
    "schema": {"fields": [{"name": "id", "type": "INTEGER"}, ITEMS_FIELD]},
}


def build_column_row(name, position, data_type, **overrides):
    table = {"table_catalog": "p", "table_schema": "d", "table_name": "t"}
    return {**table, "column_name": name, "ordinal_position": position, "data_type": data_type, **overrides}


ID_ROW = build_column_row("id", "1", "INT64", is_hidden="NO")
ITEMS_ROW = build_column_row("items", 2.0, "ARRAY<STRUCT<ok BOOL>>")


@pytest.mark.parametrize(
    "records",
    [
        [TABLE_RESOURCE],
        [ITEMS_ROW, ID_ROW, ID_ROW],
        [ID_ROW, ITEMS_ROW, build_column_row("_PARTITIONTIME", None, "TIMESTAMP", is_hidden="YES")],
        [ID_ROW, ITEMS_ROW, build_column_row("items", 2, "BOOL", field_path="items.ok")],
        [{key.upper(): value for key, value in row.items()} for row in (ID_ROW, ITEMS_ROW)],
    ],
)
def test_table_resources_and_column_rows_produce_same_schema(tmp_path, records):
    assert read_schemas(write_jobs(tmp_path / "schemas.json", records, layout="pretty array")) == {TABLE: SCHEMA}


def test_schema_with_missing_column_is_incomplete(tmp_path):
    assert read_schemas(write_jobs(tmp_path / "schemas.json", [ITEMS_ROW])) == {
        TABLE: Schema(SCHEMA.fields[1:], is_complete=False)
    }


def test_last_table_is_incomplete_when_export_has_exactly_100_rows(tmp_path, caplog):
    rows = [
        build_column_row("a", 1, "INT64", table_name="first"),
        *(build_column_row(f"c{position}", position, "INT64") for position in range(1, 100)),
    ]
    schemas = read_schemas(write_jobs(tmp_path / "schemas.json", rows))
    assert [schema.is_complete for schema in schemas.values()] == [True, False]
    assert "--max_rows" in caplog.text


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"name": "id"}, "neither `tableReference` nor `column_name`"),
        ({"table_catalog": "p", "column_name": "id"}, "table_schema is missing"),
        (build_column_row("id", 1, "ARRAY<"), "data_type of column id"),
        (TABLE_RESOURCE | {"schema": {"fields": [{"type": "STRING"}]}}, "fields.0.name is missing"),
    ],
)
def test_invalid_record_error_has_line_number(tmp_path, record, reason):
    with pytest.raises(LineageError, match=f"schemas.json:2: .*{reason}"):
        read_schemas(write_jobs(tmp_path / "schemas.json", [ID_ROW, record]))


def test_gzip_that_expands_beyond_limit_is_rejected(tmp_path):
    rows = (json.dumps(ID_ROW) + "\n").encode() * 10_000
    (tmp_path / "schemas.gz").write_bytes(gzip.compress(rows) * (MAX_SCHEMA_FILE_CHARACTERS // len(rows) + 1))
    with pytest.raises(LineageError, match="limit of 512 MiB"):
        read_schemas(tmp_path / "schemas.gz")


def test_empty_export_logs_warning(tmp_path, caplog):
    (tmp_path / "schemas.json").write_text("[]")
    assert read_schemas(tmp_path / "schemas.json") == {}
    assert "contains no schemas" in caplog.text


def drop_columns(row, *columns):
    return {column: value for column, value in row.items() if column not in columns}


def format_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


CSV_ROWS = [ITEMS_ROW, ID_ROW, build_column_row("_PARTITIONTIME", "null", "TIMESTAMP")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        format_csv(CSV_ROWS),
        format_csv(CSV_ROWS, lineterminator="\r"),
        format_csv(CSV_ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
        "sep=;\r\n" + format_csv(CSV_ROWS, delimiter=";") + ";;;;;;\r\n",
        "\n" + format_csv([{column.upper(): value for column, value in row.items()} for row in CSV_ROWS]) + "\n",
        format_csv(CSV_ROWS) + format_csv(CSV_ROWS),
        "Waiting on bqjob_r1 ... (0s) Current status: DONE\nColumns, March\n" + format_csv(CSV_ROWS),
        format_csv([{"": index, **row, "comment": 'a,\n"b"' * 30_000} for index, row in enumerate(CSV_ROWS)]),
    ],
    ids=["plain", "CR", "tabs", "Excel", "upper case", "concatenated", "preamble", "index and large cell"],
)
def test_csv_gives_same_schema_as_json(tmp_path, text, encoding):
    (tmp_path / "columns.csv").write_bytes(text.encode(encoding))
    assert read_schemas(tmp_path / "columns.csv") == {TABLE: SCHEMA}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (format_csv([ID_ROW]) + "p,d,t,ite", ":3: the row has 4 cells"),
        (format_csv([ID_ROW]) + 'p,d,t,items,2,"ARRAY<', ":3: not valid CSV"),
        ("p,d,t,id,1,INT64\np,d,t,name,2,STRING\n", ":2: the row has no column_name"),
    ],
)
def test_invalid_csv_error_has_line_number(tmp_path, text, reason):
    (tmp_path / "columns.csv").write_text(text)
    with pytest.raises(LineageError, match=reason):
        read_schemas(tmp_path / "columns.csv")


def test_project_applies_only_to_rows_without_table_catalog(tmp_path):
    rows = [drop_columns(ID_ROW, "table_catalog"), ITEMS_ROW | {"table_catalog": None}, ID_ROW | {"table_catalog": "q"}]
    path = write_jobs(tmp_path / "schemas.json", rows)
    assert read_schemas(path, "p") == {TABLE: SCHEMA, Dataset("bigquery", "q.d.t"): Schema(SCHEMA.fields[:1])}
    assert "no table_catalog. Export that column, or set --project" in run_cli("sql", "-", "--schemas", path).stderr


@pytest.mark.parametrize("file_name", ["p.d.t.json", "p:d.t.json", "d.t.json", "d.t.schema.JSON", "p.d.t"])
@pytest.mark.parametrize("content", [TABLE_RESOURCE["schema"]["fields"], TABLE_RESOURCE["schema"]])
def test_file_name_identifies_table_of_field_list(tmp_path, file_name, content):
    (tmp_path / file_name).write_text(json.dumps(content))
    assert read_schemas(tmp_path / file_name, "other" if file_name.startswith("p") else "p") == {TABLE: SCHEMA}


@pytest.mark.parametrize(("file_name", "project"), [("t.json", "p"), ("t.schema.json", "p"), ("d.t.json", None)])
def test_field_list_whose_file_name_is_not_a_table_is_rejected(tmp_path, file_name, project):
    with pytest.raises(LineageError, match=r"Name the file PROJECT\.DATASET\.TABLE\.json"):
        read_schemas(write_jobs(tmp_path / file_name, [ITEMS_FIELD]), project)


def test_directory_and_glob_combine_files_of_any_format(tmp_path):
    write_jobs(tmp_path / "p.d.u.json", [ITEMS_FIELD], layout="array")
    (tmp_path / "part-1.csv").write_text(format_csv([ID_ROW]))
    (tmp_path / "part-2.csv").write_text(format_csv([ITEMS_ROW]))
    (tmp_path / "README.md").write_text("# Schemas")
    assert read_schemas(tmp_path) == {TABLE: SCHEMA, Dataset("bigquery", "p.d.u"): Schema(SCHEMA.fields[1:])}
    assert read_schemas(tmp_path / "part-*") == {TABLE: SCHEMA}


def test_field_path_rows_add_descriptions_and_keep_positions(tmp_path):
    described_row = drop_columns(ID_ROW, "ordinal_position") | {"field_path": "id", "description": "The key"}
    [schema] = read_schemas(write_jobs(tmp_path / "schemas.json", [ID_ROW, ITEMS_ROW, described_row])).values()
    assert schema == Schema((SchemaField("id", "INT64", description="The key"), SCHEMA.fields[1]))


@pytest.mark.parametrize(
    ("sql", "expected_columns"),
    [
        ("INSERT d.u (x, y) SELECT * FROM d.t", []),
        ("INSERT d.t SELECT x, y FROM d.u", []),
        ("CREATE TABLE d.v AS SELECT 1 AS x, 2 AS y UNION ALL SELECT * FROM d.t", []),
        ("CREATE TABLE d.v (x INT64, y INT64) AS SELECT * FROM d.t", []),
        ("CREATE TABLE d.v AS SELECT * FROM d.t", [["p.d.v", "a", "p.d.t.a"], ["p.d.v", "b", "p.d.t.b"]]),
    ],
)
def test_rows_without_position_resolve_columns_only_by_name(tmp_path, sql, expected_columns):
    path = write_jobs(tmp_path / "schemas.json", [build_column_row(name, None, "INT64") for name in "ba"])
    result = run_cli("sql", "-", "--project", "p", "--schemas", path, input=sql)
    assert collect_column_edges(result.stdout) == expected_columns
    assert "p.d.t have no ordinal_position" in result.stderr


def test_formatted_schemas_are_read_back_unchanged(tmp_path):
    schemas = {
        Dataset("bigquery", "example.com:p.d.events_*"): SCHEMA,
        TABLE: Schema((SchemaField("größe", "NUMERIC", description='"net"\nsize'),)),
    }
    (tmp_path / "schemas.json").write_text(format_schemas(schemas), encoding="utf-8")
    assert read_schemas(tmp_path / "schemas.json") == schemas
