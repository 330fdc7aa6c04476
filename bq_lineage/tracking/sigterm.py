"""Run a callback on SIGTERM before the signal's previous handler or default action."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class ChainedSigtermHandler:
    """A SIGTERM handler that calls `callback` and then the handler that it replaced."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._previous_handler = signal.getsignal(signal.SIGTERM)

    @classmethod
    def install(cls, callback: Callable[[], None]) -> None:
        """Install a handler for `callback`, unless one is installed, SIGTERM is ignored or this is a worker thread."""
        handler = signal.getsignal(signal.SIGTERM)
        # None is a handler that was installed outside Python, which cannot be called or restored.
        if _is_main_thread() and not isinstance(handler, cls) and handler not in (signal.SIG_IGN, None):
            signal.signal(signal.SIGTERM, cls(callback))

    @classmethod
    def uninstall(cls) -> None:
        """Restore the previous handler, unless the program has installed its own since."""
        handler = signal.getsignal(signal.SIGTERM)
        if _is_main_thread() and isinstance(handler, cls):
            signal.signal(signal.SIGTERM, handler._previous_handler)

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        try:
            self._callback()
        finally:
            if callable(self._previous_handler):
                self._previous_handler(signal_number, frame)
            else:
                signal.signal(signal_number, signal.SIG_DFL)
                os.kill(os.getpid(), signal_number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
