"""Join a Dataform graph and the outcome of running it into Runs."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple, cast

from bq_lineage import names
from bq_lineage.errors import LineageError
from bq_lineage.model import Action, DataformGraph, Dataset, Invocation, Run, RunStatus
from bq_lineage.sources.dataform.cli.result_matching import ActionMatch, match_outcomes
from bq_lineage.sources.dataform.cli.results_file import read_results_file
from bq_lineage.sources.dataform.credentials import DataformCredentials
from bq_lineage.sources.dataform.executed_sql import contains_sql, is_full_rebuild, replace_action_sql
from bq_lineage.sources.dataform.graph import ParsedGraph, get_workflow_name, parse_graph_source
from bq_lineage.sources.dataform.results import (
    ActionOutcome,
    RunOutcome,
    format_failure_summary,
    format_unreadable_summary,
)
from bq_lineage.sources.files import STDIN, StrPath, get_display_name, get_modified_time
from bq_lineage.tally import Tally

_TYPES_NOT_RUN_BY_CLI = ("notebook", "dataPreparation")


class JobSettings(NamedTuple):
    """The user's `project` and `location` options, and the credentials that supply their defaults."""

    project: str | None = None
    location: str | None = None
    credentials: DataformCredentials | None = None

    @property
    def job_project(self) -> str | None:
        return self.project or (self.credentials.project if self.credentials else None)


def read_runs(
    source: StrPath,
    *,
    results: StrPath | None = None,
    project: str | None = None,
    location: str | None = None,
    credentials: DataformCredentials | None = None,
    event_time: datetime | None = None,
    tally: Tally,
) -> list[Run]:
    """Return the parent run, then one Run for each finished action. Without `results`, every action is declared.

    A dry run gives no Runs, and a run in progress only those of its finished actions.
    """
    if source == results == STDIN:
        raise LineageError("standard input: it can contain the graph or the results, not both. Pass one as a file.")
    settings = JobSettings(project, location, credentials)
    parsed_graph = parse_graph_source(source, project=settings.job_project)
    if results is None:
        time = event_time or (datetime.now(UTC) if os.path.isdir(source) else get_modified_time(source))
        return _build_declared_runs(parsed_graph, settings, time, get_display_name(source), tally)
    # A CI system's timestamps only record when lines were printed, so `event_time` overrides them.
    outcome = read_results_file(results, parsed_graph.action_names, use_timestamps=event_time is None)
    return build_executed_runs(
        parsed_graph, outcome, settings, event_time or get_modified_time(results), get_display_name(results), tally
    )


def _build_declared_runs(
    parsed_graph: ParsedGraph, settings: JobSettings, time: datetime, source_name: str, tally: Tally
) -> list[Run]:
    graph = parsed_graph.graph
    for message in parsed_graph.unreadable.values():
        tally.record_invalid(source_name, message)
    invocation = Invocation(
        id=_hash_values(_list_sorted_statements(graph.actions), time.astimezone(UTC).date().isoformat()),
        name=get_workflow_name(graph),
        run_type="declared",
        graph=graph,
        start_time=time,
    )
    template = Run(
        status="COMPLETE",
        start_time=time,
        end_time=time,
        project=settings.job_project,
        location=_resolve_job_location(parsed_graph, settings, None, tally),
        invocation=invocation,
        declared=True,
    )
    runs = [template]
    if parsed_graph.unreadable:
        runs = [replace(template, status="FAIL", error=format_unreadable_summary(len(parsed_graph.unreadable)))]
    for action in graph.actions:
        if action.disabled:
            tally.record_skipped("disabled")
        else:
            is_incremental = parsed_graph.is_incremental_by_target.get(action.target)
            statements = _get_compiled_statements(action, is_incremental)
            runs.append(replace(template, action=action, is_incremental=is_incremental, statements=statements))
    return runs


