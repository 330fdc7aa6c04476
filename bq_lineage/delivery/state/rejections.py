"""The files in `rejected/`: requeue their events, and delete the files when they expire."""

import time

import orjson

from bq_lineage.delivery.message import STAGE_START, Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.state.batch_file import BatchName, decode_batch, encode_batch, quarantine_file
from bq_lineage.delivery.state.receipts import list_receipt_timestamps
from bq_lineage.delivery.state.retention import get_expiry_cutoff
from bq_lineage.delivery.state.store import SECONDS_PER_DAY, StateStore, get_route_directory

RETENTION_SECONDS = 90 * SECONDS_PER_DAY


def list_rejection_files(store: StateStore, route_directory: str) -> dict[str, float]:
    """Return the modification time of each file of rejected events in `route_directory` by its path, oldest first."""
    directory = f"rejected/{route_directory}"
    files = sorted(store.list_modification_times(directory).items(), key=lambda file: file[1])
    return {f"{directory}/{name}": timestamp for name, timestamp in files if name.endswith(".jsonl")}


def decode_rejections(store: StateStore, route_directory: str, data: bytes) -> tuple[list[tuple[Message, str]], bool]:
    """Return each valid message in the file content `data` with its reason, and whether any line is corrupt."""
    messages, is_corrupt = decode_batch(store, route_directory, data)
    rejections = []
    for message in messages:
        body, _, reason = message.body.rpartition(b',"reason":')
        rejections.append((message._replace(body=body), orjson.loads(reason)))
    return rejections, is_corrupt


def count_rejections(store: StateStore, paths: list[str]) -> int:
    return sum(max(0, (store.read_file(path) or b"").count(b"\n") - 1) for path in paths)


def requeue_rejections(store: StateStore, route: Route, paths: list[str]) -> list[str]:
    """Move the events in the files `paths` to the outbox of `route`, and return the error messages."""
    route_directory = get_route_directory(route)
    earliest_name = BatchName.generate_unique(0)
    error_messages = []
    for path in paths:
        if (data := store.read_file(path)) is None:  # Another process has requeued the file.
            continue
        rejections, is_corrupt = decode_rejections(store, route_directory, data)
        if is_corrupt:
            name = BatchName.generate_unique(len(rejections))
            error_messages += quarantine_file(store, route_directory, name, data, corrupt_count=0)
        for is_start in (True, False):  # A run's START may be in a later file than its final event.
            if entries := [(message, None) for message, _ in rejections if (message.stage == STAGE_START) == is_start]:
                name = BatchName.generate_unique(len(entries), same_time_as=earliest_name if is_start else None)
                store.write_file(f"outbox/{route_directory}/{name}", encode_batch(route, entries))
        store.delete_files([path])
    return error_messages


def prune_rejections(store: StateStore, route_directory: str) -> None:
    """Delete the files of rejected events in `route_directory` that are older than `RETENTION_SECONDS`."""
    timestamps = list_rejection_files(store, route_directory)
    if any(timestamp < time.time() - RETENTION_SECONDS for timestamp in timestamps.values()):
        receipt_timestamps = list_receipt_timestamps(store, route_directory)
        cutoff = get_expiry_cutoff([*timestamps.values(), *receipt_timestamps.values()], RETENTION_SECONDS)
        store.delete_files([path for path, timestamp in timestamps.items() if timestamp < cutoff])
