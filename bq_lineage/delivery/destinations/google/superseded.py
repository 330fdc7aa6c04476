"""Find the lineage events of a run that an update has superseded. The API never updates a link, so they are deleted."""

from collections.abc import Collection, Sequence
from typing import Any

from bq_lineage.delivery.destinations.google.links import SUPPORTS_COLUMN_LINKS, format_fqn, list_column_links
from bq_lineage.delivery.edges import get_own_facet, iter_table_edges
from bq_lineage.delivery.retraction import is_retraction
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Event


def can_supersede(event: Event) -> bool:
    """Return whether the tables of `event` are certain and complete, so that any other link of its run is wrong.

    A run that is reported again with less evidence disproves nothing.
    """
    own_facet = get_own_facet(event)
    if own_facet is None:
        return bool(event.get("inputs") and event.get("outputs"))
    if is_retraction(event):
        return True
    if not event.get("outputs") and event.get("eventType") != "COMPLETE":
        return False  # A source that cannot see child jobs reports no write for a run that committed one.
    return own_facet.get("evidence") not in ("declared", "possible") and _get_error_levels(event) <= {"column"}


def _get_error_levels(event: Event) -> set[Any]:
    errors = get_nested(event, "run", "facets", "extractionError", "errors")
    return {get_nested(error, "level") for error in errors} if isinstance(errors, list) else set()


def find_superseded_names(event: Event, stored_events: Sequence[Any], current_names: Collection[str]) -> list[str]:
    """Return the names of the `stored_events` that have a link which `event` does not have.

    `current_names` are the lineage events that the API returned for `event`.
    """
    table_links = {(format_fqn(*source), format_fqn(*target)) for source, target in iter_table_edges(event)}
    if table_links and not current_names:
        return []  # The current lineage event cannot be distinguished if the API formats an FQN differently.
    column_links = {link[:4] for link in list_column_links(event)}
    table_links.update((link[0], link[2]) for link in column_links)
    for stored_event in stored_events:
        if stored_event.name in current_names:
            table_links.update(map(_get_fqn_pair, stored_event.links))
    is_own_event = get_own_facet(event) is not None
    are_columns_complete = not _get_error_levels(event) and (is_own_event or bool(column_links))
    target_fqns = {target_fqn for _, target_fqn in table_links}

    def is_superseded(link: Any) -> bool:
        source_fqn, target_fqn = _get_fqn_pair(link)
        if (source_fqn, target_fqn) not in table_links:
            # Another producer may report each output of a run in a separate event.
            return is_own_event or target_fqn in target_fqns
        if not (are_columns_complete and SUPPORTS_COLUMN_LINKS and link.target.field):
            return False
        return (source_fqn, tuple(link.source.field), target_fqn, tuple(link.target.field)) not in column_links

    return [
        stored_event.name
        for stored_event in stored_events
        if stored_event.name not in current_names and any(map(is_superseded, stored_event.links))
    ]


def _get_fqn_pair(link: Any) -> tuple[str, str]:
    return link.source.fully_qualified_name, link.target.fully_qualified_name
