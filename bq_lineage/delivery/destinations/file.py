"""Write events as JSON Lines to standard output or to a local file."""

import os
import stat
import sys
import time
from contextlib import suppress

from bq_lineage.errors import OutputWriteError

_CONCURRENT_WRITE_WAIT_SECONDS = 0.05


class StdoutWriter:
    """Writes to `sys.stdout`, which is looked up on each write because callers redirect it."""

    def write(self, lines: bytes) -> None:
        stream = sys.stdout
        try:
            if hasattr(stream, "buffer"):
                stream.flush()
                remaining = memoryview(lines)
                while remaining:  # under `python -u` the buffer is a raw file, so a write can be partial
                    remaining = remaining[stream.buffer.write(remaining) :]
            else:
                stream.write(lines.decode())
            stream.flush()
        except OSError as error:
            # Python flushes the stream again at exit, which would print the same error.
            with suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())
            cause = "the reader closed the pipe" if isinstance(error, BrokenPipeError) else error.strerror
            raise OutputWriteError(
                f"Standard output cannot be written: {cause}. To keep every event, use --to FILE."
            ) from None

    def close(self) -> None:
        pass


class FileWriter:
    """Appends to the file at `path`.

    Writes are unbuffered, so processes that share the file append complete lines and a fork duplicates none.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        try:
            self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._build_write_error(error) from None
        self._may_end_mid_line = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)

    def write(self, lines: bytes) -> None:
        remaining = memoryview(b"\n" + lines if self._may_end_mid_line and self._ends_mid_line() else lines)
        is_regular_file = self._may_end_mid_line or self._file.seekable()
        self._may_end_mid_line = False
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            raise self._build_write_error(error) from None
        finally:
            self._may_end_mid_line = is_regular_file and bool(remaining)

    def close(self) -> None:
        self._file.close()

    def _ends_mid_line(self) -> bool:
        """Return whether an interrupted write left the file's last line without a newline."""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                time.sleep(_CONCURRENT_WRITE_WAIT_SECONDS)  # another process may still be writing that line
                return not file.read(1)
        return False

    def _build_write_error(self, error: OSError) -> OutputWriteError:
        return OutputWriteError(
            f"Output file {self._path!r} cannot be written: {error.strerror}. "
            "Fix the error or set --to to another path."
        )
