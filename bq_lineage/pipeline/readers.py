"""One `read_*` function for each kind of input. Each returns analyzed runs.

The arguments correspond to the CLI options of the same names. `credentials` is a google-auth object or a key as a dict.
`tally` counts the input that produced no run. Sources are imported on first use, because most are slow to import.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError
from bq_lineage.model import Event, Run
from bq_lineage.pipeline.graph_matching import analyze_items_with_graph
from bq_lineage.pipeline.selection import Patterns, Shard, list_patterns, make_shard_filter
from bq_lineage.pipeline.stages import (
    InvocationAnalyzer,
    Schemas,
    analyze_items,
    create_analyzer,
    create_bigquery_client,
    load_schemas,
    select_runs,
)
from bq_lineage.storage import StrPath
from bq_lineage.tally import Tally
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher

if TYPE_CHECKING:
    pass

Paths = StrPath | Iterable[StrPath]
Since = datetime | timedelta | None


def read_dataform(
    source: StrPath,
    *,
    results: StrPath | None = None,
    project: str | None = None,
    location: str | None = None,
    event_time: datetime | None = None,
    since: Since = None,
    wait: float | None = None,
    schemas: Schemas = None,
    fetch: bool | None = None,
    select: Patterns = (),
    exclude: Patterns = (),
    shard: Shard | None = None,
    workers: int = 0,
    credentials: Any = None,
    tally: Tally | None = None,
) -> Iterator[Run]:
    """Read Dataform runs and their actions.

    `source` is a graph file, a project directory, a hosted repository or invocation, or a completion log entry.
    """
    from bq_lineage.sources.dataform.credentials import DataformCredentials, read_credentials

    tally = tally or Tally()
    runs: Iterable[Run]
    if resource_name := _find_hosted_resource_name(source):
        from bq_lineage.sources.dataform.hosted.runs import read_hosted_runs

        if results is not None:
            requirement = f"cannot be used with {resource_name}, because hosted Dataform provides the results"
            raise InvalidArgumentError("results", results, requirement)
        runs = read_hosted_runs(
            resource_name,
            since=_resolve_since(since),
            wait=wait,
            project=project,
            location=location,
            credentials=credentials,
            tally=tally,
        )
    else:
        from bq_lineage.sources.dataform.cli.runs import read_runs

        if since is not None:
            requirement = f"requires a hosted repository (projects/P/locations/L/repositories/R), not {source}"
            raise InvalidArgumentError("since", HIDDEN_VALUE, requirement)
        saved_credentials = credentials if isinstance(credentials, DataformCredentials) else None
        if saved_credentials is None and (not (project and location) or (fetch and credentials is None)):
            saved_credentials = read_credentials(source)
        runs = read_runs(
            source,
            results=results,
            project=project,
            location=location,
            credentials=saved_credentials,
            event_time=_convert_to_utc(event_time),
            tally=tally,
        )
        credentials = credentials or saved_credentials
    analyzer = InvocationAnalyzer(
        schemas=load_schemas(schemas, project),
        fetch=bool(resource_name) if fetch is None else fetch,
        select=select,
        exclude=exclude,
        shard=shard,
        workers=workers,
        credentials=credentials,
        tally=tally,
    )
    return analyzer.analyze_invocations(runs)


def _find_hosted_resource_name(source: StrPath) -> str | None:
    """Return the hosted repository or invocation that `source` names, directly or in a completion log entry file."""
    from bq_lineage.sources.dataform.hosted import resource_names

    name = os.fspath(source)
    if os.path.isdir(name):
        return None
    if name.startswith("projects/") and "/locations/" in name and not os.path.exists(name):
        return name  # if the name is malformed, the reader's error shows the expected format
    return resource_names.parse_resource_name(name) or resource_names.read_invocation_name(name)


def read_stored(
    paths: Paths,
    *,
    graph: StrPath | None = None,
    project: str | None = None,
    location: str | None = None,
    schemas: Schemas = None,
    fetch: bool = False,
    include_reads: bool = False,
    staging_tables: Patterns = (),
    select: Patterns = (),
    exclude: Patterns = (),
    shard: Shard | None = None,
    credentials: Any = None,
    tally: Tally | None = None,
) -> Iterator[Run | Event]:
    """Read the stored jobs in `paths` as runs, and pass stored events through.

    With `graph`, the jobs that Dataform ran are reported as the actions of that graph. The arguments are checked at
    the call. `paths` are read during iteration, up to the sizes that the files had at the call.
    """
    from bq_lineage.sources.bigquery.stored import read_stored_runs

    select = _list_action_patterns("select", select, graph)
    exclude = _list_action_patterns("exclude", exclude, graph)
    tally = tally or Tally()
    is_in_shard = make_shard_filter(shard)
    bigquery = create_bigquery_client(project, location, credentials) if fetch else None
    matcher = TemporaryTableMatcher(staging_tables)
    analyzer = create_analyzer(load_schemas(schemas, project), bigquery, matcher)
    # With a graph, sharding follows matching, because all jobs of an action belong to the same shard.
    items = read_stored_runs(
        list_paths(paths),
        project=project,
        location=location,
        is_in_shard=None if graph else is_in_shard,
        tally=tally,
        matcher=matcher,
    )
    if graph is None:
        return analyze_items(items, analyzer, bigquery=bigquery, include_reads=include_reads, tally=tally)

    from bq_lineage.sources.dataform.graph import read_graph

    return analyze_items_with_graph(
        items,
        read_graph(graph, project=project, tally=tally),
        analyzer,
        bigquery=bigquery,
        include_reads=include_reads,
        select=select,
        exclude=exclude,
        is_in_shard=is_in_shard,
        tally=tally,
    )


def _list_action_patterns(parameter: str, value: Patterns, graph: StrPath | None) -> list[str]:
    """Return the patterns in the `value` of `parameter`. Raises InvalidArgumentError if there is no `graph`."""
    patterns = list_patterns(value)
    if patterns and graph is None:
        raise InvalidArgumentError(parameter, patterns[0], "applies to Dataform actions, so it requires `graph=`")
    return patterns


def read_jobs(
    ids: str | Iterable[str] = (),
    *,
    since: Since = None,
    graph: StrPath | None = None,
    project: str | None = None,
    location: str | None = None,
    schemas: Schemas = None,
    fetch: bool = True,
    include_reads: bool = False,
    staging_tables: Patterns = (),
    select: Patterns = (),
    exclude: Patterns = (),
    shard: Shard | None = None,
    credentials: Any = None,
    tally: Tally | None = None,
) -> Iterator[Run]:
    """Fetch the BigQuery jobs in `ids`, written as `PROJECT:LOCATION.JOB_ID`, and those that ended after `since`.

    With `graph`, the jobs that Dataform ran are reported as the actions of that graph.
    """
    from bq_lineage.sources.bigquery.live import fetch_live_runs

    select = _list_action_patterns("select", select, graph)
    exclude = _list_action_patterns("exclude", exclude, graph)
    tally = tally or Tally()
    is_in_shard = make_shard_filter(shard)
    bigquery = create_bigquery_client(project, location, credentials)
    job_ids = [ids] if isinstance(ids, str) else list(ids)
    if not job_ids and since is None:
        raise InvalidArgumentError("since", HIDDEN_VALUE, "is required if no job id is passed")
    matcher = TemporaryTableMatcher(staging_tables)
    analyzer = create_analyzer(load_schemas(schemas, project), bigquery if fetch else None, matcher)
    fetch_runs = partial(fetch_live_runs, bigquery, job_ids, tally=tally, matcher=matcher)
    since = _resolve_since(since)
    if graph is None:
        runs = fetch_runs(since=since, is_in_shard=is_in_shard)
        return cast("Iterator[Run]", analyze_items(runs, analyzer, include_reads=include_reads, tally=tally))

    from bq_lineage.sources.dataform.graph import read_graph
    from bq_lineage.sources.dataform.job_matching.matcher import MAX_JOB_GAP

    # An action that ends after `since` may have jobs that ended before it.
    min_end_time = None if job_ids else since
    items = analyze_items_with_graph(
        fetch_runs(since=min_end_time - MAX_JOB_GAP if min_end_time else since, is_in_shard=None),
        read_graph(graph, project=project, tally=tally),
        analyzer,
        bigquery=None,  # Live jobs are already complete.
        include_reads=include_reads,
        select=select,
        exclude=exclude,
        is_in_shard=is_in_shard,
        tally=tally,
        min_end_time=min_end_time,
        now=datetime.now(UTC),
    )
    return cast("Iterator[Run]", items)


def read_sql(
    paths: Paths,
    *,
    project: str | None = None,
    dataset: str | None = None,
    location: str | None = None,
    event_time: datetime | None = None,
    schemas: Schemas = None,
    fetch: bool = False,
    staging_tables: Patterns = (),
    shard: Shard | None = None,
    credentials: Any = None,
    tally: Tally | None = None,
) -> Iterator[Run]:
    """Read the SQL scripts in `paths`. Each can refer to the tables that earlier scripts create.

    `dataset` is the default dataset for unqualified table names.
    """
    from bq_lineage.sources.sql_files import read_sql_runs

    default_dataset = _parse_dataset(dataset, project) if dataset else None
    is_in_shard = make_shard_filter(shard)
    runs = read_sql_runs(
        list_paths(paths),
        project=project,
        location=location,
        dataset=default_dataset,
        event_time=_convert_to_utc(event_time),
    )
    analyzer = create_analyzer(
        load_schemas(schemas, project),
        create_bigquery_client(project, location, credentials) if fetch else None,
        TemporaryTableMatcher(staging_tables),
    )
    return select_runs(analyzer.analyze_scripts(runs, default_dataset), tally or Tally(), is_in_shard=is_in_shard)


def _parse_dataset(dataset: str, default_project: str | None) -> tuple[str, str]:
    """Split `dataset` into its project and name. A domain-scoped project is written `example.com:project`."""
    separator = "." if "." in dataset.rpartition(":")[2] else ":"
    project, _, name = dataset.rpartition(separator)
    project = project or default_project or ""
    if not (project and name) or "." in project.rpartition(":")[2]:
        raise InvalidArgumentError("dataset", dataset, "must be PROJECT.DATASET, or DATASET if `project=` is set")
    return project, name


def read_datapipelab(
    config: StrPath,
    *,
    params: Mapping[str, str] | None = None,
    project: str | None = None,
    location: str | None = None,
    event_time: datetime | None = None,
    schemas: Schemas = None,
    tally: Tally | None = None,
) -> Iterator[Run]:
    """Read a datapipelab pipeline and its nodes from the file `config`, without running it."""
    from bq_lineage.sources.datapipelab.runs import read_pipeline_runs

    tally = tally or Tally()
    runs = read_pipeline_runs(
        config,
        params=params or {},
        project=project,
        location=location,
        event_time=_convert_to_utc(event_time),
        schemas=load_schemas(schemas, project),
        tally=tally,
    )
    return select_runs(runs, tally)


def list_paths(paths: Paths) -> list[StrPath]:
    """Return `paths`, which is one path or several, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _convert_to_utc(timestamp: datetime | None) -> datetime | None:
    """Convert `timestamp` to UTC. A naive value is treated as UTC, as in BigQuery."""
    return timestamp and timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC)


def _resolve_since(since: Since) -> datetime | None:
    return datetime.now(UTC) - since if isinstance(since, timedelta) else _convert_to_utc(since)
