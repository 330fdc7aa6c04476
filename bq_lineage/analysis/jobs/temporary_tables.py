"""Pass lineage between jobs through anonymous, session and staging tables."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from bq_lineage import names
from bq_lineage.analysis.catalog import Catalog
from bq_lineage.analysis.effects import get_committed_statements
from bq_lineage.analysis.jobs.indirect_inputs import filter_column_sources
from bq_lineage.analysis.jobs.query import RESULT_TABLE
from bq_lineage.analysis.jobs.scope import JobScope, get_session_table_name
from bq_lineage.analysis.jobs.statistics import TemporaryTableTracker
from bq_lineage.analysis.jobs.transfer import get_transferred_contents
from bq_lineage.analysis.result import AnalysisResult, all_tables_resolved
from bq_lineage.model import BigQueryJob, Dataset, Flow, UnresolvedItem
from bq_lineage.sql.context import TableContents
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.temporary_tables.usage import find_table_usage

_WRITER_MISSING = "the job reads a temporary or staging table that was written by a job that is not in the input"


class TemporaryTableStore:
    """The contents of temporary tables after the jobs that have been applied. `analyze` analyzes one job."""

    def __init__(
        self,
        matcher: TemporaryTableMatcher,
        catalog: Catalog,
        analyze: Callable[[BigQueryJob, JobScope], AnalysisResult],
    ) -> None:
        self._matcher = matcher
        self._catalog = catalog
        self._analyze = analyze
        self._contents: dict[Dataset, TableContents] = {}
        self._unresolved: dict[Dataset, tuple[UnresolvedItem, ...]] = {}

    def get_contents(self, tables: Iterable[Dataset]) -> dict[Dataset, TableContents]:
        """Return the contents of `tables`. One that no applied job wrote has itself as its only input."""
        return {table: self._contents.get(table) or TableContents(frozenset([table])) for table in tables}

    def get_unresolved(self, tables: Iterable[Dataset]) -> tuple[UnresolvedItem, ...]:
        """Return the unresolved items of the jobs that wrote `tables`. Those jobs have no events to report them in."""
        return tuple(dict.fromkeys(item for table in tables for item in self._unresolved.get(table, ())))

    def apply_job(self, job: BigQueryJob) -> None:
        """Analyze the top-level `job`, and update the tables that it wrote."""
        usage = find_table_usage(job, self._matcher)
        extended_tables = [
            table
            for table, mode in usage.writes.items()
            if mode == "modify" or (mode == "append" and table in self._contents)
        ]
        earlier_tables = (*usage.reads, *extended_tables)
        scope = JobScope(self._matcher, self.get_contents(earlier_tables), job.start_time.timestamp())
        earlier_unresolved = self.get_unresolved(earlier_tables)
        written_tables = [table for table, mode in usage.writes.items() if mode != "drop"]
        contents_by_table, unresolved = self._analyze_writes(job, scope, written_tables) if written_tables else ({}, ())
        unresolved = tuple(item._replace(line=None, statement_index=None) for item in unresolved)
        for table in usage.writes:
            self._contents.pop(table, None)
            self._unresolved.pop(table, None)
        for table, contents in contents_by_table.items():
            # The analysis of DML starts from the earlier rows, but that of a job's destination has only the new rows.
            if table in extended_tables and (job.type != "QUERY" or job.statement_type in (None, "SELECT")):
                contents = scope.temporary_tables[table].append_rows(contents)
            self._contents[table] = contents
            self._unresolved[table] = tuple(dict.fromkeys((*earlier_unresolved, *unresolved)))

    def _analyze_writes(
        self, job: BigQueryJob, scope: JobScope, tables: list[Dataset]
    ) -> tuple[dict[Dataset, TableContents], tuple[UnresolvedItem, ...]]:
        """Return the contents that `job` gives each of `tables`, and its unresolved items."""
        if job.type != "QUERY":
            contents = get_transferred_contents(job, scope, self._catalog)
            return dict.fromkeys(tables, contents), self._analyze(job, scope).unresolved
        statements = get_committed_statements(job)
        is_query = job.statement_type in (None, "SELECT") and not job.children
        result = self._analyze(job._replace(output_datasets=(RESULT_TABLE,)) if is_query else job, scope)
        unresolved = result.unresolved
        contents_by_table: dict[Dataset, TableContents | None] = {
            table: _find_contents(RESULT_TABLE if is_query else table, job, result.temporary_tables) for table in tables
        }
        tracker = TemporaryTableTracker(scope)
        for statement in statements:
            tracker.add_job(statement, calls_unknown_routine=result.calls_unknown_routine)
        # A script's result is that of its last query, whose table other jobs can read.
        if job.children and statements and statements[-1].statement_type == "SELECT":
            query = statements[-1]
            script_tables = {
                table: _find_contents(table, job, result.temporary_tables) or TableContents(frozenset([table]))
                for table in filter(scope.is_temporary, query.input_datasets)
            }
            query_scope = scope._replace(temporary_tables=script_tables, variables=result.variables)
            query_contents, query_unresolved = self._analyze_writes(query, query_scope, [RESULT_TABLE])
            result_tables = set(tables).intersection(query.output_datasets + job.output_datasets)
            contents_by_table |= dict.fromkeys(result_tables, query_contents[RESULT_TABLE])
            unresolved += query_unresolved
        needs_statistics = result.calls_unknown_routine or not all_tables_resolved(result.unresolved)
        complete_contents = {}
        for table, known_contents in contents_by_table.items():
            contents = known_contents or TableContents()
            if needs_statistics or known_contents is None:
                listed_inputs = tracker.upstream_tables.get(job.output_datasets[0] if is_query else table)
                unknown_inputs = () if known_contents or listed_inputs is not None else (table,)
                contents = contents._replace(inputs=contents.inputs.union(listed_inputs or unknown_inputs))
            complete_contents[table] = contents
        return complete_contents, unresolved


def _find_contents(
    table: Dataset, job: BigQueryJob, contents_by_key: Mapping[str, TableContents]
) -> TableContents | None:
    """Return the contents of `table` after `job`, whose SQL may name it in several ways."""
    session_name = get_session_table_name(table)
    keys = (f"{job.project}._SESSION.{session_name}", session_name, table.name) if session_name else (table.name,)
    return next((contents_by_key[key] for key in keys if key in contents_by_key), None)


def remove_temporary_inputs(result: AnalysisResult, matcher: TemporaryTableMatcher) -> AnalysisResult:
    """Return `result` without the temporary tables that remain as inputs, and report each as unresolved."""
    for flow in (*result.flows, *result.planned_flows):
        if any(map(matcher.is_temporary, flow.inputs)):
            break
    else:
        return result

    def remove_inputs(flow: Flow) -> Flow:
        inputs = tuple(table for table in flow.inputs if not matcher.is_temporary(table))
        if inputs == flow.inputs:
            return flow
        return filter_column_sources(replace(flow, inputs=inputs), lambda source: source.dataset in inputs)

    # A job that only reads loses no edge, and a statement-level item would make it look like a possible write.
    unresolved = [
        UnresolvedItem(
            _WRITER_MISSING if names.is_temporary_table(table) else f"{_WRITER_MISSING}: {table.name}",
            level="statement" if flow.output else "column",
        )
        for flow in result.flows
        for table in filter(matcher.is_temporary, flow.inputs)
    ]
    return result._replace(
        flows=tuple(map(remove_inputs, result.flows)),
        planned_flows=tuple(map(remove_inputs, result.planned_flows)),
        unresolved=tuple(dict.fromkeys((*result.unresolved, *unresolved))),
    )
