"""The immutable values that the layers exchange. This module does no I/O.

Values that are created or hashed millions of times are named tuples, for speed. The rest are frozen dataclasses.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

Event = dict[str, Any]
"""An OpenLineage run event as plain JSON data."""

RunStatus = Literal["COMPLETE", "FAIL", "ABORT"]
RunIdVersion = Literal[5, 7]
RunKind = Literal["task", "action", "invocation", "job"]
Evidence = Literal["job", "sql", "possible", "declared"]
LifecycleChange = Literal["ALTER", "CREATE", "DROP", "OVERWRITE", "RENAME", "TRUNCATE"]
DatasetKind = Literal["table", "view", "materialized view", "external table", "snapshot", "model", "file"]
Tags = tuple[tuple[str, str], ...]


class Dataset(NamedTuple):
    """A table, view, model or file in OpenLineage's naming. Create one with `bq_lineage.names`."""

    namespace: str
    name: str


class SchemaField(NamedTuple):
    """A column or struct field. `type` is a GoogleSQL scalar type, `STRUCT`, or None when unknown."""

    name: str
    type: str | None = None
    fields: tuple[SchemaField, ...] = ()
    repeated: bool = False
    description: str | None = None


class Schema(NamedTuple):
    """A dataset's columns in order. If `is_complete` is false, it has additional unknown columns."""

    fields: tuple[SchemaField, ...]
    is_complete: bool = True


class ColumnSource(NamedTuple):
    """An input column of an output column. `field` is a dotted path; the other fields are OpenLineage's."""

    dataset: Dataset
    field: str
    type: Literal["DIRECT", "INDIRECT"] = "DIRECT"
    subtype: str = "IDENTITY"
    masking: bool = False


class ColumnLineage(NamedTuple):
    """An output column, as a dotted path, and its sorted sources."""

    name: str
    sources: tuple[ColumnSource, ...]


class PassThrough(NamedTuple):
    """The columns of unknown name that an output gets from a table or struct through a star, under the same names."""

    source: ColumnSource
    """The struct whose fields are passed through, or the table if `field` is empty."""
    output_path: str = ""
    """The output's struct column that receives the fields. It is empty for top-level columns."""
    excluded_names: tuple[str, ...] = ()
    """The sorted, lower-case names that are not passed through."""
    is_ambiguous: bool = False
    """An output column may come from another star instead, unless `source` is known to have it."""


class UnresolvedItem(NamedTuple):
    """Lineage that could not be determined. `message` may contain identifiers but never a literal's value."""

    message: str
    line: int | None = None
    statement_index: int | None = None
    level: Literal["statement", "column"] = "statement"
    """`statement`: tables may be missing. `column`: the tables are correct, and some column edges are missing."""
    column: str | None = None
    """The dotted path of the column, if the cause is a column or field that no table in scope has."""
    is_pass_through: bool = False
    """The only missing edges are those that a `PassThrough` of the flow describes."""
    is_invalid: bool = False
    """BigQuery rejects the SQL, provided that the schemas that it was analyzed with are current."""
    is_unreferenced: bool = False
    """The error is in a CTE that no query references. The GoogleSQL analyzer rejects it, but BigQuery may not."""


@dataclass(frozen=True, slots=True)
class Flow:
    """One output with its sorted inputs. `output` is None for a statement that only reads."""

    output: Dataset | None
    inputs: tuple[Dataset, ...] = ()
    evidence: Evidence = "sql"
    columns: tuple[ColumnLineage, ...] = ()
    row_sources: tuple[ColumnSource, ...] = ()
    """The INDIRECT sources that affect every row: filters and join, group and sort keys."""
    schema: Schema | None = None
    kind: DatasetKind | None = None
    lifecycle_change: LifecycleChange | None = None
    renamed_from: Dataset | None = None
    pass_throughs: tuple[PassThrough, ...] = ()
    unresolved_columns: tuple[str, ...] = ()
    """The `columns` that may have more sources than they list. `*` represents top-level columns of unknown name."""
    description: str | None = None
    """The description in the output's DDL options."""


class RoutineDefinition(NamedTuple):
    """The current definition of a stored function or procedure."""

    sql: str
    """Its CREATE statement."""
    project: str
    modified_time: float
    """The Unix time of its last change."""


