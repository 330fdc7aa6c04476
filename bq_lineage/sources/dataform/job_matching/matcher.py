"""Convert the runs of stored jobs into runs of the Dataform actions that submitted those jobs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from bq_lineage.model import Action, BigQueryJob, DataformGraph, Invocation, Run
from bq_lineage.sources.dataform.executed_sql import find_assertion_query, replace_action_sql
from bq_lineage.sources.dataform.graph import get_workflow_name
from bq_lineage.sources.dataform.hosted.resource_names import format_workflow_name
from bq_lineage.sources.dataform.hosted.wrapper_script import (
    contains_query,
    detect_incremental_run,
    infer_action,
    normalize_sql,
)
from bq_lineage.sources.dataform.job_matching.action_index import (
    ALL_QUERIES,
    INVOCATION_LABEL,
    REPOSITORY_LABEL,
    ActionIndex,
    ActionStep,
    count_cli_jobs,
    is_hosted_job,
)
from bq_lineage.tally import Tally

MAX_JOB_GAP = timedelta(hours=1)
"""The maximum time between two jobs of one action. The CLI submits them consecutively, but BigQuery may queue one."""
_UUID_SUFFIX = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
_SEARCH_PREFIX_LENGTH = 60
"""The number of leading characters by which a statement of the graph is located in truncated SQL."""
_UNMATCHED_JOBS_WARNING = (
    "Some Dataform jobs match no action in the graph, so they are reported as plain BigQuery jobs. "
    "Compile the graph from the same commit, with the same variables and suffixes."
)


@dataclass
class _JobSequence:
    """The runs of consecutive jobs of one action, and the steps that match the last job."""

    runs: list[Run]
    steps: frozenset[ActionStep]


def match_jobs_to_actions(
    runs: Iterable[Run], graph: DataformGraph, tally: Tally, now: datetime | None = None
) -> Iterator[Run]:
    """Yield `runs`, replacing those that match an action in `graph` with a run of that action.

    Actions with several jobs are yielded last, because their jobs may appear in any order. With `now`, the time at
    which live jobs were listed, an action whose next job may still follow is counted as unfinished.
    """
    action_lookup = ActionIndex(graph)
    deferred_sequences: list[_JobSequence] = []
    for run in runs:
        job = run.jobs[0]
        is_hosted = is_hosted_job(job)
        if not job.id.startswith("dataform-") and not is_hosted:
            yield run
        elif is_hosted and (action := action_lookup.find_hosted_action(job)):
            yield _build_hosted_run(run, action, graph)
        elif is_hosted or not (steps := action_lookup.find_cli_steps(job)):
            tally.warn_once(_UNMATCHED_JOBS_WARNING)
            yield run
        elif all(
            job_index == ALL_QUERIES or count_cli_jobs(graph.actions[action_index]) == 1
            for action_index, job_index in steps
        ):
            yield from _resolve_sequence(_JobSequence([run], steps), graph, tally)
        else:
            deferred_sequences.append(_JobSequence([run], steps))
    for sequence in _join_consecutive_jobs(deferred_sequences):
        may_continue = now is not None and now - sequence.runs[-1].end_time < MAX_JOB_GAP
        yield from _resolve_sequence(sequence, graph, tally, may_continue=may_continue)


def _join_consecutive_jobs(single_jobs: list[_JobSequence]) -> list[_JobSequence]:
    """Append each of `single_jobs` to the sequence whose previous step ended most recently before the job started."""
    sequences: list[_JobSequence] = []
    # Maps (command key, next expected step) to (sequence, last run) pairs. A pair is stale once its sequence grows.
    open_sequences: dict[tuple[object, ActionStep], list[tuple[_JobSequence, Run]]] = {}
    single_jobs.sort(key=_get_sort_key)
    for single_job in single_jobs:
        run = single_job.runs[0]
        job = run.jobs[0]
        # All jobs of one CLI command have the same project and --job-prefix.
        command_key = job.project, _UUID_SUFFIX.split(job.id)[0] if _UUID_SUFFIX.search(job.id) else ""
        predecessors = []
        for step in single_job.steps:
            entries = open_sequences.get((command_key, step), [])
            entries[:] = [
                (sequence, last_run)
                for sequence, last_run in entries
                if sequence.runs[-1] is last_run and run.start_time - last_run.end_time < MAX_JOB_GAP
            ]
            predecessors += [sequence for sequence, last_run in entries if last_run.end_time <= run.start_time]
        if predecessors:
            sequence = max(predecessors, key=lambda sequence: (sequence.runs[-1].end_time, sequence.runs[-1].job_ids))
            sequence.runs.append(run)
            sequence.steps = _get_next_steps(sequence.steps) & single_job.steps
        else:
            first_steps = frozenset(step for step in single_job.steps if step[1] == 0)
            sequence = _JobSequence([run], first_steps or single_job.steps)
            sequences.append(sequence)
        if run.status == "COMPLETE":
            for step in _get_next_steps(sequence.steps):
                open_sequences.setdefault((command_key, step), []).append((sequence, run))
    return sequences


def _get_sort_key(sequence: _JobSequence) -> tuple[datetime, int, tuple[str, ...]]:
    run = sequence.runs[0]
    return run.start_time, min(job_index for _, job_index in sequence.steps), run.job_ids


def _get_next_steps(steps: frozenset[ActionStep]) -> frozenset[ActionStep]:
    return frozenset((action_index, job_index + 1) for action_index, job_index in steps)


def _resolve_sequence(
    sequence: _JobSequence, graph: DataformGraph, tally: Tally, *, may_continue: bool = False
) -> Iterator[Run]:
    """Yield the action run for `sequence`, or its plain job runs unless it is the end of exactly one action.

    The run id of an action is derived from its last job, so no action run can be built without that job.
    """
    steps = [(graph.actions[action_index], job_index) for action_index, job_index in sequence.steps]
    has_failed = sequence.runs[-1].status != "COMPLETE"
    final_steps = [
        (action, job_index)
        for action, job_index in steps
        if has_failed or job_index in (ALL_QUERIES, count_cli_jobs(action) - 1)
    ]
    if len(final_steps) == 1:
        yield _build_cli_run(sequence.runs, *final_steps[0], graph)
    elif (may_continue and not final_steps) or all(action.type == "assertion" for action, _ in steps):
        tally.unfinished += 1
    else:
        yield from sequence.runs


def _build_cli_run(job_runs: Sequence[Run], action: Action, last_job_index: int, graph: DataformGraph) -> Run:
    last_run = job_runs[-1]
    jobs = tuple(run.jobs[0] for run in job_runs)
    run = replace(
        last_run,
        start_time=job_runs[0].start_time,
        statements=tuple(job.sql for job in jobs if job.sql and not job.sql_truncated),
        job_ids=tuple(job.id for job in jobs),
        jobs=jobs,
        # CLI jobs do not identify their invocation, so the run has no parent.
        invocation=Invocation(id=None, name=get_workflow_name(graph), run_type="cli-manual", graph=graph),
        is_incremental=_detect_incremental_job(jobs[0], action),
        # The CLI evaluates an assertion from the row count that its second job returns, which no job record contains.
        has_assertion_result=action.type != "assertion" or last_run.status != "COMPLETE",
    )
    if action.type == "operation":
        # The graph has each job's SQL untruncated. A failed action also reports the tables of its remaining queries.
        statements = action.statements[max(last_job_index + 1 - len(job_runs), 0) :]
        return replace(run, statements=statements, action=replace(action, statements=statements))
    if action.type == "assertion":
        query = find_assertion_query(run.statements[0]) if run.statements else None
        return replace(run, action=replace(action, full_query=query or action.full_query))
    # Prefer the job's SQL: the graph may be newer than the job.
    if not _needs_graph_sql(jobs[0], action):
        action = replace(action, full_query=None, incremental_query=None, statements=())
        action = replace_action_sql(action, run.statements) if run.statements else action
    return replace(run, action=action)


def _build_hosted_run(run: Run, action: Action, graph: DataformGraph) -> Run:
    job = run.jobs[0]
    labels = dict(job.labels)
    invocation_id = (labels.get(INVOCATION_LABEL) or None) if labels.get(REPOSITORY_LABEL) else None
    invocation = Invocation(
        id=invocation_id,
        name=format_workflow_name(job.project, labels.get(REPOSITORY_LABEL, "")),
        run_type="hosted",
        graph=graph,
    )
    script = job.sql if job.sql and not job.sql_truncated else ""
    run = replace(
        run,
        invocation=invocation,
        is_incremental=_detect_incremental_job(job, action),
        statements=(script,) if script else (),
    )
    if action.type == "dataPreparation" or _needs_graph_sql(job, action) or _matches_graph_sql(script, action):
        return replace(run, action=action)
    inferred_action = infer_action(action.target, script)
    action = replace(
        action,
        full_query=inferred_action.full_query,
        incremental_query=inferred_action.incremental_query,
        statements=(),
    )
    return replace(run, action=action)


def _needs_graph_sql(job: BigQueryJob, action: Action) -> bool:
    """Return whether the SQL of `job` is missing, or is truncated inside one of the statements of `action`."""
    if not (job.sql and job.sql_truncated):
        return not job.sql
    statements = list(action.statements)
    for query in filter(None, (action.full_query, action.incremental_query)):
        statements += (*query.pre_operations, query.query, *query.post_operations)
    sql = normalize_sql(job.sql)
    for statement in map(normalize_sql, statements):
        prefix = statement[:_SEARCH_PREFIX_LENGTH]
        if any(offset >= 0 and statement.startswith(sql[offset:]) for offset in (sql.find(prefix), sql.rfind(prefix))):
            return True
    return False


def _matches_graph_sql(script: str, action: Action) -> bool:
    """Return whether `script` contains every query of `action` that it could have executed."""
    matches = [contains_query(script, query) for query in (action.full_query, action.incremental_query) if query]
    return any(matches) and (all(matches) or detect_incremental_run(script, action) is not None)


def _detect_incremental_job(job: BigQueryJob, action: Action) -> bool | None:
    """Return whether `job` ran the incremental query of `action` rather than the full query, or None if unknown.

    Truncated SQL is ignored, because the missing part may contain the other query.
    """
    if action.incremental_query is None:
        return None
    is_incremental = detect_incremental_run(job.sql, action) if job.sql and not job.sql_truncated else None
    if is_incremental is None:
        return detect_incremental_run("\n".join(_iter_child_statements(job)), action)
    return is_incremental


def _iter_child_statements(job: BigQueryJob) -> Iterator[str]:
    for child in job.children:
        if child.children:
            yield from _iter_child_statements(child)
        elif child.sql and child.statement_type not in ("CREATE_PROCEDURE", "SCRIPT"):
            yield child.sql
