"""Render the result of `impact` as arguments for `dataform run`."""

import shlex
from collections.abc import Iterator

from bq_lineage.explore.formatting import escape_terminal
from bq_lineage.explore.rebuild import RebuildPlan

_NO_ACTION = "no-downstream-action"
"""A name that matches no action. Without any argument, `dataform run` would run the whole project."""


def render_arguments(plan: RebuildPlan) -> str:
    return " ".join(f"--actions {shlex.quote(escape_terminal(name))}" for name in plan.actions or [_NO_ACTION])


def list_notes(plan: RebuildPlan) -> list[str]:
    """Return a message for each kind of work that the arguments of `plan` leave undone."""
    return list(map(escape_terminal, _generate_notes(plan)))


def _generate_notes(plan: RebuildPlan) -> Iterator[str]:
    if not plan.actions:
        yield "No Dataform action is downstream, so these arguments select none."
    incremental_configs = {name: job.incremental for name, job in plan.actions.items() if job.incremental}
    if names := [name for name, config in incremental_configs.items() if not config.is_protected]:
        yield f"These incremental tables need --full-refresh, or they keep their old rows: {', '.join(names)}."
    if names := [name for name, config in incremental_configs.items() if config.is_protected]:
        yield f"These incremental tables need a full refresh, but are protected against it: {', '.join(names)}."
    if names := [job.source_location for job in plan.other_jobs]:
        yield f"These downstream jobs are not Dataform actions: {', '.join(names)}."
