"""Adapt events to DataHub's OpenLineage endpoint, and recognize the HTTP 500 that its default settings cause."""

from contextlib import suppress

from bq_lineage.delivery.destinations.http.responses import HttpResponse
from bq_lineage.delivery.message import Message, encode_json
from bq_lineage.delivery.protocol import SendResult

_ENDPOINT_PATH = "/openapi/openlineage/"
_UNKNOWN_PRODUCER_ERROR = b"Unable to determine orchestrator"
_KNOWN_PRODUCER_PREFIXES = tuple(
    f"https://github.com/{repository}" for repository in ("OpenLineage/OpenLineage", "apache/airflow", "trinodb/trino")
)
_MALFORMED_EVENT_ERRORS = (AttributeError, KeyError, TypeError)
_SETTING_HINT = (
    "Set datahub.openlineage.orchestrator (DATAHUB_OPENLINEAGE_ORCHESTRATOR) on the DataHub server, "
    "for example to dataform."
)


def get_request_body(message: Message, path: str) -> bytes:
    """Return the body of `message` for the endpoint `path`. DataHub fails on a schema field that has no type."""
    if _ENDPOINT_PATH not in path:
        return message.body
    event = message.decode_event()
    for key in ("inputs", "outputs"):
        with suppress(*_MALFORMED_EVENT_ERRORS):
            for dataset in event[key]:
                for field in dataset.get("facets", {}).get("schema", {}).get("fields", ()):
                    field.setdefault("type", "UNKNOWN")
    return encode_json(event)


def _requires_orchestrator_setting(message: Message) -> bool:
    """Return whether DataHub's default settings reject `message`. `processing_engine` does not apply to the parent."""
    event = message.decode_event()
    with suppress(*_MALFORMED_EVENT_ERRORS):
        facets = event["run"].get("facets") or {}
        producers = [] if "processing_engine" in facets else [event["producer"]]
        producers += [facets["parent"]["_producer"]] if "parent" in facets else []
        return not all(producer.startswith(_KNOWN_PRODUCER_PREFIXES) for producer in producers)
    return False


class UnknownProducerDetector:
    """Distinguishes DataHub's unknown-producer error from an outage, for one connection. Both are HTTP 500.

    DataHub may only log the cause. The error is then inferred when an event that requires the setting fails twice,
    unless the server has accepted such an event or has failed on another kind.
    """

    def __init__(self) -> None:
        self._failed_event_hashes: set[int] = set()
        self._is_ruled_out = False

    def check_response(self, message: Message, response: HttpResponse) -> SendResult | None:
        """Return a `stop` result if `response` to `message` is the unknown-producer error."""
        if response.status == 500 and _UNKNOWN_PRODUCER_ERROR in response.body:
            return SendResult("stop", f"{response.url}: DataHub does not recognize the producer. {_SETTING_HINT}")
        if self._is_ruled_out or _ENDPOINT_PATH not in response.url:
            return None
        if not _requires_orchestrator_setting(message):
            self._is_ruled_out |= response.status == 500
        elif response.status < 300:
            self._is_ruled_out = True
        elif response.status == 500:
            if message.event_hash in self._failed_event_hashes:
                return SendResult(
                    "stop",
                    f"{response.url}: returned HTTP 500, as DataHub does for an unknown producer. {_SETTING_HINT} "
                    "If it is already set, the server's log has the cause.",
                )
            self._failed_event_hashes.add(message.event_hash)
        return None
