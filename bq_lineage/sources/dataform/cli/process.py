"""Run a child process, forwarding its output and our signals, and record its lines while it runs."""

import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from bq_lineage.sources.dataform.console import LogLine, strip_ansi_escapes

_FORWARDED_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]
_READ_INTERVAL_SECONDS = 0.02
_MIN_CALLBACK_INTERVAL_SECONDS = 0.1
_MAX_CALLBACK_INTERVAL_SECONDS = 5.0
_CALLBACK_IDLE_RATIO = 5
"""The pause after a callback, as a multiple of its duration. It bounds the CPU time taken from the child."""


@dataclass
class Transcript:
    stdout: list[LogLine] = field(default_factory=list)
    stderr: list[LogLine] = field(default_factory=list)
    exit_code: int = 0
    """As a shell reports it: 128 plus the signal number if a signal ended the child."""
    was_interrupted: bool = False


class _OutputCapture:
    """A temporary file that receives one stream of the child.

    A pipe would lose output, because the Dataform CLI exits without waiting for a full pipe to drain.
    """

    def __init__(self, path: Path, sink: IO[bytes], lines: list[LogLine], stack: ExitStack) -> None:
        self.writer = stack.enter_context(path.open("ab", buffering=0))
        self._reader = stack.enter_context(path.open("rb", buffering=0))
        self._sink = sink
        self._lines = lines
        self._partial_line = b""
        with suppress(OSError):  # so that SIGKILL leaves no SQL on disk; Windows cannot delete an open file
            path.unlink()

    def forward_new_output(self, *, is_final: bool = False) -> None:
        data = self._reader.readall()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if is_final and self._partial_line:
            lines.append(self._partial_line)
        now = datetime.now(UTC)
        self._lines.extend(
            [LogLine(strip_ansi_escapes(line.decode(errors="replace")).rstrip("\r"), now) for line in lines]
        )
        if data:
            with suppress(OSError, ValueError):  # a closed or full sink must not affect the child
                self._sink.write(data)
                self._sink.flush()


def run_with_transcript(command: Sequence[str], on_progress: Callable[[Transcript], None]) -> Transcript:
    """Run `command` to its end. While it runs, `on_progress` is called repeatedly with a copy of the lines so far."""
    transcript = Transcript()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        stdout = _OutputCapture(directory / "stdout", sys.stdout.buffer, transcript.stdout, stack)
        stderr = _OutputCapture(directory / "stderr", sys.stderr.buffer, transcript.stderr, stack)
        child = subprocess.Popen(command, stdout=stdout.writer, stderr=stderr.writer)
        forwarder = threading.Thread(target=_forward_output, args=(child, (stdout, stderr)), daemon=True)
        with _forward_signals(child) as received_signals:
            forwarder.start()
            interval = _MIN_CALLBACK_INTERVAL_SECONDS
            forwarder.join(interval)
            while forwarder.is_alive():
                callback_start = time.monotonic()
                if not received_signals:
                    on_progress(Transcript(transcript.stdout[:], transcript.stderr[:]))
                pause = (time.monotonic() - callback_start) * _CALLBACK_IDLE_RATIO
                forwarder.join(min(max(pause, interval), _MAX_CALLBACK_INTERVAL_SECONDS))
            return_code = child.wait()
    transcript.exit_code = 128 - return_code if return_code < 0 else return_code
    transcript.was_interrupted = return_code < 0 or bool(received_signals)
    return transcript


def _forward_output(child: "subprocess.Popen[bytes]", captures: Sequence[_OutputCapture]) -> None:
    while True:
        has_exited = child.poll() is not None
        for capture in captures:
            capture.forward_new_output(is_final=has_exited)
        if has_exited:
            return
        time.sleep(_READ_INTERVAL_SECONDS)


@contextmanager
def _forward_signals(child: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    received_signals: list[int] = []

    def forward_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        if sys.platform != "win32":  # the Windows console has already signalled the child
            child.send_signal(number)

    # Only the main thread receives signals. An ignored signal, as under nohup, stays ignored.
    numbers = _FORWARDED_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {
        number: signal.signal(number, forward_signal)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
