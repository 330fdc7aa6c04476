"""Recognize staging tables by name: those that well-known tools create, and those that the user specifies."""

import fnmatch
import re
from collections.abc import Iterable
from functools import lru_cache

from bq_lineage import names
from bq_lineage.environment import parse_table_glob
from bq_lineage.errors import InvalidArgumentError
from bq_lineage.model import Dataset

_ANY_NAME = "[^.]+"
_UUID = "[0-9a-f]{32}"
# The destination's name followed by Java's System.nanoTime(). A hash, a date or a Unix time is part of a user's name.
_SPARK_WRITE_TABLE = r"(?![^.]*_[0-9a-f]+$)[^.]*[^\W\d_](?!20\d\d[01]\d[0-3]\d|1[6-9]\d{11}$)\d{11,19}"

STAGING_TABLE_PATTERNS: tuple[tuple[str, str, str], ...] = (
    ("dbt", _ANY_NAME, r"[^.]+__dbt_tmp\w*"),
    ("Spark connector", _ANY_NAME, f"_bqc_{_UUID}"),
    ("Spark connector", _ANY_NAME, _SPARK_WRITE_TABLE),
    ("Beam", rf"beam_temp_dataset_\w+|temp_dataset_(?:beam_\w+|{_UUID})|bq_read_all_{_UUID}", _ANY_NAME),
    ("Beam", _ANY_NAME, "(?:beam_temp_table|temp_table_beam|beam_bq_job)_[^.]+"),
    ("SQLMesh", _ANY_NAME, f"__temp_[^.]+_(?:[0-9a-z]{{8}}|{_UUID})"),
    ("Airbyte", _ANY_NAME, "[^.]+_(?:airbyte_tmp|ab_soft_reset)|_airbyte_tmp_[a-z]{3}_[^.]+"),
    ("Airbyte", "airbyte_internal", f"(?![^.]*_raw__stream_)[^.]*{_UUID}"),
)
"""Each tool, with the regular expressions for the dataset id and the table id of its staging tables."""

_BUILT_IN_PATTERN = re.compile("|".join(rf"(?:{dataset})\.(?:{table})" for _, dataset, table in STAGING_TABLE_PATTERNS))


def parse_staging_patterns(staging_tables: str | Iterable[str]) -> tuple[str, ...]:
    """Return the glob or globs in `staging_tables`. Raises `InvalidArgumentError` if one is invalid."""
    patterns = (staging_tables,) if isinstance(staging_tables, str) else tuple(map(str, staging_tables))
    for pattern in patterns:
        try:
            parse_table_glob(pattern)
        except ValueError as error:
            raise InvalidArgumentError("staging_tables", pattern, str(error)) from None
    return patterns


class TemporaryTableMatcher:
    """Selects the tables that lineage passes through. `staging_tables` are globs that extend the built-in patterns.

    >>> matcher = TemporaryTableMatcher(["scratch.tmp_*"])
    >>> [matcher.is_staging(Dataset("bigquery", name)) for name in ("p.scratch.tmp_1", "p.d.o__dbt_tmp", "p.d.tmp_1")]
    [True, True, False]
    """

    def __init__(self, staging_tables: str | Iterable[str] = ()) -> None:
        self._user_patterns = [
            (pattern.rpartition(":")[2].count(".") + 1, re.compile(fnmatch.translate(pattern)))
            for pattern in parse_staging_patterns(staging_tables)
        ]
        self.is_staging = lru_cache(maxsize=4096)(self._match_staging_table)
        """Return whether a table is a persistent table whose name matches a staging pattern."""
        self.is_temporary = lru_cache(maxsize=4096)(self._match_temporary_table)
        """Return whether a table is a staging table or one of BigQuery's temporary tables."""

    def _match_staging_table(self, table: Dataset) -> bool:
        if table.namespace != names.BIGQUERY_NAMESPACE or names.is_temporary_table(table):
            return False
        parts = names.split_table_name(table)
        return _BUILT_IN_PATTERN.fullmatch(f"{parts[1]}.{parts[2]}") is not None or any(
            pattern.match(".".join(parts[-part_count:])) for part_count, pattern in self._user_patterns
        )

    def _match_temporary_table(self, table: Dataset) -> bool:
        return names.is_temporary_table(table) or self._match_staging_table(table)


DEFAULT_MATCHER = TemporaryTableMatcher()
"""The matcher with only the built-in patterns."""
