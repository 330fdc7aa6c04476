"""Find the Dataform action that a job belongs to, from the job's labels and SQL."""

import re
from collections import defaultdict

from bq_lineage import names
from bq_lineage.model import Action, BigQueryJob, DataformGraph
from bq_lineage.sources.dataform.executed_sql import compact_sql, strip_schema_wrapper
from bq_lineage.sources.dataform.hosted.wrapper_script import contains_query, find_target, normalize_sql

ActionStep = tuple[int, int]
"""The index of an action in the graph, and the index of a job among that action's jobs."""
ALL_QUERIES = -1
"""The job index of the single job in which CLI 3.5 runs all the queries of an operation."""

REPOSITORY_LABEL = "dataform_repository_id"
INVOCATION_LABEL = "dataform_workflow_execution_id"
_TARGET_LABELS = tuple(f"dataform_workflow_execution_action_id_{part}" for part in ("database", "schema", "name"))
_NON_ALPHANUMERIC = re.compile(r"[\W_]")
_MAX_LABEL_LENGTH = 63

# These match the CLI's generated statements in their exact case and spacing, which hand-written SQL rarely has.
_CLI_CREATE_STATEMENT = re.compile(
    r"^[ \t]*+(?:create or replace (?:table|view|materialized view) |CREATE OR REPLACE PROPERTY GRAPH )`([^`\n]++)` ",
    re.MULTILINE,
)
_CLI_INSERT_OR_MERGE_STATEMENT = re.compile(
    r"^[ \t]*+(?:insert into (?=`[^`\n]++`(?:\t|\n\((?:`|\"{3} )))"
    r"|merge (?=`[^`\n]++` T\r?$)|(?i:merge) (?=`[^`\n]++` DATAFORM_DEST))"
    r"`([^`\n]++)`",
    re.MULTILINE,
)
_CLI_ROW_COUNT_QUERY = re.compile(r"select sum\(1\) as row_count from `([^`\n]++)`")
_CREATE_STATEMENT_TYPES = ("CREATE_TABLE_AS_SELECT", "CREATE_VIEW", "CREATE_MATERIALIZED_VIEW")


def is_hosted_job(job: BigQueryJob) -> bool:
    """Return whether hosted Dataform ran `job`. A CLI job may have the same id prefix, but no labels or wrapper."""
    if any(key == _TARGET_LABELS[2] for key, _ in job.labels):
        return True
    return job.id.startswith("dataform-gcp-") and find_target(job.sql or "") is not None


def count_cli_jobs(action: Action) -> int:
    """Return the number of jobs that the Dataform CLI runs for `action`."""
    return 2 if action.type == "assertion" else len(action.statements) if action.type == "operation" else 1


def _normalize_label_values(values: tuple[str, ...]) -> tuple[str, ...]:
    """Normalize `values` like job labels. Dataform's escaping is undocumented, so all punctuation compares equal."""
    return tuple(_NON_ALPHANUMERIC.sub("_", value.lower())[:_MAX_LABEL_LENGTH] for value in values)


class ActionIndex:
    """The actions of `graph`, indexed by target, labels and SQL. It includes disabled actions, which may have run."""

    def __init__(self, graph: DataformGraph) -> None:
        self._actions = graph.actions
        self._index_by_target_name = {action.target.name: index for index, action in enumerate(graph.actions)}
        self._actions_by_labels: dict[tuple[str, ...], list[Action]] = defaultdict(list)
        self._steps_by_query: dict[str, set[ActionStep]] = defaultdict(set)
        for action_index, action in enumerate(graph.actions):
            self._actions_by_labels[_normalize_label_values(names.split_table_name(action.target))].append(action)
            for job_index, query in enumerate(action.statements if action.type == "operation" else ()):
                self._steps_by_query[compact_sql(query)].add((action_index, job_index))
            if action.type == "operation" and len(action.statements) > 1:
                self._steps_by_query[compact_sql("".join(action.statements))].add((action_index, ALL_QUERIES))

    def find_hosted_action(self, job: BigQueryJob) -> Action | None:
        """Return the action of the hosted `job`, or None unless exactly one action matches.

        The wrapper script has the exact target name. Labels are lowercased and truncated, so they can be ambiguous.
        """
        if target := find_target(job.sql or ""):
            index = self._index_by_target_name.get(target.name)
            if index is not None and self._actions[index].type != "operation":
                return self._actions[index]
        labels = dict(job.labels)
        label_values = _normalize_label_values(tuple(labels.get(key, "") for key in _TARGET_LABELS))
        candidates = self._actions_by_labels.get(label_values, [])
        if target:
            candidates = [action for action in candidates if action.type == "operation"]
        if len(candidates) > 1:
            sql = normalize_sql(job.sql or "")
            candidates = [
                action for action in candidates if action.statements and normalize_sql(action.statements[0]) in sql
            ]
        return candidates[0] if len(candidates) == 1 else None

    def find_cli_steps(self, job: BigQueryJob) -> frozenset[ActionStep]:
        """Return every step that matches `job`, a job of the Dataform CLI."""
        if job.sql is None:
            created_tables = job.output_datasets if job.statement_type in _CREATE_STATEMENT_TYPES else ()
            indexes = self._find_action_indexes([table.name for table in created_tables], "table", "assertion")
            return frozenset((index, 0) for index in indexes)
        sql = compact_sql(strip_schema_wrapper(job.sql))
        if job.sql_truncated:
            operation_steps = {
                step for query, steps in self._steps_by_query.items() if query.startswith(sql) for step in steps
            }
            # SQL truncated inside the first query does not show whether the job had the other queries too.
            operation_steps = {step for step in operation_steps if step[1] != ALL_QUERIES} or operation_steps
        else:
            operation_steps = self._steps_by_query.get(sql, set())
        if operation_steps:
            return frozenset(operation_steps)
        if match := _CLI_ROW_COUNT_QUERY.fullmatch(normalize_sql(job.sql)):
            return frozenset((index, 1) for index in self._find_action_indexes([match[1]], "assertion"))
        indexes = self._find_action_indexes(
            _CLI_CREATE_STATEMENT.findall(job.sql), "table", "assertion", "propertyGraph"
        )
        indexes |= self._find_action_indexes(_CLI_INSERT_OR_MERGE_STATEMENT.findall(job.sql), "table")
        if len(indexes) > 1:  # the pre- or post-operations of one action write the target of another
            indexes = {index for index in indexes if _contains_action_query(job.sql, self._actions[index])}
        return frozenset((index, 0) for index in indexes)

    def _find_action_indexes(self, target_names: list[str], *action_types: str) -> set[int]:
        indexes = (self._index_by_target_name[name] for name in target_names if name in self._index_by_target_name)
        return {index for index in indexes if self._actions[index].type in action_types}


def _contains_action_query(sql: str, action: Action) -> bool:
    return any(contains_query(sql, query) for query in (action.full_query, action.incremental_query) if query)
