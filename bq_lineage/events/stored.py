"""Adapt a stored event, possibly from another producer or an earlier release, to the builder's options and rules."""

import uuid
from collections import OrderedDict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from bq_lineage.events import run_facets
from bq_lineage.events.processing_engine import build_processing_engine_facet
from bq_lineage.events.uuid7 import convert_to_uuid7
from bq_lineage.model import Event, Parent, Tags
from bq_lineage.spec import is_own_event, merge_tags, replace_facet

_MAX_CONVERTED_IDS = 100_000
_MALFORMED_EVENT_ERRORS = (AttributeError, KeyError, TypeError, ValueError)
"""A malformed event is left unchanged, and the server decides whether to reject it."""


def add_tags(event: Event, tags: Tags) -> Event:
    """Return a stored `event` with `tags` added to its run and job. An existing tag with the same key is kept."""
    if not tags:
        return event
    for owner in ("run", "job") if "run" in event else ("job",):
        existing_facet = (event[owner].get("facets") or {}).get("tags") or {}
        new_facet = run_facets.build_tags_facet(owner.title(), tags)
        entries = merge_tags(existing_facet.get("tags") or [], new_facet["tags"], ignore_case=False)
        event = replace_facet(event, owner, "tags", {**new_facet, "tags": entries})
    return event


def upgrade_event(event: Event) -> Event:
    """Return `event` with a `processing_engine` facet and no incomplete `schema` facet, if this package produced it."""
    if not is_own_event(event):
        return event
    with suppress(*_MALFORMED_EVENT_ERRORS):
        facets = event["run"]["facets"]
        if "processing_engine" not in facets:
            engine_facet = build_processing_engine_facet(event["job"]["facets"]["jobType"]["integration"])
            event = replace_facet(event, "run", "processing_engine", engine_facet)
        if facets["bq_lineage"].get("schemaComplete") is False:
            [output] = event["outputs"]
            output = {**output, "facets": dict(output["facets"])}
            facet = {**facets["bq_lineage"], "partialSchema": {"fields": output["facets"].pop("schema")["fields"]}}
            event = {**replace_facet(event, "run", "bq_lineage", facet), "outputs": [output]}
    return event


class StoredRunIdConverter:
    """Converts the run ids in stored events to UUIDv7.

    An event does not record when its parent started, so each id keeps the time of the first event that contains it.
    """

    def __init__(self) -> None:
        self._converted_ids: OrderedDict[str, str] = OrderedDict()

    def convert_event(self, event: Event) -> Event:
        """Return a copy of `event` in which the ids of the run, its parent and its root are UUIDv7."""
        with suppress(*_MALFORMED_EVENT_ERRORS):
            facets = event["run"].get("facets") or {}
            # Another producer's nominal time is a schedule time, which can be long before the run.
            nominal_time = facets.get("nominalTime", {}).get("nominalStartTime") if is_own_event(event) else None
            start_time = datetime.fromisoformat(nominal_time or event["eventTime"])
            start_time = start_time if start_time.tzinfo else start_time.replace(tzinfo=UTC)
            event = self._convert_reference(event, start_time)
            if parent := facets.get("parent"):
                parent = self._convert_reference(parent, start_time)
                if parent.get("root"):
                    parent["root"] = self._convert_reference(parent["root"], start_time)
                event = replace_facet(event, "run", "parent", parent)
            if part_of := facets.get("bq_lineage", {}).get("partOf"):
                facet = {**facets["bq_lineage"], "partOf": self._convert_reference(part_of, start_time)}
                event = replace_facet(event, "run", "bq_lineage", facet)
        return event

    def _convert_reference(self, reference: dict[str, Any], start_time: datetime) -> dict[str, Any]:
        """Return a copy of `reference`, which has the members `run` and `job`, with a converted run id."""
        run_id = reference["run"]["runId"]
        if run_id not in self._converted_ids:
            parsed_id = uuid.UUID(run_id)
            if parsed_id.version == 7:
                return dict(reference)
            if parsed_id.version != 5:  # The conversion keeps the last bits, which are not unique in every version.
                parsed_id = uuid.uuid5(parsed_id, "")
            identity = Parent(str(parsed_id), reference["job"]["namespace"], reference["job"]["name"])
            self._converted_ids[run_id] = convert_to_uuid7(identity, start_time).run_id
            if len(self._converted_ids) > _MAX_CONVERTED_IDS:
                self._converted_ids.popitem(last=False)
        self._converted_ids.move_to_end(run_id)
        return {**reference, "run": {**reference["run"], "runId": self._converted_ids[run_id]}}
