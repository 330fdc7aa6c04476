"""The stages that follow any source: fetching from BigQuery, analysis and selection."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, TypeVar, cast

from bq_lineage.analysis.analyzer import RunAnalyzer
from bq_lineage.analysis.result import get_skip_reason
from bq_lineage.analysis.schema_loader import SchemaFetcher
from bq_lineage.errors import LineageError
from bq_lineage.model import BigQueryJob, Dataset, Event, Invocation, RoutineDefinition, Run, Schema
from bq_lineage.pipeline.selection import (
    Patterns,
    Shard,
    ShardFilter,
    get_shard_key,
    is_action_selected,
    list_patterns,
    make_shard_filter,
    matches_any_pattern,
)
from bq_lineage.storage import StrPath
from bq_lineage.tally import Tally
from bq_lineage.temporary_tables.patterns import DEFAULT_MATCHER, TemporaryTableMatcher

if TYPE_CHECKING:
    from bq_lineage.sources.bigquery.client import BigQueryClient

Schemas = StrPath | Mapping[Dataset, Schema] | None
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_BATCH_SIZE = 200


class OnDemandSchemas(dict[Dataset, Schema]):
    """A value for `schemas` that fetches each schema with `bigquery` when analysis needs it, and keeps it."""

    def __init__(self, bigquery: BigQueryClient) -> None:
        self._bigquery = bigquery
        self.missing_tables: set[Dataset] = set()
        """The tables that analysis needed and for which BigQuery returned no schema."""

    def fetch_schemas(self, tables: Iterable[Dataset]) -> Mapping[Dataset, Schema]:
        tables = list(tables)
        schemas = self._bigquery.fetch_schemas(tables)
        self.update(schemas)
        self.missing_tables.update(table for table in tables if table not in schemas)
        return schemas


def _get_schema_fetcher(schemas: Schemas) -> SchemaFetcher | None:
    return schemas.fetch_schemas if isinstance(schemas, OnDemandSchemas) else None


def analyze_runs(
    runs: Iterable[Run],
    *,
    bigquery: BigQueryClient | None = None,
    schemas: Schemas = None,
    include_reads: bool = False,
    tally: Tally | None = None,
    matcher: TemporaryTableMatcher = DEFAULT_MATCHER,
) -> Iterator[Run]:
    """Analyze job and task `runs`, fetching missing schemas with `bigquery`.

    A task that already has flows, or has no SQL, is returned unchanged.
    """
    analyzer = create_analyzer(schemas, bigquery, matcher)
    return cast("Iterator[Run]", analyze_items(runs, analyzer, include_reads=include_reads, tally=tally or Tally()))


class InvocationAnalyzer:
    """Analyzes the runs of Dataform invocations. The runs of one invocation may arrive over several calls."""

    def __init__(
        self,
        *,
        schemas: Schemas = None,
        fetch: bool = False,
        select: Patterns = (),
        exclude: Patterns = (),
        shard: Shard | None = None,
        workers: int = 0,
        credentials: Any = None,
        tally: Tally,
    ) -> None:
        self._schemas = load_schemas(schemas)
        self._should_fetch = fetch
        self._select = list_patterns(select)
        self._exclude = list_patterns(exclude)
        self._is_in_shard = make_shard_filter(shard)
        self._worker_count = workers
        self._credentials = credentials
        self._tally = tally
        self._invocation_id: str | None = None
        self._bigquery: BigQueryClient | None = None
        self._run_analyzer = RunAnalyzer(self._schemas)
        self._analyzed_runs: dict[Dataset, Run] = {}

    def stop_fetching(self) -> None:
        """Make no further calls to BigQuery."""
        self._should_fetch = False
        self._bigquery = None

    def analyze_invocations(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Analyze `runs`, in which the runs of each invocation are adjacent."""
        for _, group in groupby(runs, lambda run: run.invocation and run.invocation.id):
            yield from self.analyze_new_runs(list(group))

    def analyze_new_runs(self, runs: Sequence[Run], *, is_in_progress: bool = False) -> Iterator[Run]:
        """Analyze `runs` of one invocation, omitting the actions that an earlier call returned."""
        invocation = runs[0].invocation
        assert invocation is not None
        if invocation.id != self._invocation_id:
            self._start_invocation(runs[0], invocation)
        new_runs = [run for run in runs if not (run.action and run.action.target in self._analyzed_runs)]
        if not new_runs:
            return iter(())
        pending_tables: set[Dataset] = set()
        if is_in_progress:  # a dependency of a finished action has either finished or was not selected
            finished_actions = [run.action for run in runs if run.action]
            pending_tables = {output for action in invocation.graph.actions for output in action.outputs}
            pending_tables -= {
                table for action in finished_actions for table in (*action.outputs, *action.dependencies)
            }
        new_runs = attach_fetched_jobs(new_runs, self._bigquery, self._tally)
        earlier_runs = list(self._analyzed_runs.values())
        analyzed_runs = self._run_analyzer.analyze_graph(invocation.graph, new_runs, earlier_runs, pending_tables)
        self._analyzed_runs |= {run.action.target: run for run in new_runs if run.action}
        return select_runs(
            analyzed_runs, self._tally, select=self._select, exclude=self._exclude, is_in_shard=self._is_in_shard
        )

    def _start_invocation(self, run: Run, invocation: Invocation) -> None:
        for pattern in (*self._select, *self._exclude):
            if not any(matches_any_pattern(action, [pattern]) for action in invocation.graph.actions):
                self._tally.warn_once(f"No action has the tag or name {pattern}.")
        self._invocation_id = invocation.id
        self._bigquery = (
            create_bigquery_client(run.project, run.location, self._credentials) if self._should_fetch else None
        )
        self._run_analyzer = RunAnalyzer(
            self._schemas,
            self._fetch_schemas if self._should_fetch else _get_schema_fetcher(self._schemas),
            self._worker_count,
            fetch_routines=self._fetch_routines,
        )
        self._analyzed_runs = {}

    def _fetch_schemas(self, tables: Iterable[Dataset]) -> Mapping[Dataset, Schema]:
        bigquery = self._bigquery
        return _fetch_or_warn(lambda: bigquery.fetch_schemas(tables), self._tally) if bigquery else {}

    def _fetch_routines(self, routine_names: Iterable[str]) -> Mapping[str, RoutineDefinition]:
        bigquery = self._bigquery
        return _fetch_or_warn(lambda: bigquery.fetch_routines(routine_names), self._tally) if bigquery else {}


