"""Read the settings of a Dataform table that refer to its columns."""

import re
from collections.abc import Iterator

from bq_lineage.model import IncrementalConfig, Tags
from bq_lineage.sources.dataform import proto

_SCHEMA_CHANGE_BY_ENUM_NUMBER = {"0": "IGNORE", "1": "FAIL", "2": "EXTEND", "3": "SYNCHRONIZE"}
_COLUMN = r"(`[^`]++`|[^\W\d]\w*+(?:\.\w++)*+)"
_COLUMN_PATTERN = re.compile(rf"\s*+{_COLUMN}\s*+")
# A partition expression is a column, or a function such as DATE_TRUNC whose first argument is the column.
_PARTITION_FUNCTION_PATTERN = re.compile(rf"\s*+\w++\s*+\(\s*+{_COLUMN}\s*+[,)].*", re.DOTALL)


def parse_incremental_config(table: proto.TableMessage) -> IncrementalConfig:
    on_schema_change = _SCHEMA_CHANGE_BY_ENUM_NUMBER.get(table.on_schema_change, table.on_schema_change)
    return IncrementalConfig(on_schema_change or None, table.protected)


def list_key_columns(table: proto.TableMessage, *, is_incremental: bool) -> Iterator[tuple[str, str]]:
    """Yield the setting and the name of each column that `table` is merged, partitioned or clustered by."""
    settings = [("uniqueKey", key) for key in table.unique_key if is_incremental]
    settings += [("partitionBy", table.bigquery.partition_by)] if table.bigquery else []
    settings += [("clusterBy", key) for key in table.bigquery.cluster_by] if table.bigquery else []
    for setting, expression in settings:
        match = _COLUMN_PATTERN.fullmatch(expression)
        match = match or (_PARTITION_FUNCTION_PATTERN.fullmatch(expression) if setting == "partitionBy" else None)
        if match and not (column := match[1].strip("`")).upper().startswith("_PARTITION"):
            yield setting, column


def list_policy_tags(action: proto.ActionMessage) -> Tags:
    """Return the dotted path of a column and the resource name of its tag, for each policy tag of `action`."""
    columns = action.action_descriptor.columns if action.action_descriptor else ()
    return tuple((".".join(column.path), tag) for column in columns for tag in column.bigquery_policy_tags)
