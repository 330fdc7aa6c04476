"""Read the rows of a CSV file with a header, as `bq`, the console and spreadsheet programs save it."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from bq_lineage.errors import InputFileError
from bq_lineage.sources.files import StrPath, get_display_name, open_text, peek_text
from bq_lineage.sources.json_records import MAX_RECORD_CHARACTERS, InvalidRecord, NumberedRecord

_MAX_HEADER_CHARACTERS = 2**14
_DELIMITED_LINE_PATTERN = re.compile(r'^"?[\w. ]*+"?([,;\t|]).*+', re.MULTILINE)
_NULL_CELLS = ("", "null", "NULL")


class CsvHeader(NamedTuple):
    """The position of a header in its file, and its delimiter."""

    offset: int
    line_number: int
    delimiter: str


def find_csv_header(path: StrPath, expected_column: str) -> CsvHeader | None:
    """Return the header of `path`, or None if it is not CSV.

    It is the first delimited line that has `expected_column`, or else the first delimited line. The lines before it,
    such as Excel's `sep=;` or the progress messages of `bq`, are ignored.
    """
    prefix = peek_text(path, _MAX_HEADER_CHARACTERS)
    if prefix.lstrip().startswith(("{", "[", "+-")):  # JSON, or a printed table
        return None
    lines = list(_DELIMITED_LINE_PATTERN.finditer(prefix))
    header = next((line for line in lines if expected_column in _normalize_column(line[0])), next(iter(lines), None))
    return header and CsvHeader(header.start(), prefix.count("\n", 0, header.start()) + 1, header[1])


def _normalize_column(name: str) -> str:
    return name.lstrip("\ufeff").lower().replace(" ", "_")


def read_csv_records(path: StrPath, header: CsvHeader) -> Iterator[NumberedRecord]:
    """Yield each row after `header` in the file `path`, by lower-case column name and without its null cells."""
    line_number = header.line_number
    previous_limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)  # The default is too small for a large struct type.
    try:
        with open_text(path) as file:
            file.read(header.offset)
            reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True, strict=True)
            columns: list[str] = []
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                if not columns:
                    columns = list(map(_normalize_column, cells))
                elif any(cells) and list(map(_normalize_column, cells)) != columns:  # `cat` repeats the header
                    yield line_number, _build_record(columns, cells)
                line_number = header.line_number + reader.line_num
    except csv.Error as error:
        raise InputFileError(get_display_name(path), f"not valid CSV: {error}. Export it again.", line_number) from None
    finally:
        csv.field_size_limit(previous_limit)


def _build_record(columns: list[str], cells: list[str]) -> dict[str, str] | InvalidRecord:
    if len(cells) != len(columns):
        return InvalidRecord(f"the row has {len(cells)} cells and the header has {len(columns)}. Export it again")
    return {
        column: cell
        for column, cell in zip(columns, cells, strict=True)
        if cell not in _NULL_CELLS or (cell and column.endswith("_name"))
    }
