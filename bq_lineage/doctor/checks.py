"""Check the destinations and the state directory."""

import shlex
import uuid
from collections.abc import Callable, Iterator, Sequence

from bq_lineage.delivery.config.targets import resolve_destinations
from bq_lineage.delivery.destinations.google.destination import GoogleDestination
from bq_lineage.delivery.protocol import DestinationSettings
from bq_lineage.delivery.state.batch_file import list_batches
from bq_lineage.delivery.state.journal import count_journal_events
from bq_lineage.delivery.state.store import EPHEMERAL_DISK_MESSAGE, StateError, StateStore, encode_header
from bq_lineage.doctor.google_probe import GoogleProbe
from bq_lineage.doctor.result import CheckResult
from bq_lineage.errors import LineageError


def run_checks(
    targets: Sequence[str],
    settings: DestinationSettings,
    state_directory: str | None,
    *,
    round_trip: bool,
    timeout: float,
    format_error: Callable[[LineageError], str] = str,
) -> Iterator[CheckResult]:
    """Check the destinations in `targets`, then `state_directory`. If none is set or configured, check `gcp`.

    With `round_trip`, also send a test event and wait up to `timeout` seconds for its link. `format_error` converts an
    error in the arguments to a message in the caller's terms.
    """
    try:
        yield from _check_destinations(targets, settings, round_trip, timeout)
    except LineageError as error:
        yield CheckResult("setup", False, format_error(error))
    try:
        store = StateStore(state_directory)
        yield _check_state_access(store)
        yield _check_outbox(store)
    except LineageError as error:
        yield CheckResult("state", False, format_error(error))
    except StateError as error:
        yield CheckResult("state", False, str(error))


def _check_destinations(
    targets: Sequence[str], settings: DestinationSettings, round_trip: bool, timeout: float
) -> Iterator[CheckResult]:
    destinations = resolve_destinations(targets, settings)
    if destinations.is_default:
        destinations = resolve_destinations(["gcp"], settings)
    for writer in destinations.writers:
        writer.close()
    google_destinations = [server for server in destinations.servers if isinstance(server, GoogleDestination)]
    if destinations.writers or len(google_destinations) < len(destinations.servers):
        yield CheckResult("setup", True, "the settings are valid; only gcp destinations are tested with a call")
    if round_trip and not google_destinations:
        yield CheckResult("send", False, "--round-trip requires the Data Lineage API. Set --to gcp.")
    if settings.column_links and not round_trip:
        yield CheckResult("setup", True, "--column-links is tested only with --round-trip")
    for destination in google_destinations:
        probe = GoogleProbe(destination.caller, destination.resolve_route(), timeout)
        yield from probe.run_checks(round_trip=round_trip, column_links=settings.column_links)


def _check_state_access(store: StateStore) -> CheckResult:
    """Write, read and delete a test file."""
    store.check_format()
    test_file_name = f"doctor-{uuid.uuid4().hex}.json"
    store.write_file(test_file_name, encode_header())
    content_matches = store.read_file(test_file_name) == encode_header()
    store.delete_files([test_file_name])
    if not content_matches:
        message = f"{store.root}: a test file was read back with different content. Set --state to another directory."
        return CheckResult("state", False, message)
    if not store.is_durable:
        return CheckResult("state", False, EPHEMERAL_DISK_MESSAGE)
    return CheckResult("state", True, f"files in {store.root} can be written, read and deleted")


def _check_outbox(store: StateStore) -> CheckResult:
    pending_count = count_journal_events(store) + sum(
        batch_name.event_count
        for route_directory in store.list_directory("outbox")
        for batch_name in list_batches(store, route_directory)
    )
    if not pending_count:
        return CheckResult("outbox", True, "empty")
    return CheckResult("outbox", False, f"{pending_count} events are pending. Run: {shlex.join(store.flush_command)}")
