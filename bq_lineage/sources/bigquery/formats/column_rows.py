"""Assemble schemas from rows of INFORMATION_SCHEMA.COLUMNS or COLUMN_FIELD_PATHS."""

import itertools
import logging
from collections import defaultdict
from typing import Any, NamedTuple, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from bq_lineage import names
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.sources.bigquery.formats.values import BQ_DEFAULT_MAX_ROWS, format_row_limit_warning

log = logging.getLogger("bq_lineage")

_PSEUDO_COLUMN_PREFIXES = ("_PARTITION", "_TABLE_", "_FILE_")  # BigQuery reserves these prefixes.


class _ColumnRow(TypedDict):
    table_catalog: str
    table_schema: str
    table_name: str
    column_name: str
    data_type: NotRequired[str | None]
    ordinal_position: NotRequired[int | None]
    is_hidden: NotRequired[bool | None]
    field_path: NotRequired[str | None]
    description: NotRequired[str | None]


class _PositionedField(NamedTuple):
    position: int
    """The ordinal position, or 0 if no row has it."""
    field: SchemaField


_COLUMN_ROW_ADAPTER = TypeAdapter(_ColumnRow)


class ColumnRowCollector:
    """Call `add_row` for each row of a file and then `finish_file`. Call `build_schemas` after the last file."""

    def __init__(self) -> None:
        self._columns_by_table: defaultdict[Dataset, dict[str, _PositionedField]] = defaultdict(dict)
        self._first_row_tables: list[Dataset] = []
        """The table of each row of the current file, up to one row more than the default limit of `bq`."""
        self._truncated_tables: set[Dataset] = set()

    def add_row(self, raw_row: dict[str, Any]) -> None:
        """Add the column in `raw_row`, which has lower-case keys. Raises ValueError if it is invalid."""
        from bq_lineage.sql.parsing.types import parse_field

        row = _COLUMN_ROW_ADAPTER.validate_python(raw_row)
        table = names.make_table_dataset(row["table_catalog"], row["table_schema"], row["table_name"])
        if len(self._first_row_tables) <= BQ_DEFAULT_MAX_ROWS:
            self._first_row_tables.append(table)
        name = row["column_name"]
        position = row.get("ordinal_position") or 0
        is_pseudo_column = row.get("is_hidden") or (not position and name.upper().startswith(_PSEUDO_COLUMN_PREFIXES))
        # `*` excludes pseudo-columns, and the nested rows of COLUMN_FIELD_PATHS duplicate the struct's type.
        if is_pseudo_column or (row.get("field_path") or name) != name:
            return
        columns = self._columns_by_table[table]
        # An export of both views has two rows for a column: one with its position and one with its description.
        earlier = columns.get(name) or _PositionedField(0, SchemaField(name))
        try:
            field = parse_field(name, data_type) if (data_type := row.get("data_type")) else earlier.field
        except ValueError:
            raise ValueError(f"data_type of column {name} is not a GoogleSQL type") from None
        field = field._replace(description=row.get("description") or earlier.field.description)
        columns[name] = _PositionedField(position or earlier.position, field)

    def finish_file(self, file_name: str) -> None:
        """Record and log the tables that may have lost columns, if `file_name` ends at the row limit of `bq`."""
        tables, self._first_row_tables = self._first_row_tables, []
        if len(tables) == BQ_DEFAULT_MAX_ROWS:
            is_grouped_by_table = len(list(itertools.groupby(tables))) == len(set(tables))
            self._truncated_tables.update(tables[-1:] if is_grouped_by_table else tables)
            log.warning("%s", format_row_limit_warning(file_name, "columns"))

    def build_schemas(self) -> dict[Dataset, Schema]:
        """Return the schema of each table. It is complete only if the positions prove the order of all its columns."""
        schemas = {}
        unordered_tables = []
        for table, columns in self._columns_by_table.items():
            sorted_columns = sorted(columns.values(), key=lambda column: (column.position, column.field.name))
            positions = [column.position for column in sorted_columns]
            # A gap in the positions means that the export was filtered or truncated.
            is_complete = positions == list(range(1, len(positions) + 1)) and table not in self._truncated_tables
            schemas[table] = Schema(tuple(column.field for column in sorted_columns), is_complete)
            if 0 in positions:
                unordered_tables.append(table)
        if unordered_tables:
            log.warning(
                "The schema rows of %s%s have no ordinal_position, so columns that SQL matches by position are "
                "unresolved. Export that column from INFORMATION_SCHEMA.COLUMNS.",
                unordered_tables[0].name,
                " and other tables" if len(unordered_tables) > 1 else "",
            )
        return schemas
