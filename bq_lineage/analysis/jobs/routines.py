"""Account for stored routines whose bodies are unknown: the tables that they read, and their variables."""

import re
from collections.abc import Callable, Iterable, Sequence

from bq_lineage.analysis.catalog import Catalog
from bq_lineage.flows import merge_flows
from bq_lineage.model import BigQueryJob, ColumnSource, Dataset, Flow, UnresolvedItem
from bq_lineage.sql.literals import strip_literals
from bq_lineage.temporary_tables.usage import TABLE_REFERENCE_PATTERN

ROUTINE_INPUTS_ADDED = UnresolvedItem(
    "the body of a routine is unknown, so the tables that the job's record lists were added without column lineage",
    level="column",
)
ROUTINE_INPUTS_UNKNOWN = UnresolvedItem("the body of a routine is unknown, so the tables that it reads may be missing")

_CALL_PATTERN = re.compile(r"(\w++)`?\s*+\(")
_FUNCTION_DEFINITION_PATTERN = re.compile(r"\bfunction\s+(?:if\s+not\s+exists\s+)?`?(\w+)`?\s*\(", re.IGNORECASE)
_CALL_WITH_ARGUMENTS_PATTERN = re.compile(r"\bcall\s+[\w`.:-]++\s*+\(\s*+[^)]", re.IGNORECASE)
# `alias.name`, or the only argument of an aggregate function.
_CERTAIN_COLUMN_PATTERN = re.compile(
    r"[\w`]\.`?(\w+)|\b(?:sum|avg|min|max|count|any_value|array_agg)\s*\(\s*(?:distinct\s+)?`?(\w+)`?\s*\)"
)


def get_routine_ids(routine_names: Iterable[str]) -> set[str]:
    """Return the lower-case last part of each of `routine_names`."""
    return {name.rpartition(".")[2].lower() for name in routine_names}


def find_called_ids(sql: str | None) -> set[str]:
    """Return the lower-case, unqualified names that are followed by an argument list in `sql`."""
    return set(_CALL_PATTERN.findall((sql or "").lower()))


def find_routine_callers(job: BigQueryJob, children: Sequence[BigQueryJob], routine_names: Iterable[str]) -> set[int]:
    """Return the indexes of the `children` of `job` that call one of `routine_names` or one of its own functions."""
    if not (routine_ids := get_routine_ids(routine_names)):
        return set()
    routine_ids |= get_routine_ids(_FUNCTION_DEFINITION_PATTERN.findall(job.sql or ""))
    return {index for index, child in enumerate(children) if not routine_ids.isdisjoint(find_called_ids(child.sql))}


def add_routine_inputs(flow: Flow, listed_inputs: set[Dataset]) -> Flow:
    """Return `flow` with the `listed_inputs` that it lacks, or the same object if it has them all."""
    # The record and the SQL spell metadata views differently.
    inputs = [table for table in listed_inputs.difference(flow.inputs) if "INFORMATION_SCHEMA" not in table.name]
    return merge_flows([flow, Flow(flow.output, tuple(inputs), "job")]) if inputs else flow


def make_column_verifier(
    job: BigQueryJob, statements: Sequence[BigQueryJob], flows: Sequence[Flow], catalog: Catalog
) -> Callable[[ColumnSource], bool]:
    """Return a predicate for the sources in `flows` that are columns, and not variables of an unknown procedure.

    A name is a column if the table's schema has it, or if one of the `statements` of `job` qualifies or aggregates it.
    If nothing indicates that variables exist, so is a name that is copied to an output column of the same name.
    """
    sql = TABLE_REFERENCE_PATTERN.sub(" ", "\n".join(strip_literals(child.sql or "") for child in statements)).lower()
    certain_names = {name for groups in _CERTAIN_COLUMN_PATTERN.findall(sql) for name in groups if name}
    has_arguments = not job.sql or job.sql_truncated or _CALL_WITH_ARGUMENTS_PATTERN.search(job.sql)
    # BigQuery runs the expression of a DECLARE or SET as a SELECT job if it reads a table.
    if not has_arguments and all(child.statement_type != "SELECT" for child in statements):
        certain_names.update(
            column.name.lower()
            for flow in flows
            for column in flow.columns
            for source in column.sources
            if source.subtype == "IDENTITY" and source.field.lower() == column.name.lower()
        )

    def is_column(source: ColumnSource) -> bool:
        name = source.field.partition(".")[0].lower()
        if not name or name in certain_names:  # The source of a star has no name.
            return True
        schema = catalog.get_schema(source.dataset)
        return schema is not None and (schema.is_complete or any(name == field.name.lower() for field in schema.fields))

    return is_column
