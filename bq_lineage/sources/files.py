"""Find and open input files: local paths, `gs://` objects, pipes and standard input, optionally gzipped."""

import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import IO, Any, cast

from bq_lineage.errors import InputFileError, LineageError
from bq_lineage.storage import StrPath as StrPath
from bq_lineage.storage import resolve_filesystem

STDIN = "-"

_BUFFER_BYTES = 2**20
_CHUNK_CHARACTERS = 2**22
_GZIP_MAGIC = b"\x1f\x8b"

_peeked_streams: dict[object, "_RewindableStream"] = {}
"""The streams that were peeked at and have not been read since."""


def get_display_name(path: StrPath) -> str:
    """Return the name that messages use for `path`."""
    return "standard input" if path == STDIN else os.fspath(path)


@contextmanager
def _translate_errors(path: StrPath) -> Iterator[None]:
    """Raise `InputFileError` for any failure to read `path`."""
    if not (name := get_display_name(path)):  # An empty path would resolve to the working directory.
        raise LineageError("A path is empty. If it comes from a variable, check that the variable is set.")
    try:
        yield
    except FileNotFoundError:
        raise InputFileError(name, "no such file. Check the path.") from None
    except UnicodeError:
        raise InputFileError(name, "not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputFileError(name, "the gzip data is truncated or corrupt. Copy the file again.") from None
    except OSError as error:
        raise InputFileError(name, f"cannot be read: {error.strerror or error}. Check the path.") from None


def is_stream(path: StrPath) -> bool:
    """Return whether `path` can be read only once: standard input, or a pipe such as the shell's `<(command)`."""
    try:
        return path == STDIN or stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


@contextmanager
def open_text(path: StrPath, *, rewind: bool = False, max_bytes: int | None = None) -> Iterator[IO[str]]:
    """Open `path` as text with `\\n` line endings. Read errors raise `LineageError`.

    With `rewind`, the data that is read from a stream is buffered, so that the next call reads it again. With
    `max_bytes`, a file ends at that offset.
    """
    with _translate_errors(path), ExitStack() as stack:
        raw_file: Any
        if is_stream(path):
            raw_file = stack.enter_context(_open_stream(path, rewind))
        else:
            filesystem, name = resolve_filesystem(path)
            raw_file = stack.enter_context(filesystem.open(name, "rb"))
            if max_bytes is not None:
                raw_file = _BoundedStream(raw_file, max_bytes)
        binary_file = io.BufferedReader(raw_file, _BUFFER_BYTES)
        stack.callback(binary_file.detach)
        if binary_file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
            binary_file = io.BufferedReader(cast("Any", gzip.GzipFile(fileobj=binary_file)), _BUFFER_BYTES)
        text_file = io.TextIOWrapper(binary_file, encoding=json.detect_encoding(binary_file.peek(4)[:4]))
        stack.callback(text_file.detach)
        yield text_file


def peek_text(path: StrPath, max_characters: int) -> str:
    """Return the first `max_characters` of `path`, without consuming them if it is a stream."""
    with open_text(path, rewind=True) as file:
        return file.read(max_characters)


class _BoundedStream(io.RawIOBase):
    """Reads at most `max_bytes` of `stream`."""

    def __init__(self, stream: io.BufferedIOBase, max_bytes: int) -> None:
        self._stream = stream
        self._remaining_bytes = max_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._stream.readinto(memoryview(buffer)[: self._remaining_bytes])
        self._remaining_bytes -= byte_count
        return byte_count


class _RewindableStream(io.RawIOBase):
    """Reads `unread_bytes` and then `stream`. Appends all that it reads to `recorded_chunks`, unless that is None."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.unread_bytes = memoryview(b"")
        self.recorded_chunks: list[bytes | memoryview] | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.unread_bytes[: len(buffer)] or self.stream.read(len(buffer))
        self.unread_bytes = self.unread_bytes[len(buffer) :]
        buffer[: len(chunk)] = chunk
        if self.recorded_chunks is not None:
            self.recorded_chunks.append(chunk)
        return len(chunk)


@contextmanager
def _open_stream(path: StrPath, rewind: bool) -> Iterator[_RewindableStream]:
    if path == STDIN and sys.stdin is None:
        raise InputFileError(get_display_name(path), "the stream is closed. Pipe the input in, or pass a file path.")
    source = sys.stdin.buffer if path == STDIN else os.fspath(path)
    reader = _peeked_streams.pop(source, None)
    if reader is None:
        reader = _RewindableStream(open(source, "rb") if isinstance(source, str) else source)  # noqa: SIM115
    reader.recorded_chunks = [] if rewind else None
    try:
        yield reader
    finally:
        if reader.recorded_chunks is not None:
            reader.unread_bytes = memoryview(b"".join([*reader.recorded_chunks, reader.unread_bytes]))
            _peeked_streams[source] = reader
        elif path != STDIN:
            reader.stream.close()


def read_text(path: StrPath, max_characters: int) -> str:
    """Return the text of `path`. Raises `InputFileError` if it is longer than `max_characters`."""
    return "".join(_read_chunks(path, max_characters, rewind=False))


def check_size(path: StrPath, max_characters: int) -> None:
    """Raise `InputFileError` if `path` is longer than `max_characters`. This is much faster than parsing it."""
    deque(_read_chunks(path, max_characters, rewind=True), maxlen=0)


def _read_chunks(path: StrPath, max_characters: int, *, rewind: bool) -> Iterator[str]:
    character_count = 0
    with open_text(path, rewind=rewind) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            character_count += len(chunk)
            if character_count > max_characters:
                reason = f"larger than the limit of {max_characters >> 20} MiB. Check the path."
                raise InputFileError(get_display_name(path), reason)
            yield chunk


def get_local_file_size(path: StrPath) -> int | None:
    """Return the size of `path` in bytes, or None if it is not a regular local file."""
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return None
    return status.st_size if path != STDIN and stat.S_ISREG(status.st_mode) else None


def get_modified_time(path: StrPath) -> datetime:
    """Return the modification time of `path` in UTC, or the current time if it is a stream."""
    if is_stream(path):
        return datetime.now(UTC)
    with _translate_errors(path):
        filesystem, name = resolve_filesystem(path)
        return cast("datetime", filesystem.modified(name)).astimezone(UTC)


def expand_paths(paths: Iterable[StrPath], suffixes: tuple[str, ...] = ()) -> list[str]:
    """Expand the directories and glob patterns in `paths` into unique files, in a stable order.

    Within a directory, hidden files are skipped. If `suffixes` is given, so are files that end in none of them.
    """
    files: dict[str, None] = {}
    for path in paths:
        matches = [STDIN] if path == STDIN else _find_matching_files(os.fspath(path), suffixes)
        if not matches:
            raise InputFileError(get_display_name(path), "no such file, or no file matches. Check the path.")
        files.update(dict.fromkeys(matches))
    return list(files)


def _find_matching_files(path: str, suffixes: tuple[str, ...]) -> list[str]:
    with _translate_errors(path):
        filesystem, name = resolve_filesystem(path)
        if filesystem.isdir(name):
            visible_files = [file for file in filesystem.find(name) if "/." not in file[len(name) :]]
            files = [file for file in visible_files if not suffixes or file.lower().endswith(suffixes)]
        elif filesystem.exists(name):
            return [path]
        else:
            files = [file for file in filesystem.glob(name) if not filesystem.isdir(file)]
        return sorted(filesystem.unstrip_protocol(file) if "://" in path else file for file in files)
