"""The runs whose next message can be sent, in two priority levels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain


class ReadyQueue:
    """A deque of run id hashes in which the runs that match `is_deferred` come after all others."""

    def __init__(self, is_deferred: Callable[[int], bool]) -> None:
        self._is_deferred = is_deferred
        self.priority_runs: deque[int] = deque()
        self.deferred_runs: deque[int] = deque()
        self.is_deferred_paused = False
        """Whether the deferred runs are withheld, because a priority run is about to become ready."""

    def __bool__(self) -> bool:
        return bool(self.priority_runs or (self.deferred_runs and not self.is_deferred_paused))

    def __len__(self) -> int:
        return len(self.priority_runs) + len(self.deferred_runs)

    def __reversed__(self) -> Iterator[int]:
        return chain(reversed(self.priority_runs), reversed(self.deferred_runs))

    def _select_level(self, run_id_hash: int) -> deque[int]:
        return self.deferred_runs if self._is_deferred(run_id_hash) else self.priority_runs

    def append(self, run_id_hash: int) -> None:
        self._select_level(run_id_hash).append(run_id_hash)

    def appendleft(self, run_id_hash: int) -> None:
        self._select_level(run_id_hash).appendleft(run_id_hash)

    def extend(self, run_id_hashes: Iterable[int]) -> None:
        for run_id_hash in run_id_hashes:
            self.append(run_id_hash)

    def peek(self) -> int:
        return (self.priority_runs or self.deferred_runs)[0]

    def popleft(self) -> int:
        return (self.priority_runs or self.deferred_runs).popleft()

    def move_to_front(self, run_id_hash: int) -> None:
        """Make `run_id_hash` the next run, whatever its level."""
        (self.priority_runs if run_id_hash in self.priority_runs else self.deferred_runs).remove(run_id_hash)
        self.priority_runs.appendleft(run_id_hash)
