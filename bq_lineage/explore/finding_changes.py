"""Find the problems that a new graph has and the old one does not: invalid or unresolved SQL, and untagged columns."""

from collections import Counter
from collections.abc import Iterator

from bq_lineage.explore.changes import LineageChange
from bq_lineage.explore.formatting import format_unresolved
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.traversal import NodeRef
from bq_lineage.explore.policy_tags import find_untagged_columns
from bq_lineage.explore.validation import JobProblem, find_job_problems
from bq_lineage.model import Dataset, UnresolvedItem


def _get_position_key(item: UnresolvedItem, job: JobSummary) -> tuple[object, ...]:
    """Identify `item` by its column, or else by the text of its line, because other releases word it differently."""
    if item.column:
        return item.level, item.column.lower()
    line_texts = (job.sql or "").split("\n", item.line)[item.line - 1 : item.line] if item.line else []
    return item.level, *"".join(line_texts).split()


def _subtract_problems(new_problems: list[JobProblem], old_problems: list[JobProblem]) -> Iterator[JobProblem]:
    """Yield the `new_problems` that match none of `old_problems` by message or by position."""
    old_messages, new_messages = (
        {problem.item.message for problem in problems} for problems in (old_problems, new_problems)
    )
    unmatched_counts = Counter(
        _get_position_key(item, writer.job) for writer, item, *_ in old_problems if item.message not in new_messages
    )
    for problem in new_problems:
        if problem.item.message not in old_messages:
            key = _get_position_key(problem.item, problem.writer.job)
            unmatched_counts[key] -= 1
            if unmatched_counts[key] < 0:
                yield problem


def _group_problems(graph: LineageGraph) -> dict[Dataset | str, list[JobProblem]]:
    """Return the problems of `graph` by Dataform action or else by output, since a job's name may change."""
    groups: dict[Dataset | str, list[JobProblem]] = {}
    for problem in find_job_problems(graph):
        groups.setdefault(problem.writer.job.target or problem.writer.output.dataset, []).append(problem)
    return groups


def _find_new_job_problems(problems: list[JobProblem], old_problems: list[JobProblem]) -> Iterator[JobProblem]:
    """Yield the `problems` of one job that are new, or are more certain than they were in `old_problems`."""
    errors = [problem for problem in problems if problem.is_invalid and not problem.item.is_unreferenced]
    # Events of an earlier release have no `invalid` flag, but name the unknown column.
    old_errors = [
        problem
        for problem in old_problems
        if (problem.item.is_invalid or problem.item.column) and not problem.item.is_unreferenced
    ]
    yield from _subtract_problems(errors, old_errors)
    other_problems = [problem for problem in problems if not problem.is_invalid or problem.item.is_unreferenced]
    yield from _subtract_problems(other_problems, old_problems)


def find_new_problems(old_graph: LineageGraph, new_graph: LineageGraph) -> Iterator[LineageChange]:
    """Yield a change for each newly invalid or newly unresolved reference."""
    old_groups = _group_problems(old_graph)
    for key, problems in _group_problems(new_graph).items():
        for problem in _find_new_job_problems(problems, old_groups.get(key, [])):
            yield LineageChange(
                "added",
                "invalid" if problem.is_invalid else "unresolved",
                NodeRef(problem.writer.output),
                after=format_unresolved(problem.item),
                error=problem.format_message() if problem.is_invalid else None,
                job=problem.writer.job,
                item=problem.item,
            )


def find_new_untagged_columns(old_graph: LineageGraph, new_graph: LineageGraph) -> Iterator[LineageChange]:
    old_columns = {(column.ref.node.dataset, column.ref.path) for column in find_untagged_columns(old_graph)}
    for column in find_untagged_columns(new_graph):
        if (column.ref.node.dataset, column.ref.path) not in old_columns:
            path = column.format_path()
            yield LineageChange(
                "added", "untagged", column.ref, after=path, warning=column.format_message(), job=column.writer.job
            )
