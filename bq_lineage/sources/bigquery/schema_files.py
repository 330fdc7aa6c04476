"""Read and write the files of the `schemas` argument."""

import json
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from bq_lineage import names
from bq_lineage.errors import InputFileError, InvalidArgumentError
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.sources.bigquery.formats import values
from bq_lineage.sources.bigquery.formats.column_rows import ColumnRowCollector
from bq_lineage.sources.bigquery.formats.schemas import build_table_resource, parse_schema
from bq_lineage.sources.csv_records import find_csv_header, read_csv_records
from bq_lineage.sources.files import StrPath, check_size, expand_paths, get_display_name
from bq_lineage.sources.json_records import InvalidRecord, read_records

log = logging.getLogger("bq_lineage")

MAX_SCHEMA_FILE_CHARACTERS = 512 * 2**20

_SCHEMA_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".gz")
_EXTENSION_PATTERN = re.compile(r"(?:\.schema)?(?:\.(?:jsonl?|txt))?(?:\.gz)?$", re.IGNORECASE)
_TABLE_NAME_PATTERN = re.compile(r"(?:((?:[\w.-]+:)?[\w-]+)[.:])?(\w+)\.([^.:]+)")


def read_schemas(path: StrPath, project: str | None = None) -> dict[Dataset, Schema]:
    """Return the schemas in the file, directory or glob `path`. `project` is the default for tables that lack one.

    Any invalid record raises, because a missing column gives wrong edges.
    """
    schemas: dict[Dataset, Schema] = {}
    row_collector = ColumnRowCollector()
    for file in expand_paths([path], _SCHEMA_FILE_SUFFIXES):
        schemas |= _read_schema_file(file, project, row_collector)
    for table, schema in row_collector.build_schemas().items():
        if schema.is_complete or table not in schemas:
            schemas[table] = schema
    if not schemas:
        log.warning("%s contains no schemas. Check the export.", get_display_name(path))
    return schemas


def _read_schema_file(file: str, project: str | None, row_collector: ColumnRowCollector) -> dict[Dataset, Schema]:
    """Return the schemas that `file` defines whole, and add its column rows to `row_collector`."""
    check_size(file, MAX_SCHEMA_FILE_CHARACTERS)
    file_name = get_display_name(file)
    schemas: dict[Dataset, Schema] = {}
    unnamed_fields: dict[str, SchemaField] = {}  # Only the name of the file identifies their table.
    csv_header = find_csv_header(file, "column_name")
    for line_number, record in read_csv_records(file, csv_header) if csv_header else read_records(file):
        try:
            if isinstance(record, InvalidRecord):
                raise ValueError(record.reason)
            if table := values.parse_table(record.get("tableReference")):
                if schema := parse_schema(record.get("schema") or {}):
                    schemas[table] = schema
            elif "column_name" in (row := {key.lower(): value for key, value in record.items()}):
                if not (catalog := row.get("table_catalog") or project):
                    requirement = f"line {line_number} has no table_catalog. Export that column, or set `project=`"
                    raise InvalidArgumentError("schemas", file_name, requirement)
                row_collector.add_row({**row, "table_catalog": catalog})
            elif csv_header:
                raise ValueError("the row has no column_name. Export INFORMATION_SCHEMA.COLUMNS with a header row")
            else:
                for field in _parse_unnamed_fields(record):
                    if unnamed_fields.setdefault(field.name.lower(), field) is not field:
                        raise ValueError(f"the column {field.name} is repeated. Save each table in its own file")
        except ValueError as error:
            raise InputFileError(file_name, f"{values.describe_record_error(error)}.", line_number) from None
    row_collector.finish_file(file_name)
    if unnamed_fields:
        schemas[_parse_file_name(file, project)] = Schema(tuple(unnamed_fields.values()))
    return schemas


def _parse_unnamed_fields(record: dict[str, Any]) -> tuple[SchemaField, ...]:
    """Parse `record`, which is one field of the array that `bq show --schema` prints, or a whole TableSchema."""
    if "name" in record and "type" in record:
        record = {"fields": [record]}
    elif "name" in record or not {"fields", "schema"} & record.keys():
        raise ValueError(
            "the record has neither `tableReference` nor `column_name`, and is not a field with `name` and `type`. "
            "Create the file with `bq-lineage schemas`"
        )
    schema = parse_schema(record.get("schema") or record)
    return schema.fields if schema else ()


def _parse_file_name(file: str, default_project: str | None) -> Dataset:
    """Return the table that `file` is named after."""
    match = _TABLE_NAME_PATTERN.fullmatch(_EXTENSION_PATTERN.sub("", os.path.basename(file), count=1))
    if not (match and (project := match[1] or default_project)):
        requirement = (
            "lists fields without their table. Name the file PROJECT.DATASET.TABLE.json, "
            "or name it DATASET.TABLE.json and set `project=`"
        )
        raise InvalidArgumentError("schemas", get_display_name(file), requirement)
    return names.make_table_dataset(project, match[2], match[3])


def format_schemas(schemas: Mapping[Dataset, Schema]) -> str:
    """Return `schemas` as JSON that `read_schemas` accepts. It is sorted and indented, for version control."""
    resources = [build_table_resource(table, schemas[table]) for table in sorted(schemas)]
    return json.dumps(resources, indent=2, ensure_ascii=False)
