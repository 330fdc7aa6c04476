"""Move the state of a route that release 0.1.0 stored under its full URL to the directories of its hidden URL.

Checksums depend on the directory name, so each file is encoded again. It keeps its name and is deleted only after it
is copied, so an interrupted or concurrent migration loses nothing.
"""

from collections.abc import Callable

from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.state.batch_file import decode_batch, encode_batch
from bq_lineage.delivery.state.receipts import decode_receipt_file, encode_receipt_file
from bq_lineage.delivery.state.rejections import decode_rejections
from bq_lineage.delivery.state.store import StateError, StateStore, get_route_directory
from bq_lineage.delivery.url_paths import HIDDEN_SEGMENT, find_hidden_segments, hide_route_paths
from bq_lineage.masking.credentials import mask_values


def migrate_route(store: StateStore, legacy_route: Route) -> None:
    """Move the files of `legacy_route` to `hide_route_paths(legacy_route)`.

    A file that cannot be moved does not stop the others. The first StateError is raised afterwards.
    """
    route = hide_route_paths(legacy_route)
    if route == legacy_route:
        return
    old_directory = get_route_directory(legacy_route)
    new_directory = get_route_directory(route)
    secrets = [segment for url in legacy_route.urls for segment in find_hidden_segments(url)]

    def convert_receipts(data: bytes) -> bytes:
        body = decode_receipt_file(store, old_directory, data)
        return data if body is None else encode_receipt_file(new_directory, bytes(body))

    def convert_batch(data: bytes) -> bytes:  # The event count in the file's name still reveals corrupt lines.
        return encode_batch(route, ((message, None) for message in decode_batch(store, old_directory, data)[0]))

    def convert_rejections(data: bytes) -> bytes:
        rejections, _ = decode_rejections(store, old_directory, data)
        return encode_batch(route, ((message, mask_values(reason, secrets)) for message, reason in rejections))

    def convert_damaged_file(data: bytes) -> bytes:
        return mask_values(data.decode("latin-1"), secrets).encode("latin-1")

    # Receipts come first, so that no process finds an event in the new outbox without its receipt.
    converters: dict[str, Callable[[bytes], bytes]] = {
        "receipts": convert_receipts,
        "outbox": convert_batch,
        "rejected": convert_rejections,
        "damaged": convert_damaged_file,
    }
    errors = []
    for top_directory, convert in converters.items():
        source_directory = f"{top_directory}/{old_directory}"
        for name in store.list_directory(source_directory):
            try:
                if (data := store.read_file(f"{source_directory}/{name}")) is not None:
                    store.write_file(f"{top_directory}/{new_directory}/{name}", convert(data))
                    store.delete_files([f"{source_directory}/{name}"])
            except StateError as error:
                errors.append(str(error).replace(old_directory, HIDDEN_SEGMENT))
        store.delete_empty_directory(source_directory)
    if errors:
        raise StateError(errors[0])
