"""Read from an event which edges its run really wrote, and how reliable they are."""

from collections.abc import Iterator
from typing import Any

from bq_lineage.json_utils import get_nested
from bq_lineage.model import Event

DatasetName = tuple[str, str]
"""A dataset's namespace and name."""


def get_own_facet(event: Event) -> dict[str, Any] | None:
    """Return the `bq_lineage` run facet of `event`, or None if another producer built it."""
    facet = get_nested(event, "run", "facets", "bq_lineage")
    return facet if isinstance(facet, dict) else None


def has_committed_work(event: Event) -> bool:
    """Return whether the datasets of `event` describe work that happened, and not work that was planned or failed.

    A failed run has the evidence `job` only for a write that its child jobs show as committed.
    """
    event_type = event.get("eventType")
    if event_type in ("FAIL", "ABORT"):
        return get_nested(get_own_facet(event), "evidence") == "job" and bool(event.get("outputs"))
    return event_type != "START"


def iter_table_edges(event: Event) -> Iterator[tuple[DatasetName, DatasetName]]:
    """Yield each input of `event` paired with each output."""
    for output in event.get("outputs") or ():
        for source in event.get("inputs") or ():
            yield (source["namespace"], source["name"]), (output["namespace"], output["name"])


def iter_column_edges(event: Event) -> Iterator[tuple[dict[str, Any], DatasetName, str]]:
    """Yield `(input field, output, output column)` for each `columnLineage` entry that has a column at both ends."""
    for output in event.get("outputs") or ():
        for column_name, column in (get_nested(output, "facets", "columnLineage", "fields") or {}).items():
            for input_field in column["inputFields"]:
                yield input_field, (output["namespace"], output["name"]), column_name


def has_column_edges(event: Event) -> bool:
    """Return whether `iter_column_edges` yields anything. A malformed facet has no edges."""
    try:
        return any(iter_column_edges(event))
    except (AttributeError, KeyError, TypeError):
        return False
