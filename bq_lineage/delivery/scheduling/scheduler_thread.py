"""An event loop that runs the steps of many tasks on one thread, so that a route needs no thread of its own."""

import heapq
import itertools
import math
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol


class SteppedTask(Protocol):
    def run_step(self) -> float:
        """Do the work that is due, and return the `time.monotonic` value at which more is due, or infinity.

        It may be called earlier than that, and must not raise.
        """


class SchedulerThread:
    """Call each task's `run_step` when the task is woken or due. Any thread may call the public methods.

    The thread is a daemon, so a state write that hangs cannot prevent the process's exit.
    """

    def __init__(self, name: str) -> None:
        self._woken_tasks: SimpleQueue[SteppedTask | None] = SimpleQueue()
        self._timers: list[tuple[float, int, SteppedTask]] = []
        """A heap of `(due_time, sequence_number, task)`."""
        self._sequence_numbers = itertools.count()
        self._due_time_by_task: dict[SteppedTask, float] = {}
        threading.Thread(target=self._run_loop, name=name, daemon=True).start()

    def wake_task(self, task: SteppedTask) -> None:
        self._woken_tasks.put(task)

    def request_stop(self) -> None:
        """Ask the thread to exit after it has run the tasks that are already woken."""
        self._woken_tasks.put(None)

    def _run_loop(self) -> None:
        while True:
            ready_tasks = self._wait_for_ready_tasks()
            for task in filter(None, ready_tasks):
                due_time = task.run_step()
                if due_time < self._due_time_by_task.get(task, math.inf):
                    self._due_time_by_task[task] = due_time
                    heapq.heappush(self._timers, (due_time, next(self._sequence_numbers), task))
            if None in ready_tasks:
                return

    def _wait_for_ready_tasks(self) -> dict[SteppedTask | None, None]:
        """Block until a task is woken or due, and return all such tasks as an ordered set."""
        ready_tasks: dict[SteppedTask | None, None] = {}
        timeout = min(max(0, self._timers[0][0] - time.monotonic()), threading.TIMEOUT_MAX) if self._timers else None
        with suppress(Empty):
            ready_tasks[self._woken_tasks.get(timeout=timeout)] = None
            for _ in range(self._woken_tasks.qsize()):
                ready_tasks[self._woken_tasks.get_nowait()] = None
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            due_time, _, task = heapq.heappop(self._timers)
            if self._due_time_by_task.get(task) == due_time:  # Otherwise an earlier timer replaced this one.
                del self._due_time_by_task[task]
                ready_tasks[task] = None
        return ready_tasks
