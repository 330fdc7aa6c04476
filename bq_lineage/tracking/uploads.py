"""Warn about tables that tracked code loads from a dataframe or a file object without declaring their inputs."""

import logging
from collections.abc import Iterable

from bq_lineage.model import Dataset

log = logging.getLogger("bq_lineage")


class UploadLog:
    """The uploads of a run and of its nested runs. Each update is one dict operation, so it needs no lock."""

    def __init__(self) -> None:
        self._is_declared_by_table: dict[Dataset, bool] = {}

    def record_upload(self, table: Dataset) -> None:
        """Record a load job that writes `table` and names no source."""
        self._is_declared_by_table.setdefault(table, False)

    def record_declared_outputs(self, tables: Iterable[Dataset]) -> None:
        """Record that the inputs of `tables` are declared."""
        self._is_declared_by_table.update(dict.fromkeys(tables, True))

    def log_undeclared_uploads(self, task_name: str) -> None:
        """Log a warning for each uploaded table whose inputs are not declared."""
        for table, is_declared in self._is_declared_by_table.copy().items():
            if not is_declared:
                log.warning(
                    "%s: %s was loaded from a dataframe, rows or a file object, so it has no input. Declare its inputs "
                    'with writes("%s", reads=[INPUT, ...]), or pass reads=[] if it has none.',
                    task_name,
                    table.name,
                    table.name,
                )
