"""Drop a final event if an event with stronger evidence was accepted for the same run."""

from collections.abc import Iterable

from bq_lineage.delivery.message import STAGE_FINAL, Message
from bq_lineage.delivery.state.receipts import ReceiptStore
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Event

_POSSIBLE_TABLES, _MISSING_TABLES, _DECLARED_TABLES = (level << 8 for level in (1, 2, 3))
_NO_COLUMN_LINEAGE = 255
_WEAK_EVENT_MARKERS = (b'"extractionError"', b'"evidence":"possible"', b'"evidence":"declared"')


def measure_uncertainty(message: Message) -> int:
    """Return how much lineage the final event in `message` may lack, from 0 to 1023. Tables outweigh columns.

    The result is 0 for an event of another producer, which is therefore never dropped.
    """
    body = message.body
    # Searching the bytes is several times faster than decoding them, and most events are complete.
    has_complete_lineage = b'"columnLineage"' in body and not any(marker in body for marker in _WEAK_EVENT_MARKERS)
    if message.stage != STAGE_FINAL or has_complete_lineage or b'"bq_lineage"' not in body:
        return 0
    event = message.decode_event()
    errors = get_nested(event, "run", "facets", "extractionError", "errors")
    levels = [get_nested(error, "level") for error in errors] if isinstance(errors, list) else []
    evidence = get_nested(event, "run", "facets", "bq_lineage", "evidence")
    if evidence == "declared":
        table_uncertainty = _DECLARED_TABLES
    elif "statement" in levels:
        table_uncertainty = _MISSING_TABLES
    else:
        table_uncertainty = _POSSIBLE_TABLES if evidence == "possible" else 0
    if event.get("outputs") and b'"columnLineage"' not in body:
        return table_uncertainty + _NO_COLUMN_LINEAGE
    return table_uncertainty + min(levels.count("column"), _NO_COLUMN_LINEAGE - 1)


class EvidenceFilter:
    """Compares final events with the `receipts` of their runs."""

    def __init__(self, receipts: ReceiptStore) -> None:
        self._receipts = receipts
        self._weaker_run_id = b""
        """The run of the last weaker event, while the events of its child runs may follow."""

    def is_weaker(self, message: Message) -> bool:
        """Return whether `message` is a final event with weaker evidence than one that was accepted."""
        if message.stage != STAGE_FINAL:
            return False
        accepted_uncertainty = self._receipts.get_min_uncertainty(message.run_id_hash)
        return accepted_uncertainty is not None and measure_uncertainty(message) > accepted_uncertainty

    def filter_messages(self, messages: Iterable[Message]) -> list[Message]:
        """Return `messages` without weaker events and their child runs, which stronger evidence may have ruled out."""
        kept_messages = []
        for message in messages:
            if self._weaker_run_id and self._weaker_run_id in message.body:
                event = message.decode_event()
                if _is_output_run(event, self._weaker_run_id.decode()):
                    continue
            self._weaker_run_id = b""
            if self.is_weaker(message):
                self._weaker_run_id = str(message.decode_event()["run"]["runId"]).encode()
            else:
                kept_messages.append(message)
        return kept_messages


def _is_output_run(event: Event, parent_run_id: str) -> bool:
    """Return whether `event` reports one of several outputs of the run `parent_run_id`."""
    facets = get_nested(event, "run", "facets")
    parent = get_nested(facets, "bq_lineage", "partOf") or get_nested(facets, "parent")
    has_output_name = str(get_nested(event, "job", "name")).startswith(f"{get_nested(parent, 'job', 'name')}.")
    return has_output_name and get_nested(parent, "run", "runId") == parent_run_id
