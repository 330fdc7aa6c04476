"""Find the SQL expressions of a transformation's columns.

They are derived on demand from the SQL in the event, so they add nothing to events and are masked as that SQL is.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from bq_lineage import names
from bq_lineage.explore.graph.column_paths import get_root_column
from bq_lineage.explore.graph.nodes import LineageNode, Transformation
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.sql.context import ScriptContext

if TYPE_CHECKING:
    from bq_lineage.sql.column_expressions import OutputExpressions, ScriptExpressions, SqlExpression


class ExpressionFinder:
    """Analyzes each distinct SQL text once, with the schemas of `nodes` and of their inputs."""

    def __init__(self, nodes: Iterable[LineageNode]) -> None:
        self._tables = {
            table.dataset: table
            for node in nodes
            for table in (node, *(source for writer in node.writers for source in writer.inputs.values()))
            if table.dataset.namespace == names.BIGQUERY_NAMESPACE and not table.is_job
        }
        self._tables_by_suffix: dict[tuple[str, ...], list[Dataset]] = {}
        for table in self._tables:
            _, dataset_id, table_id = names.split_table_name(table)
            self._tables_by_suffix.setdefault((table_id,), []).append(table)
            self._tables_by_suffix.setdefault((dataset_id, table_id), []).append(table)
        self._scripts: dict[tuple[str, str, str], ScriptExpressions | None] = {}
        self._outputs: dict[tuple[Transformation, str], OutputExpressions | None] = {}

    def _get_schema(self, table: Dataset) -> Schema | None:
        if table not in self._tables:
            return None
        columns, is_complete = self._tables[table].schema
        fields = tuple(SchemaField(column.name) for path, column in columns.items() if "." not in path)
        return Schema(fields, is_complete) if fields else None

    def _correct_table_name(self, table: Dataset, part_count: int) -> Dataset:
        """Return the only known table that ends with the parts in the SQL, since events omit the default dataset."""
        if table in self._tables:
            return table
        candidates = self._tables_by_suffix.get(names.split_table_name(table)[-part_count:], [])
        return candidates[0] if len(candidates) == 1 else table

    def analyze_script(self, writer: Transformation, sql: str) -> ScriptExpressions | None:
        """Return the expressions of `sql`, which the job of `writer` runs, or None if they cannot be determined."""
        if not writer.job.has_analyzed_sql:
            return None
        # sqlglot is slow to import, and stored events need it only here.
        from bq_lineage.sql.column_expressions import find_expressions

        datasets = (writer.output.dataset, *writer.inputs)
        table = next((dataset for dataset in datasets if dataset in self._tables), None)
        project, dataset_id, _ = names.split_table_name(table) if table else ("unknown",) * 3
        key = (sql, project, dataset_id)
        if key not in self._scripts:
            context = ScriptContext(
                project, (project, dataset_id), self._get_schema, correct_table_name=self._correct_table_name
            )
            self._scripts[key] = find_expressions(sql, context)
        return self._scripts[key]

    def find_output_expressions(self, writer: Transformation, sql: str) -> OutputExpressions | None:
        """Return the expressions in `sql` that the output of `writer` depends on."""
        if (writer, sql) not in self._outputs:
            script = self.analyze_script(writer, sql)
            self._outputs[writer, sql] = script and _select_output(script, writer)
        return self._outputs[writer, sql]

    def list_column_expressions(self, writer: Transformation, path: str) -> list[SqlExpression]:
        """Return the expressions with which `writer` computes or renames its column `path`, in source order."""
        output = self.find_output_expressions(writer, writer.job.sql) if writer.job.sql else None
        expressions = output.columns.get(get_root_column(path), ()) if output else ()
        return [expression for expression in expressions if not expression.is_copy]


def _select_output(script: ScriptExpressions, writer: Transformation) -> OutputExpressions | None:
    """Return the part of `script` that writes the output of `writer`.

    A Dataform table's compiled SQL, like the SQL of a job with a destination table, is a query that names no output.
    """
    written = script.outputs.get(writer.output.dataset)
    query = script.outputs.get(None)
    if written and query and writer.job.type == "table" and writer.job.target == writer.output.name:
        columns = {
            name: query.columns.get(name, ()) + written.columns.get(name, ())
            for name in query.columns | written.columns
        }
        return written._replace(columns=columns, rows=query.rows + written.rows)
    return written or query
