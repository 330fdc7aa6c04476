"""Retract the child runs that better evidence has removed, at a server that never updates a link.

A script's SQL alone gives one child run for each table that it may write. Once its child jobs show what really ran,
some of those runs no longer exist, so no update would ever replace their links.
"""

from contextlib import suppress

from bq_lineage.delivery.edges import get_own_facet
from bq_lineage.delivery.message import STAGE_FINAL, Message, build_message, encode_json
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Event


def build_retractions(message: Message) -> list[Message]:
    """Return an ABORT without datasets for each of the `omittedRuns` of `message`."""
    if message.stage != STAGE_FINAL or b'"omittedRuns"' not in message.body:
        return []
    event = message.decode_event()
    with suppress(AttributeError, KeyError, TypeError):
        references = event["run"]["facets"]["bq_lineage"]["omittedRuns"]
        retractions = [_build_abort_event(event, reference) for reference in references]
        return [build_message(retraction, encode_json(retraction)) for retraction in retractions]
    return []


def _build_abort_event(event: Event, reference: Event) -> Event:
    own_facet = event["run"]["facets"]["bq_lineage"]
    facet = {key: own_facet[key] for key in ("_producer", "_schemaURL")} | {"retracted": True}
    job_facets = {}
    if gcp_lineage_facet := get_nested(event, "job", "facets", "gcp_lineage"):
        output_name = reference["job"]["name"].removeprefix(f"{event['job']['name']}.")
        job_facets["gcp_lineage"] = {**gcp_lineage_facet, "displayName": output_name}
    return {
        **{key: event[key] for key in ("eventTime", "producer", "schemaURL")},
        "eventType": "ABORT",
        "run": {"runId": reference["run"]["runId"], "facets": {"bq_lineage": facet}},
        "job": {**reference["job"], "facets": job_facets},
    }


def is_retraction(event: Event) -> bool:
    return get_nested(get_own_facet(event), "retracted") is True
