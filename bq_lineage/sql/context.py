"""The input (`ScriptContext`) and the output (`ScriptLineage`) of script analysis."""

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from bq_lineage.model import ColumnSource, Dataset, Flow, Schema, UnresolvedItem
from bq_lineage.sql.column_evidence import ColumnKey


class StoredRoutine(NamedTuple):
    """A persistent procedure or function: its CREATE statement and the default project of that statement."""

    sql: str
    project: str | None = None
    from_dynamic_sql: bool = False
    """The routine was created by dynamic SQL, so messages must not include the names in it."""


class TableContents(NamedTuple):
    """The lineage of the rows in a temporary table, which one script passes to a later one."""

    inputs: frozenset[Dataset] = frozenset()
    relations: tuple[Hashable, ...] = ()
    """The columns of each set of rows that was appended: a `Schema`, or a value that only the resolver reads."""

    def append_rows(self, other: "TableContents") -> "TableContents":
        """Return the contents after the rows of `other` are appended, with columns matched by name."""
        return TableContents(self.inputs | other.inputs, tuple(dict.fromkeys(self.relations + other.relations)))


def _return_none(_: object) -> None:
    return None


def _return_false(_: object) -> bool:
    return False


@dataclass(frozen=True)
class ScriptContext:
    """The state outside a script that its lineage depends on."""

    project: str | None = None
    """The default project for `dataset.table` names. If None, such names are unresolved."""
    dataset: tuple[str, str] | None = None
    """The default project and dataset for unqualified table names."""
    get_schema: Callable[[Dataset], Schema | None] = _return_none
    get_routine: Callable[[str], StoredRoutine | None] = _return_none
    """Looks up a routine by `project.dataset.name`."""
    has_column: Callable[[ColumnKey], bool] = _return_false
    """Returns whether other scripts prove that a table of unknown schema has a column."""
    destination: Dataset | None = None
    """The destination table in the job configuration, which the script's only SELECT writes."""
    tables: Mapping[str, tuple[Dataset, ...]] = field(default_factory=dict)
    """The datasets that each unqualified name represents, for table-level lineage only."""
    variables: frozenset[str] = frozenset()
    """The lower-case names of variables declared outside the script, which must not be resolved as columns."""
    temporary_tables: Mapping[str, TableContents] = field(default_factory=dict)
    """The tables that earlier scripts wrote, by unqualified name or, outside a session, by `project.dataset.table`."""
    is_staging_table: Callable[[Dataset], bool | None] = _return_none
    """Selects persistent tables to treat as temporary. One that is read before it is written remains an input."""
    correct_table_name: Callable[[Dataset, int], Dataset] | None = None
    """Maps a table, and the number of parts with which the SQL names it, to the table that BigQuery used."""
    value_markers: Mapping[int, ColumnSource] = field(default_factory=dict)
    """An extra source for the value of a select item or an assigned expression, by the `id` of its node."""


@dataclass(frozen=True)
class ScriptLineage:
    """The datasets that a script reads and writes, and the schemas, routines and variables that it defines."""

    flows: tuple[Flow, ...] = ()
    """One flow per persistent output, in order of first write."""
    result: Flow | None = None
    """The inputs of top-level SELECT and ASSERT statements, with the columns of the last SELECT."""
    unresolved: tuple[UnresolvedItem, ...] = ()
    statement_count: int = 0
    has_branches: bool = False
    """A write or an assignment is inside a branch, loop or exception handler."""
    unknown_routines: frozenset[str] = frozenset()
    """The persistent routines that the script calls and whose bodies are unknown."""
    schemas: Mapping[Dataset, Schema | None] = field(default_factory=dict)
    """The schemas that the script changed. The value is None if the table was dropped or its schema is now unknown."""
    routines: Mapping[str, StoredRoutine | None] = field(default_factory=dict)
    """The persistent routines that the script changed. The value is None if the routine was dropped."""
    variables: frozenset[str] = frozenset()
    """The lower-case names of all variables that the script declared."""
    literal_dependent: bool = False
    """The lineage depends on the value of a string or number, other than a GROUP BY or ORDER BY ordinal."""
    temporary_tables: Mapping[str, TableContents] = field(default_factory=dict)
    """The temporary and staging tables that exist after the script, with the keys of `ScriptContext`."""
    other_reads: Flow | None = None
    """The tables and columns that the script reads and that are in neither `flows` nor, without writes, `result`."""
    proven_paths: Mapping[Dataset, Set[str]] = field(default_factory=dict)
    """The lower-case column paths that the script reads from each table of unknown schema."""
    staging_tables: frozenset[Dataset] = frozenset()
    """The persistent tables that the script created and then dropped or renamed. They are in no flow."""
