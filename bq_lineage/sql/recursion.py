"""Run a recursive function with enough stack for the deepest allowed SQL, then restore the process's settings."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bq_lineage.sql.limits import MAX_NESTING_DEPTH

T = TypeVar("T")

# Each nesting level uses a few Python frames in the parser and again in the resolver.
_DEEP_RECURSION_LIMIT = 1000 + 20 * MAX_NESTING_DEPTH
_STACK_BYTES = 64 << 20

_lock = threading.RLock()
"""The recursion limit is process-wide, so no other analysis may be running when it is lowered again."""


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_lock)


def run_with_deep_stack(function: Callable[[], T], has_overflowed: Callable[[T], bool]) -> T:
    """Return `function()`, calling it again with a higher recursion limit if `has_overflowed(result)` is true.

    `function` must be pure, because it can run twice.
    """
    # The stack of a non-main thread may be too small even for the current recursion limit.
    run_first_attempt = (
        _run_with_recursion_limit if threading.current_thread() is threading.main_thread() else _run_on_large_stack
    )
    result = run_first_attempt(0, function)
    return _run_on_large_stack(_DEEP_RECURSION_LIMIT, function) if has_overflowed(result) else result


def _run_with_recursion_limit(recursion_limit: int, function: Callable[[], T]) -> T:
    """Call `function` with a recursion limit of at least `recursion_limit`."""
    with _lock:
        previous_limit = sys.getrecursionlimit()
        if recursion_limit <= previous_limit:
            return function()
        sys.setrecursionlimit(recursion_limit)
        try:
            return function()
        finally:
            sys.setrecursionlimit(previous_limit)


def _run_on_large_stack(recursion_limit: int, function: Callable[[], T]) -> T:
    """Call `function` in a new thread with a stack of `_STACK_BYTES`, and wait for its result."""
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(_run_with_recursion_limit(recursion_limit, function))
        except BaseException as error:
            future.set_exception(error)

    with _lock:
        previous_stack_bytes = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run_function, name="bq-lineage-sql", daemon=True).start()
        except RuntimeError:  # No thread can be started, as when Python is shutting down.
            return function()
        finally:
            threading.stack_size(previous_stack_bytes)
    return future.result()
