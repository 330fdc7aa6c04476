"""Read and write the state directory, which is local or on `gs://`. Files are written atomically and never locked.

format.json              the version of this layout
outbox/ROUTE/*.jsonl     undelivered events
journal/*.jsonl          new events of many routes, until they are delivered or copied to the outbox
receipts/ROUTE/*.bin     the hashes of accepted events
rejected/ROUTE/*.jsonl   rejected events, each with the reason, kept for 90 days
damaged/ROUTE/*.jsonl    outbox files with invalid checksums
"""

import os
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import orjson

from bq_lineage.delivery.message import encode_json
from bq_lineage.delivery.protocol import Route
from bq_lineage.environment import is_cloud_run
from bq_lineage.errors import InvalidArgumentError, LineageError
from bq_lineage.storage import resolve_filesystem

FORMAT_VERSION = 1
FORMAT_FILE = "format.json"
SECONDS_PER_DAY = 86_400
MAX_FILE_BYTES = 128 * 2**20
EPHEMERAL_DISK_MESSAGE = (
    "Cloud Run deletes the local disk when the task ends. To keep undelivered events, use --state gs://BUCKET/PREFIX."
)

_MAX_HEADER_BYTES = 2**16
_TEMPORARY_FILE_PREFIX = ".part-"
_BUCKET_TIMEOUT_SECONDS = 10
_BUCKET_MIN_BYTES_PER_SECOND = 2**18
"""The transfer rate that is assumed when the timeout is extended for a large file."""
_BUCKET_COOLDOWN_SECONDS = 30
"""How long calls to a bucket fail immediately after a timeout, so that its outage does not delay sending."""