def analyze_items(
    items: Iterable[Run | Event],
    analyzer: RunAnalyzer,
    *,
    bigquery: BigQueryClient | None = None,
    include_reads: bool,
    tally: Tally,
) -> Iterator[Run | Event]:
    """Yield `items` in order, with runs analyzed and events unchanged.

    With `bigquery`, each job's full record is fetched first. Jobs that write nothing require `include_reads`.
    """
    items = iter(items)
    while batch := list(islice(items, _BATCH_SIZE)):
        job_runs = [item for item in batch if isinstance(item, Run) and item.kind != "task"]
        analyzed_job_runs = iter(analyzer.analyze_jobs(attach_fetched_jobs(job_runs, bigquery)))
        for item in batch:
            if not isinstance(item, Run):
                yield item
                continue
            if item.kind != "task":
                item = next(analyzed_job_runs)
                if not include_reads and (reason := get_skip_reason(item)):
                    tally.record_skipped(reason)
                    continue
            elif item.statements and not item.flows:
                [item] = analyzer.analyze_scripts([item])
            tally.unresolved += len(item.unresolved)
            yield item


def select_runs(
    runs: Iterable[Run],
    tally: Tally,
    *,
    select: Sequence[str] = (),
    exclude: Sequence[str] = (),
    is_in_shard: ShardFilter | None = None,
) -> Iterator[Run]:
    """Yield the `runs` that pass all filters, and count excluded actions and unresolved items in `tally`."""
    for run in runs:
        if is_in_shard and not is_in_shard(get_shard_key(run)):
            continue
        if run.action and not is_action_selected(run.action, select, exclude):
            tally.record_skipped("not selected")
        else:
            tally.unresolved += len(run.unresolved)
            yield run