def build_executed_runs(
    parsed_graph: ParsedGraph,
    outcome: RunOutcome,
    settings: JobSettings,
    default_time: datetime,
    source_name: str,
    tally: Tally,
) -> list[Run]:
    """Return the parent run and the action runs of `outcome`, and count in `tally` the actions that have none."""
    for message in outcome.warnings:
        tally.warn_once(f"{source_name}: {message}")
    errors = [*parsed_graph.unreadable.values(), *outcome.unreadable]
    for message in errors:
        tally.record_invalid(source_name, message)
    if outcome.is_dry_run:
        if not outcome.unreadable:
            tally.record_skipped("dry run")
            tally.warn_once(f"{source_name}: this was a dry run, which builds nothing, so there are no events.")
        return []
    if not (outcome.actions or errors) and outcome.state in (None, "COMPLETE"):
        tally.warn_once(f"{source_name}: Dataform had no actions to run, so there are no events.")
        return []
    unreadable_names = {names.get_short_name(target) for target in parsed_graph.unreadable}
    unreadable_names -= {names.get_short_name(action.target) for action in parsed_graph.graph.actions}
    readable = [action for action in outcome.actions if action.name not in unreadable_names]
    matches = match_outcomes(readable, parsed_graph.graph, source_name, tally)
    parent, *runs = _build_runs(parsed_graph, outcome, matches, settings, default_time, tally)
    status, error = _derive_parent_status(outcome, source_name, tally)
    if errors and status == "COMPLETE":
        status, error = "FAIL", format_unreadable_summary(len(errors))
    _count_actions_without_runs(parsed_graph.graph, outcome, readable, source_name, tally)
    _warn_about_configuration(parsed_graph, outcome, parent, tally)
    return runs if outcome.state == "unfinished" else [replace(parent, status=status, error=error), *runs]


def build_partial_runs(
    parsed_graph: ParsedGraph, outcome: RunOutcome, settings: JobSettings, default_time: datetime, tally: Tally
) -> list[Run]:
    """Return the parent run and the action runs of a run in progress, omitting any that later lines could change.

    The parent's status and end time are placeholders. Its id comes from the first successful job, so there are no
    Runs before that job. Actions whose printed name exists in several projects can only be matched at the end.
    """
    if not any(action.state == "COMPLETE" and action.job_ids for action in outcome.actions):
        return []
    name_counts = Counter(names.get_short_name(action.target) for action in parsed_graph.graph.actions)
    finished = [
        action
        for action in outcome.actions
        if name_counts[action.name] == 1 and (action.error if action.state == "FAIL" else action.job_ids)
    ]
    matches = match_outcomes(finished, parsed_graph.graph, "dataform run", tally)
    return _build_runs(parsed_graph, outcome, matches, settings, default_time, tally)


def _build_runs(
    parsed_graph: ParsedGraph,
    outcome: RunOutcome,
    matches: Sequence[ActionMatch],
    settings: JobSettings,
    default_time: datetime,
    tally: Tally,
) -> list[Run]:
    times = [time for action in outcome.actions for time in (action.started, action.ended) if time]
    times += filter(None, (outcome.started, outcome.ended))
    started = min(times, default=default_time)
    invocation = Invocation(
        id=_find_first_job_id(outcome.actions)
        or _hash_values(_list_sorted_statements(action for action, _ in matches), started.isoformat()),
        name=get_workflow_name(parsed_graph.graph),
        run_type="cli-manual",
        graph=parsed_graph.graph,
        start_time=started,
    )
    parent = Run(
        status="COMPLETE",
        start_time=started,
        end_time=max(times, default=default_time),
        project=settings.job_project,
        location=_resolve_job_location(parsed_graph, settings, outcome.is_cli_3_5, tally),
        invocation=invocation,
    )
    end_times = {action.target: result.ended for action, result in matches if result.ended}
    return [parent, *(_build_action_run(*match, outcome, parsed_graph, parent, end_times) for match in matches)]


def _resolve_job_location(
    parsed_graph: ParsedGraph, settings: JobSettings, is_cli_3_5: bool | None, tally: Tally
) -> str | None:
    """Return where the jobs run. CLI 3.5 prefers the graph's default location, and older ones the credentials'."""
    default_location = parsed_graph.graph.location
    credentials_location = settings.credentials.location if settings.credentials else None
    if settings.location or not (default_location and credentials_location):
        return settings.location or default_location or credentials_location
    prefers_default = parsed_graph.is_version_3_5 if is_cli_3_5 is None else is_cli_3_5
    location = default_location if prefers_default else credentials_location
    if is_cli_3_5 is None and default_location.lower() != credentials_location.lower():
        tally.warn_once(
            f"defaultLocation is {default_location} and the credentials' location is {credentials_location}. "
            f"The input does not show the CLI's version, which decides between them, so {location} is used, "
            "following the graph's version. Pass --location to override it."
        )
    return location