class OutputStatistics(NamedTuple):
    """The amount of data that a job wrote."""

    row_count: int | None = None
    size_bytes: int | None = None
    file_count: int | None = None


class BigQueryJob(NamedTuple):
    """The metadata of one finished BigQuery job, independent of the record format."""

    id: str
    project: str
    start_time: datetime
    end_time: datetime
    location: str | None = None
    type: Literal["QUERY", "LOAD", "COPY", "EXTRACT"] = "QUERY"
    statement_type: str | None = None
    """BigQuery's statement type: SELECT, MERGE, SCRIPT and so on. For a copy job: COPY, CLONE, SNAPSHOT, RESTORE."""
    status: RunStatus = "COMPLETE"
    error: str | None = None
    skipped: bool = False
    """Whether IF EXISTS or IF NOT EXISTS left the target table unchanged."""
    sql: str | None = None
    sql_truncated: bool = False
    legacy_sql: bool = False
    default_dataset: tuple[str, str] | None = None
    """The project and the dataset."""
    input_datasets: tuple[Dataset, ...] = ()
    """From the job record: a query's referenced tables, or the sources of a load, copy or extract."""
    referenced_views: tuple[Dataset, ...] = ()
    output_datasets: tuple[Dataset, ...] = ()
    """From the job record, including anonymous tables: the destination or DDL target, or an extract's files."""
    lists_truncated: bool = False
    """Whether the record of a load, copy or extract lacks some of its files or source tables."""
    external_tables: tuple[tuple[str, tuple[Dataset, ...]], ...] = ()
    """The name and the files of each temporary external table in the query."""
    lifecycle_change: LifecycleChange | None = None
    """The effect of the write disposition or the DDL operation, if the job record specifies it."""
    schema: Schema | None = None
    """The destination's schema, if the job record contains it."""
    output_statistics: OutputStatistics | None = None
    labels: Tags = ()
    parent_id: str | None = None
    child_count: int | None = None
    children: tuple[BigQueryJob, ...] = ()
    """A script's child jobs that were found, oldest first."""
    session_id: str | None = None
    transaction_id: str | None = None
    """The transaction that a single-statement job belongs to."""
    related_jobs: tuple[BigQueryJob, ...] = ()
    """The jobs that wrote the temporary tables that this job reads, or that rolled it back, oldest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ActionQuery:
    """The full or incremental query of a Dataform table or assertion, with its pre- and post-operations."""

    query: str
    pre_operations: tuple[str, ...] = ()
    post_operations: tuple[str, ...] = ()


class IncrementalConfig(NamedTuple):
    """The settings of an incremental Dataform table."""

    on_schema_change: str | None
    """IGNORE, FAIL, EXTEND or SYNCHRONIZE. None if the source does not report it."""
    is_protected: bool
    """Whether a full refresh leaves the table's existing rows in place."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Action:
    """A Dataform action as its code defines it."""

    target: Dataset
    type: Literal["table", "operation", "assertion", "notebook", "dataPreparation", "propertyGraph"]
    kind: DatasetKind | None = None
    """The kind of dataset that a table action builds."""
    full_query: ActionQuery | None = None
    """The compiled query of a table, assertion or data preparation; None if it is generated at run time."""
    incremental_query: ActionQuery | None = None
    statements: tuple[str, ...] = ()
    """Complete statements: an operation's queries, or any action's tasks in an execution graph."""
    outputs: tuple[Dataset, ...] = ()
    """The declared outputs. Empty for an assertion or an operation without `hasOutput`."""
    dependencies: tuple[Dataset, ...] = ()
    """The targets of the actions that must run first, including assertions and operations."""
    sources: tuple[Dataset, ...] = ()
    """The tables that the definition references outside SQL, as in a property graph."""
    asserted_table: Dataset | None = None
    """The table that a generated assertion belongs to."""
    file: str | None = None
    description: str | None = None
    column_descriptions: tuple[tuple[str, str], ...] = ()
    """The dotted path and the description of each documented column."""
    policy_tags: Tags = ()
    """The dotted path of a column and the resource name of its tag, for each BigQuery policy tag."""
    key_columns: tuple[tuple[str, str], ...] = ()
    """The setting and the column name, for each column in `uniqueKey`, `partitionBy` and `clusterBy`."""
    incremental: IncrementalConfig | None = None
    tags: tuple[str, ...] = ()
    disabled: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class DataformGraph:
    """A Dataform project: every action, whether or not it ran."""

    actions: tuple[Action, ...]
    declarations: tuple[Dataset, ...] = ()
    declared_policy_tags: tuple[tuple[Dataset, Tags], ...] = ()
    """The policy tags of each declaration that has some, as in `Action.policy_tags`."""
    default_project: str | None = None
    default_dataset: str | None = None
    location: str | None = None
    core_version: str | None = None
    variables: Tags = field(default=(), repr=False)
    """The compilation variables. They are never sent, and are used to mask the values of those with secret names."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Invocation:
    """One execution of a Dataform project, the parent of its actions' runs."""

    id: str | None
    """Stable across reads of the same execution, and different for a rerun. Run ids are derived from it.

    None if an action's jobs do not identify their execution. The action then has no parent run.
    """
    name: str
    """The job name of the parent run, the same for every run of the project."""
    run_type: Literal["cli-manual", "hosted", "declared"]
    graph: DataformGraph
    start_time: datetime | None = None
    """None if only the jobs of its actions are available."""
    repository_url: str | None = None
    commit: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """A job other than a Dataform action or a BigQuery job: a SQL file, tracked code or a datapipelab node."""

    namespace: str
    name: str
    id: str
    """Stable across reads of the same execution, and different for a rerun. The run id is derived from it."""
    integration: str
    type: str
    dialect: str = "bigquery"
    file: str | None = None
    facets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """User-defined run facets, by name."""


