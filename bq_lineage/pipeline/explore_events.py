"""Build the events that the explore commands read. They are never sent, so they may contain more than other events."""

from collections.abc import Iterable, Iterator

from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.model import Event, Run


def build_explore_events(runs: Iterable[Run | Event]) -> Iterator[Event]:
    """Yield the events of `runs`. The `sql` facet of a declared incremental table also has its `incrementalQuery`."""
    builder = LineagePayloadBuilder()
    for run in runs:
        events = builder.build(run)
        if isinstance(run, Run) and run.declared and run.action and (query := run.action.incremental_query):
            statements = (*query.pre_operations, query.query, *query.post_operations)
            if sql_facet := events[0]["job"]["facets"].get("sql"):  # The START and final events share it.
                sql_facet["incrementalQuery"] = builder.mask_statements(run, statements)
        yield from events