def _build_action_run(
    action: Action,
    result: ActionOutcome,
    outcome: RunOutcome,
    parsed_graph: ParsedGraph,
    parent: Run,
    end_times: Mapping[Dataset, datetime],
) -> Run:
    ended = result.ended or parent.end_time
    # A log has no start times, but an action starts as soon as its last dependency has ended.
    dependencies_end_time = max(
        (end_times.get(target, parent.start_time) for target in action.dependencies), default=parent.start_time
    )
    is_incremental = _derive_incremental(action, result, outcome, parsed_graph)
    statements = _get_compiled_statements(action, is_incremental)
    # A log has only the failed statement, which is all of the SQL of a table but not of an operation.
    if result.statements and (outcome.format == "RunResult" or action.type == "table" or not statements):
        if statements and contains_sql(result.statements, statements):
            statements = result.statements
        elif not statements or outcome.format == "RunResult":  # a CI system may have wrapped or masked a log's SQL
            statements = result.statements
            action = replace_action_sql(action, statements)
    return replace(
        parent,
        status=cast("RunStatus", result.state),
        start_time=min(result.started or dependencies_end_time, ended),
        end_time=ended,
        error=result.error if result.state == "FAIL" else None,
        statements=statements,
        job_ids=result.job_ids,
        action=action,
        is_incremental=is_incremental,
    )


def _derive_incremental(
    action: Action, result: ActionOutcome, outcome: RunOutcome, parsed_graph: ParsedGraph
) -> bool | None:
    """Return whether rows were added to an existing incremental table, or None if that is unknown."""
    if result.is_incremental:
        return True
    if (
        action.incremental_query
        or result.table_type == "incremental"
        or action.target in parsed_graph.is_incremental_by_target
    ):
        if result.statements:
            return not is_full_rebuild(action.target, result.statements)
        if outcome.is_cli_3_5 and outcome.format == "log":  # the label would have been `Table updated`
            return False
    return parsed_graph.is_incremental_by_target.get(action.target)


def _derive_parent_status(outcome: RunOutcome, source_name: str, tally: Tally) -> tuple[RunStatus, str | None]:
    failed_names = [action.name for action in outcome.actions if action.state == "FAIL"]
    if outcome.state in ("COMPLETE", "ABORT"):
        return outcome.state, None
    if failed_names and not outcome.error:
        return "FAIL", format_failure_summary(failed_names)
    if outcome.state == "FAIL":
        return "FAIL", outcome.error
    if any(action.state == "skipped" for action in outcome.actions) and not outcome.unreadable:
        tally.warn_once(
            f"{source_name}: actions were skipped but the log has no failure, so the failed actions have no events. "
            "Dataform prints failures on stderr: save it too, with `2>&1`."
        )
        return "FAIL", "Actions were skipped because others failed."
    return "COMPLETE", None


def _count_actions_without_runs(
    graph: DataformGraph, outcome: RunOutcome, readable: Sequence[ActionOutcome], source_name: str, tally: Tally
) -> None:
    state_counts = Counter(action.state for action in readable)
    runnable_count = sum(action.type not in _TYPES_NOT_RUN_BY_CLI for action in graph.actions)
    absent_count = max(runnable_count - len(readable) - len(outcome.unreadable), 0)
    absent_reason = "not selected" if outcome.lists_all_selected else "not in the results"
    tally.skipped += Counter(
        {"disabled": state_counts["disabled"], "not run": state_counts["skipped"], absent_reason: absent_count}
    )
    tally.unfinished += state_counts["unfinished"] + (outcome.state == "unfinished")
    if absent_count and outcome.state is None and not outcome.lists_all_selected:
        tally.warn_once(
            f"{source_name}: {absent_count} of the graph's {runnable_count} actions are not in the log, so they have "
            "no events. The log is of a partial selection (--tags, --actions or --filter), or it is truncated."
        )


def _warn_about_configuration(parsed_graph: ParsedGraph, outcome: RunOutcome, parent: Run, tally: Tally) -> None:
    if any(action.job_ids for action in outcome.actions) and not (parent.project and parent.location):
        setting = "location" if parent.project else "project"
        tally.warn_once(
            f"The {setting} that the jobs ran in is unknown, so events have no externalQuery. Pass --{setting}."
        )
    if parsed_graph.emits_lineage:
        tally.warn_once("Dataform is configured to send its own lineage, so Google may show each action twice.")


def _get_compiled_statements(action: Action, is_incremental: bool | None) -> tuple[str, ...]:
    query = action.incremental_query if is_incremental else action.full_query
    return action.statements or ((*query.pre_operations, query.query, *query.post_operations) if query else ())


def _find_first_job_id(actions: Sequence[ActionOutcome]) -> str | None:
    """Return the first successful job, which is the same in a whole log, in its stdout, and in any prefix of it."""
    actions_with_jobs = [action for action in actions if action.job_ids]
    first = min(actions_with_jobs, key=lambda action: action.state != "COMPLETE", default=None)
    return first.job_ids[0] if first else None


def _list_sorted_statements(actions: Iterable[Action]) -> list[tuple[str, tuple[str, ...]]]:
    return sorted(
        (action.target.name, _get_compiled_statements(action, False) + _get_compiled_statements(action, True))
        for action in actions
    )


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