class StateError(Exception):
    """The state directory cannot be read or written. Delivery continues without it."""

    def __init__(self, message: str, *, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """Whether a retry may succeed. It cannot if a file is too large or belongs to another user."""


class UnsupportedStateFormatError(StateError):
    """The state directory has the format of a newer release."""


class BucketAccessError(StateError):
    """The bucket does not exist, or access to it is denied."""


class _FileTooLargeError(Exception):
    pass


@lru_cache(maxsize=2**14)
def get_route_directory(route: Route) -> str:
    """Return the name of the directories for `route`: a readable prefix, and a hash that makes it unique."""
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", route.label)[:80].strip("-")
    return f"{prefix}-{blake2b(encode_json(list(route)), digest_size=8).hexdigest()}"


def get_crc_seed(route_directory: str) -> int:
    """Return the initial CRC value for `route_directory`, so that a file from another route fails its checksums."""
    return zlib.crc32(route_directory.encode())


def encode_header(**fields: Any) -> bytes:
    """Return the first line of a state file: the format version and `fields`, as JSON."""
    return encode_json({"format": FORMAT_VERSION, **fields}) + b"\n"


class StateStore:
    """The files of the state directory `root`. Paths are relative to `root` and use forward slashes."""

    def __init__(self, root: str | None) -> None:
        is_default_root = root is None
        if root is None:
            root = os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "bq-lineage")
        self._storage: _BucketStorage | _LocalStorage
        if re.match(r"gs://[^/]", root):
            self.root = root.rstrip("/")
            self._storage = _BucketStorage(self.root)
        elif "://" in root:
            # Only the scheme is shown, because the rest of a URL may contain a password.
            raise InvalidArgumentError(
                "state", f"{root.partition('://')[0]}://…", "must be a local directory or gs://BUCKET/PREFIX."
            )
        else:
            self.root = os.path.abspath(os.path.expanduser(root))
            self._storage = _LocalStorage(Path(self.root))
        self.is_bucket = isinstance(self._storage, _BucketStorage)
        self.is_durable = self.is_bucket or not is_cloud_run()
        """Whether the files outlive this process."""
        self.flush_command = ("bq-lineage", "flush", *(() if is_default_root else ("--state", self.root)))
        self._has_format_file = False

    def check_format(self) -> None:
        """Raise UnsupportedStateFormatError if the directory has the format of a newer release."""
        self._has_format_file = False
        header, _ = _decode_header(self.read_file(FORMAT_FILE) or b"")
        if header and header["format"] > FORMAT_VERSION:
            raise UnsupportedStateFormatError(
                f"State directory {self.root} has format {header['format']}, but this release reads format "
                f"{FORMAT_VERSION}. Upgrade bq-lineage or set --state to another directory."
            )
        self._has_format_file = header is not None

    def check_writable(self) -> None:
        """Raise LineageError if the directory or bucket is misconfigured. An outage of a bucket raises nothing."""
        try:
            self.check_format()
            self.write_file(FORMAT_FILE, encode_header())
        except StateError as error:
            is_setup_error = isinstance(error, UnsupportedStateFormatError | BucketAccessError)
            if is_setup_error or not self.is_bucket:
                raise LineageError(str(error)) from None

    def check_exists(self) -> None:
        """Raise InvalidArgumentError if the directory is missing, or has only other files than those of a state."""
        try:
            names = set(self.list_directory(""))
        except StateError as error:
            raise LineageError(str(error)) from None
        is_empty_directory = os.path.isdir(self.root) and names <= {"lost+found"}
        if not is_empty_directory and names.isdisjoint((FORMAT_FILE, "outbox")):
            cause = "is not a state directory" if names else "does not exist"
            raise InvalidArgumentError("state", self.root, f"{cause}. Use the value that the events were emitted with")

    def parse_header(self, data: bytes) -> tuple[dict[str, Any] | None, int]:
        """Return the header of the file content `data`, or None if it is corrupt, and the offset of the body."""
        header, body_offset = _decode_header(data)
        if header and header["format"] > FORMAT_VERSION:
            # A newer release updates `FORMAT_FILE` first. If that is unchanged, this header is only corrupt.
            self.check_format()
        return header, body_offset

    def list_directory(self, directory: str) -> list[str]:
        """Return the sorted names in `directory`, or an empty list if it does not exist."""
        with self._translate_errors("list", directory), suppress(NotADirectoryError):
            return sorted(self._storage.list_directory(directory))
        return []

    def list_modification_times(self, directory: str) -> dict[str, float]:
        """Return the modification time of each file in `directory` by its name, in seconds since the epoch."""
        with self._translate_errors("list", directory), suppress(NotADirectoryError):
            return self._storage.list_modification_times(directory)
        return {}

    def delete_empty_directory(self, directory: str) -> None:
        """Delete `directory` if it exists and is empty. A bucket has no empty directories."""
        if not self.is_bucket:
            with suppress(OSError):
                os.rmdir(os.path.join(self.root, directory))

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path`, or None if it does not exist, as when another process has deleted it."""
        with self._translate_errors("read", path):
            return self._storage.read_file(path)
        return None

    def write_file(self, path: str, data: bytes) -> None:
        """Write `data` to `path` atomically, after creating `FORMAT_FILE` if that is missing."""
        if not self._has_format_file:
            try:
                self.check_format()
            except UnsupportedStateFormatError:
                raise
            except StateError:  # Rewriting `FORMAT_FILE` below either fixes this error or reports its cause.
                pass
        with self._translate_errors("write", path, missing_ok=False):
            if len(data) > MAX_FILE_BYTES:
                raise _FileTooLargeError
            if not self._has_format_file:
                self._storage.write_file(FORMAT_FILE, encode_header())
                self._has_format_file = True
            self._storage.write_file(path, data)

    def delete_files(self, paths: list[str]) -> None:
        """Delete `paths`, ignoring those that do not exist."""
        for path in paths:
            with self._translate_errors("delete", path):
                self._storage.delete_file(path)

    def cancel_cooldown(self) -> None:
        """Allow calls to a bucket that recently timed out, before the last attempt to save events."""
        if isinstance(self._storage, _BucketStorage):
            self._storage.cooldown_until = 0.0

    @contextmanager
    def _translate_errors(
        self, operation: Literal["list", "read", "write", "delete"], path: str, missing_ok: bool = True
    ) -> Iterator[None]:
        """Raise any error from `operation` on `path` as a StateError. `missing_ok` suppresses FileNotFoundError."""
        try:
            yield
        except _FileTooLargeError:
            fix = "Move it out of the state directory." if operation == "read" else "Make the event smaller."
            raise StateError(
                f"{self.root}/{path}: exceeds the {MAX_FILE_BYTES >> 20} MiB limit for a state file. {fix}"
            ) from None
        except Exception as error:  # The errors of gcsfs, aiohttp and google-auth have no other common base class.
            if isinstance(error, FileNotFoundError) and missing_ok:
                return
            is_bucket = self.is_bucket
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200] or "no response"
            fix = "Fix the error or set --state to another directory."
            if is_bucket and isinstance(error, FileNotFoundError):
                cause = "the bucket does not exist"
            if is_bucket and _is_access_denied(error):
                cause = "access is denied"
                fix = (
                    f"Run: gcloud storage buckets add-iam-policy-binding gs://{self.root.split('/')[2]} "
                    "--member=serviceAccount:EMAIL --role=roles/storage.objectUser"
                )
            # Every write uses a new file name, so naming written files would make each message a different one.
            resource = f"{self.root}/{path}" if operation == "read" and not is_bucket else self.root
            is_access_error = is_bucket and (isinstance(error, FileNotFoundError) or _is_access_denied(error))
            raise (BucketAccessError if is_access_error else StateError)(
                f"{resource}: cannot {operation} state files: {cause.rstrip('.')}. {fix}",
                is_transient=not isinstance(error, PermissionError | IsADirectoryError),
            ) from None


def _is_access_denied(error: Exception) -> bool:
    """Return whether `error`, from gcsfs, is an HTTP 401 or 403.

    gcsfs raises a plain OSError for a 403, with no status field, so only the text identifies it.
    """
    return re.search(r"Forbidden|\b40[13]\b", str(error)) is not None


def _decode_header(data: bytes) -> tuple[dict[str, Any] | None, int]:
    body_offset = data.find(b"\n", 0, _MAX_HEADER_BYTES) + 1 or min(len(data), _MAX_HEADER_BYTES)
    with suppress(KeyError, TypeError, ValueError):
        header = orjson.loads(data[:body_offset])
        if type(header["format"]) is int:
            return header, body_offset
    return None, body_offset


class _LocalStorage:
    def __init__(self, root: Path) -> None:
        self._root = root

    def list_directory(self, directory: str) -> list[str]:
        names = os.listdir(self._root / directory)
        for name in names:
            if name.startswith(_TEMPORARY_FILE_PREFIX):  # An old temporary file was left by a killed process.
                temporary_file = self._root / directory / name
                with suppress(OSError):
                    if temporary_file.stat().st_mtime < time.time() - SECONDS_PER_DAY:
                        temporary_file.unlink()
        return [name for name in names if not name.startswith(".")]

    def list_modification_times(self, directory: str) -> dict[str, float]:
        times = {}
        for name in self.list_directory(directory):
            with suppress(FileNotFoundError):
                times[name] = (self._root / directory / name).stat().st_mtime
        return times

    def read_file(self, path: str) -> bytes:
        file = self._root / path
        if file.stat().st_size > MAX_FILE_BYTES:
            raise _FileTooLargeError
        return file.read_bytes()

    def write_file(self, path: str, data: bytes) -> None:
        target = self._root / path
        if not target.parent.is_dir():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            target.parent.mkdir(parents=True, exist_ok=True)
        file_descriptor, temporary_path = tempfile.mkstemp(prefix=_TEMPORARY_FILE_PREFIX, dir=target.parent)
        try:
            with open(file_descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file_descriptor)
            os.replace(temporary_path, target)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary_path)
            raise
        with suppress(OSError):  # Syncing the directory makes the rename durable, but not every system supports it.
            directory_descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(directory_descriptor)
            finally:
                os.close(directory_descriptor)

    def delete_file(self, path: str) -> None:
        (self._root / path).unlink()


class _BucketStorage:
    def __init__(self, root: str) -> None:
        self._file_system, self._root = resolve_filesystem(root)
        self.cooldown_until = 0.0

    def _call_with_timeout(self, method_name: str, path: str, *args: Any, size_bytes: int = 0, **kwargs: Any) -> Any:
        from fsspec.asyn import sync

        if time.monotonic() < self.cooldown_until:
            raise TimeoutError
        # gcsfs retries internally for minutes, and fsspec's `sync` is the only timeout that applies to every method.
        async_method = getattr(self._file_system, f"_{method_name}")
        timeout = _BUCKET_TIMEOUT_SECONDS + size_bytes / _BUCKET_MIN_BYTES_PER_SECOND
        try:
            return sync(self._file_system.loop, async_method, f"{self._root}/{path}", *args, timeout=timeout, **kwargs)
        except TimeoutError:
            self.cooldown_until = time.monotonic() + _BUCKET_COOLDOWN_SECONDS
            raise

    def list_directory(self, directory: str) -> list[str]:
        paths = self._call_with_timeout("ls", directory, detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def list_modification_times(self, directory: str) -> dict[str, float]:
        files = self._call_with_timeout("ls", directory, detail=True)
        return {file["name"].rpartition("/")[2]: file["mtime"].timestamp() for file in files if "mtime" in file}

    def read_file(self, path: str) -> bytes:
        size_bytes = int(self._call_with_timeout("info", path)["size"])
        if size_bytes > MAX_FILE_BYTES:
            raise _FileTooLargeError
        data: bytes = self._call_with_timeout("cat_file", path, size_bytes=size_bytes)
        return data

    def write_file(self, path: str, data: bytes) -> None:
        self._call_with_timeout("pipe_file", path, data, size_bytes=len(data))

    def delete_file(self, path: str) -> None:
        self._call_with_timeout("rm_file", path)
