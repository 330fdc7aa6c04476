"""Find the events that earlier processes left in the state directory, and the destinations that can send them."""

from collections.abc import Callable, Iterator, Sequence

from bq_lineage.delivery.protocol import Destination, Route
from bq_lineage.delivery.state.batch_file import BatchName, list_batches, read_route
from bq_lineage.delivery.state.journal import count_journal_events, recover_journal
from bq_lineage.delivery.state.migration import migrate_route
from bq_lineage.delivery.state.rejections import (
    count_rejections,
    list_rejection_files,
    prune_rejections,
    requeue_rejections,
)
from bq_lineage.delivery.state.store import StateError, StateStore, get_route_directory
from bq_lineage.delivery.url_paths import hide_route_paths
from bq_lineage.errors import LineageError


class OutboxScan:
    """One pass over the outbox and, with `include_rejected`, over the rejected events.

    For a route that none of `destinations` serves, `rebuild_destination` creates the destination. If it is None, the
    route is skipped. With `dry_run`, events are only counted.
    """

    def __init__(
        self,
        store: StateStore,
        destinations: Sequence[Destination],
        rebuild_destination: Callable[[Route], Destination] | None,
        *,
        include_rejected: bool,
        dry_run: bool,
    ) -> None:
        self._store = store
        self._destinations = list(destinations)
        self._rebuild_destination = rebuild_destination
        self.include_rejected = include_rejected
        self._dry_run = dry_run
        self.unsendable_count = 0
        """The number of pending events that `iter_sendable_routes` did not yield."""
        self.errors: list[str] = []

    def iter_sendable_routes(self) -> Iterator[tuple[Destination, Route, list[BatchName]]]:
        """Yield each route that has events to send, with its destination and outbox batches."""
        if self._dry_run:
            self.unsendable_count += count_journal_events(self._store)
        else:
            self.errors += recover_journal(self._store)
        rejected_directories = set(self._store.list_directory("rejected"))
        for route_directory in sorted(rejected_directories.union(self._store.list_directory("outbox"))):
            has_rejections = route_directory in rejected_directories
            rejection_paths = []
            if has_rejections and self.include_rejected:
                rejection_paths = list(list_rejection_files(self._store, route_directory))
            try:
                if has_rejections and not (self.include_rejected or self._dry_run):
                    prune_rejections(self._store, route_directory)
            except StateError as error:
                self.errors.append(str(error))
            if sendable_route := self._scan_route(route_directory, rejection_paths):
                yield sendable_route

    def _scan_route(
        self, route_directory: str, rejection_paths: list[str]
    ) -> tuple[Destination, Route, list[BatchName]] | None:
        batch_names = list_batches(self._store, route_directory)
        if not batch_names and not rejection_paths:
            return None
        event_count = sum(name.event_count for name in batch_names)
        try:
            event_count += count_rejections(self._store, rejection_paths)
            batch_paths = [f"outbox/{route_directory}/{name}" for name in batch_names]
            stored_route = read_route(self._store, route_directory, [*batch_paths, *rejection_paths])
            if stored_route is None:
                self._report_corrupt_route(route_directory, event_count)
                return None
            route = hide_route_paths(stored_route)
            destination = self._find_destination(route, stored_route)
            if destination is None:
                self.errors.append(
                    f"{route.label}: the outbox has {event_count} events for this destination, which --to does not "
                    "include. To send them, run flush without --to."
                )
                return None
            if not self._dry_run:
                return destination, route, self._prepare_batches(stored_route, route)
        except (StateError, LineageError) as error:
            self.errors.append(str(error))
        self.unsendable_count += event_count
        return None

    def _report_corrupt_route(self, route_directory: str, event_count: int) -> None:
        has_batches = bool(list_batches(self._store, route_directory))
        # If no file is left, another process has just sent the events.
        if has_batches or (self.include_rejected and list_rejection_files(self._store, route_directory)):
            self.unsendable_count += event_count
            self.errors.append(
                f"{self._store.root}/{'outbox' if has_batches else 'rejected'}/{route_directory}: the files are "
                f"truncated or corrupt. Rerun the command that created their {event_count} events, which sends only "
                "the missing ones. Then delete this directory."
            )

    def _find_destination(self, route: Route, stored_route: Route) -> Destination | None:
        destination = next((candidate for candidate in self._destinations if candidate.serves_route(route)), None)
        if destination is None and self._rebuild_destination:
            destination = self._rebuild_destination(stored_route)
            self._destinations.append(destination)  # Later routes that it serves share its threads and connections.
        return destination

    def _prepare_batches(self, stored_route: Route, route: Route) -> list[BatchName]:
        """Move all events that are to be sent into the outbox of `route`, and return its batches."""
        migrate_route(self._store, stored_route)
        route_directory = get_route_directory(route)
        if self.include_rejected:
            self.errors += requeue_rejections(
                self._store, route, list(list_rejection_files(self._store, route_directory))
            )
        return list_batches(self._store, route_directory)