class Parent(NamedTuple):
    """A reference to a run and its job, as used in the `parent` facet."""

    run_id: str
    namespace: str
    name: str
    root: Parent | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished execution of a task, a Dataform action, a Dataform invocation or a BigQuery job. See `kind`.

    A source sets the metadata, and analysis adds `flows` and `unresolved`.
    """

    status: RunStatus
    start_time: datetime
    end_time: datetime
    error: str | None = None
    project: str | None = None
    """The project in which its jobs ran (the credentials project)."""
    location: str | None = None
    statements: tuple[str, ...] = ()
    """The executed SQL if it is known, or else the compiled SQL."""
    job_ids: tuple[str, ...] = ()
    """The ids of its top-level BigQuery jobs, oldest first."""
    jobs: tuple[BigQueryJob, ...] = ()
    """The jobs in `job_ids` whose records are available."""
    invocation: Invocation | None = None
    action: Action | None = None
    is_incremental: bool | None = None
    """Whether an incremental table ran its incremental query or its full query. None if unknown."""
    task: Task | None = None
    parent: Task | Parent | None = None
    """The parent run, other than `invocation`."""
    declared: bool = False
    """Whether the run is derived from code alone, with no record of an execution."""
    has_assertion_result: bool = True
    """False for an assertion known only from its jobs, which succeed whether or not it found rows."""
    flows: tuple[Flow, ...] = ()
    unresolved: tuple[UnresolvedItem, ...] = ()
    statement_count: int = 0
    planned_flows: tuple[Flow, ...] = ()
    """The writes in a job's SQL. The job name comes from them, so it is the same after a failure or another branch."""
    other_reads: Flow | None = None
    """The tables and columns that the SQL reads but that affect none of `flows`, as in an ASSERT."""
    output_statistics: tuple[tuple[Dataset, OutputStatistics], ...] = ()
    input_schemas: Mapping[Dataset, Schema] = field(default_factory=dict, hash=False, repr=False)
    """The known schemas of the inputs of `flows`."""

    @property
    def kind(self) -> RunKind:
        """Which of `task`, `action` and `invocation` identifies this run, or `job` if none does."""
        if self.task:
            return "task"
        if self.action:
            return "action"
        return "invocation" if self.invocation else "job"

    def replace(self, **changes: Any) -> Run:
        """Return a copy with `changes`. It is ten times faster than `dataclasses.replace`, which speeds up replay."""
        copy = object.__new__(Run)
        copy.__dict__.update(self.__dict__, **changes)
        return copy
