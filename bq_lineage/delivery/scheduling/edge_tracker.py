"""Find the runs that add no edge, so that a limited quota is spent on completing the graph first."""

from collections.abc import Iterable

from bq_lineage.delivery.column_request import has_column_request
from bq_lineage.delivery.edges import has_committed_work, iter_table_edges
from bq_lineage.delivery.message import STAGE_FINAL, STAGE_START, Message

_MAX_EDGE_COUNT = 1_000_000
"""The number of remembered edges, at about 70 bytes each. Beyond it, each edge counts as new once more."""


class EdgeTracker:
    """The table edges that one route has received in this process."""

    def __init__(self) -> None:
        self._edge_hashes: set[int] = set()
        self._deferred_runs: set[int] = set()

    def select_deferred_runs(self, messages: Iterable[Message], *, has_backlog: bool) -> set[int]:
        """Record the edges of `messages`. If `has_backlog`, return the runs that end in them without adding an edge.

        A run's events never overtake each other: a run is not deferred before its final event has arrived, and an
        update of a deferred run is also deferred.
        """
        finished_runs = set()
        runs_with_new_edges = set()
        for message in messages:
            if message.stage == STAGE_FINAL:
                finished_runs.add(message.run_id_hash)
            if message.stage != STAGE_START and (self._record_edges(message) or has_column_request(message)):
                runs_with_new_edges.add(message.run_id_hash)
        if has_backlog:
            self._deferred_runs |= finished_runs - runs_with_new_edges
        return finished_runs & self._deferred_runs

    def clear_deferred_runs(self) -> None:
        """Forget the deferred runs, after all of them were sent."""
        self._deferred_runs.clear()

    def _record_edges(self, message: Message) -> bool:
        """Record the table edges of `message`, and return whether any of them is new."""
        event = message.decode_event()
        if not has_committed_work(event):
            return False
        if len(self._edge_hashes) > _MAX_EDGE_COUNT:
            self._edge_hashes.clear()
        previous_count = len(self._edge_hashes)
        try:
            self._edge_hashes.update(map(hash, iter_table_edges(event)))
        except (KeyError, TypeError):  # The server decides whether to reject a malformed event.
            return True
        return len(self._edge_hashes) > previous_count
