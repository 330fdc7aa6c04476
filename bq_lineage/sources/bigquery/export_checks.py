"""Detect that an export lacks jobs or columns, where no single record is invalid."""

from collections.abc import Mapping
from typing import Any

from bq_lineage.sources.bigquery.formats.audit_log import is_log_row
from bq_lineage.sources.bigquery.formats.jobs_view import get_job_row, has_null_column, has_result_statistics
from bq_lineage.sources.bigquery.formats.row_layout import detect_row_layout
from bq_lineage.sources.bigquery.formats.values import BQ_DEFAULT_MAX_ROWS, format_row_limit_warning
from bq_lineage.tally import Tally

_STATEMENT_TYPES_WITH_STATISTICS = (None, "INSERT", "UPDATE", "DELETE", "MERGE", "CREATE_TABLE_AS_SELECT")
_MISSING_COLUMN_WARNINGS = {
    "error_result": "No row has the error_result column, so failed and cancelled jobs are reported as successful.",
    "destination_table": "No row has the destination_table column, so the outputs of load, copy and SELECT jobs are "
    "missing.",
}
_MISSING_PAGE_WARNING = (
    "Every stored page has a nextPageToken, so the last page of the listing is missing. Export the remaining pages."
)


class ExportChecker:
    """Call `check_record` for each record of a file and then `finish_file`. Call `finish_input` after the last file.

    BigQuery's JSON export omits null columns, so a column is missing only if no row of any file has it.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._file_row_count = 0
        self._exported_columns: set[str] = set()
        self._required_columns: set[str] = set()
        self._has_next_page = False
        self._has_last_page = False

    def check_record(self, record: dict[str, Any], file_name: str, line_number: int) -> None:
        """Check a top-level `record`, which starts at `line_number` of `file_name`."""
        if "jobReference" in record or "protoPayload" in record:
            return
        if row := get_job_row(record):
            self._file_row_count += 1
            if len(self._exported_columns) < len(_MISSING_COLUMN_WARNINGS):
                self._check_row(row)
        elif is_log_row(record):
            self._file_row_count += 1
        elif "jobs" in record or "entries" in record or record.get("kind") == "bigquery#jobList":
            self._has_next_page |= bool(record.get("nextPageToken"))
            self._has_last_page |= not record.get("nextPageToken")
            if record.get("unreachable"):
                reason = "jobs.list skipped the locations in `unreachable`, so their jobs are missing. Export it again"
                self._tally.record_invalid(f"{file_name}:{line_number}", reason)

    def _check_row(self, row: Mapping[str, Any]) -> None:
        layout = detect_row_layout(tuple(row))
        statement_type = row.get("statement_type")
        if layout.error_columns:
            self._exported_columns.add("error_result")
        elif row.get("end_time"):
            lacks_statistics = statement_type in _STATEMENT_TYPES_WITH_STATISTICS and not has_result_statistics(row)
            if has_null_column(row) or (lacks_statistics and row.get("query")):
                self._required_columns.add("error_result")
        if layout.has_destination:
            self._exported_columns.add("destination_table")
        elif statement_type == "SELECT" or row.get("job_type") in ("LOAD", "COPY"):
            self._required_columns.add("destination_table")

    def finish_file(self, file_name: str) -> None:
        """Warn if `file_name`, whose records have all been checked, may have been truncated by `bq`."""
        if self._file_row_count == BQ_DEFAULT_MAX_ROWS:
            self._tally.warn_once(format_row_limit_warning(file_name, "jobs"))
        self._file_row_count = 0

    def finish_input(self) -> None:
        """Warn about the columns and pages that no file has."""
        for column in sorted(self._required_columns - self._exported_columns):
            self._tally.warn_once(f"{_MISSING_COLUMN_WARNINGS[column]} Add it to the export query.")
        if self._has_next_page and not self._has_last_page:
            self._tally.warn_once(_MISSING_PAGE_WARNING)