def attach_fetched_jobs(runs: list[Run], bigquery: BigQueryClient | None, tally: Tally | None = None) -> list[Run]:
    """Return `runs` with job records from `bigquery`, because the records from a file or from Dataform are partial.

    With `tally`, a fetch error is logged as a warning instead of raised.
    """
    if bigquery is None:
        return runs
    from bq_lineage.sources.bigquery.runs import build_job_run

    job_refs = [(run.project, run.location, job_id) for run in runs for job_id in run.job_ids if run.project]
    job_refs += [
        (related.project, related.location, related.id)
        for run in runs
        for job in run.jobs
        for related in job.related_jobs
    ]
    fetched_jobs = _fetch_or_warn(lambda: bigquery.fetch_jobs(job_refs), tally) if job_refs else {}

    def replace_job(job: BigQueryJob) -> BigQueryJob:
        # A script that rolled back a transaction is stored as a ROLLBACK statement.
        related_jobs = [
            related if related.statement_type == "ROLLBACK_TRANSACTION" else fetched_jobs.get(related.id, related)
            for related in job.related_jobs
        ]
        return fetched_jobs.get(job.id, job)._replace(related_jobs=tuple(related_jobs))

    updated_runs = []
    for run in runs:
        job_by_id = {job_id: fetched_jobs[job_id] for job_id in run.job_ids if job_id in fetched_jobs}
        job_by_id |= {job.id: replace_job(job) for job in run.jobs}
        jobs = tuple(job_by_id[job_id] for job_id in run.job_ids if job_id in job_by_id)
        location = next((job.location for job in jobs if job.location), run.location)
        updated_runs.append(
            build_job_run(jobs[0]).replace(location=location)
            if run.kind == "job"
            else run.replace(jobs=jobs, location=location)
        )
    return updated_runs


def _fetch_or_warn(fetch: Callable[[], dict[_Key, _Value]], tally: Tally | None) -> dict[_Key, _Value]:
    """Return the result of `fetch`. With `tally`, a LineageError becomes a warning and an empty result.

    Dataform has already reported what ran, so a failed fetch makes the events less detailed but loses none.
    """
    try:
        return fetch()
    except LineageError as error:
        if tally is None:
            raise
        tally.warn_once(f"{error} The events are based only on Dataform's SQL.")
        return {}


def create_analyzer(
    schemas: Schemas, bigquery: BigQueryClient | None, matcher: TemporaryTableMatcher = DEFAULT_MATCHER
) -> RunAnalyzer:
    """Create an analyzer that starts with `schemas` and fetches other schemas and routines with `bigquery`."""
    return RunAnalyzer(
        load_schemas(schemas),
        bigquery.fetch_schemas if bigquery else _get_schema_fetcher(schemas),
        fetch_routines=bigquery.fetch_routines if bigquery else None,
        matcher=matcher,
    )


def load_schemas(schemas: Schemas, project: str | None = None) -> Mapping[Dataset, Schema]:
    """Return `schemas` as a mapping, reading the files if it is a path. `project` is their default project."""
    if schemas is None or isinstance(schemas, Mapping):
        return {} if schemas is None else schemas
    from bq_lineage.sources.bigquery.schema_files import read_schemas

    return read_schemas(schemas, project)


def create_bigquery_client(project: str | None, location: str | None, credentials: Any) -> BigQueryClient:
    """Create a client. Its module is imported here because the import is slow."""
    from bq_lineage.sources.bigquery.client import BigQueryClient

    return BigQueryClient(project, location, credentials)
