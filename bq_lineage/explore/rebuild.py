"""Select the Dataform actions that rebuild what is downstream of a table or column."""

from collections import Counter
from typing import NamedTuple

from bq_lineage.errors import LineageError
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.traversal import LineageTrace


class RebuildPlan(NamedTuple):
    actions: dict[str, JobSummary]
    """The actions to run, by the shortest name that `dataform run --actions` accepts."""
    other_jobs: list[JobSummary]
    """The downstream jobs that are not Dataform actions."""


def plan_rebuild(graph: LineageGraph, trace: LineageTrace) -> RebuildPlan:
    """Return the actions in `trace`, and the operations that declare a dependency on what they rebuild.

    Such an operation may have no edge: it may grant access to a table that is replaced, or run dynamic SQL.
    """
    all_actions = {job.target: job for job in graph.jobs if job.target}
    if not all_actions:
        raise LineageError("--format actions requires a Dataform project or graph, but the input has no actions.")
    jobs = [visit.edge.transformation.job for visit in trace.visits if not visit.edge.transformation.is_wildcard]
    targets = {job.target for job in jobs if job.target}
    operations_by_dependency: dict[str, list[str]] = {}
    for target, job in all_actions.items():
        for dependency in job.dependencies if job.type == "operation" else ():
            operations_by_dependency.setdefault(dependency, []).append(target)
    pending = [*targets, *([] if trace.start.path else [trace.start.node.name])]
    while pending and trace.max_depth is None:
        new_targets = set(operations_by_dependency.get(pending.pop(), ())) - targets
        targets |= new_targets
        pending += new_targets
    short_names = {target: target.rpartition(".")[2] for target in (*all_actions, *graph.disabled_actions)}
    name_counts = Counter(short_names.values())
    actions = {
        short_names[target] if name_counts[short_names[target]] == 1 else target: all_actions[target]
        for target in sorted(targets)
    }
    return RebuildPlan(actions, list({job.source_location: job for job in jobs if not job.target}.values()))
