"""`track()`: report a block of Python code as a run, with each job of its BigQuery client as a child run."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, Unpack, cast

from bq_lineage.environment import get_cloud_run_name, get_variable
from bq_lineage.model import Task
from bq_lineage.runtime.options import IntegrationOptions
from bq_lineage.tracking.recovery import suppress_and_log
from bq_lineage.tracking.registry import close_on_exit, generate_task_id, run_registry
from bq_lineage.tracking.tracked_run import TrackedRun

_Function = TypeVar("_Function", bound=Callable[..., Any])


class track:
    """Report code as a run, as a context manager or a decorator. Lineage errors are logged and never raised.

        with track(client, job="nightly", to="gcp") as run:
            run.reads("gs://acme-in/orders")
            client.query(sql).result()

    Args:
        client: The `bigquery.Client` whose jobs are reported as child runs.
        job: The OpenLineage job name.
        namespace: The OpenLineage job namespace.
        **options: See docs/track.md. Most match a CLI option, and default to its BQ_LINEAGE_<NAME> variable.
    """

    def __new__(cls, client: Any = None, **_: Any) -> "track":
        # With `@track` and no parentheses, the first argument is the decorated function.
        return cast("track", cls()(client)) if inspect.isfunction(client) else super().__new__(cls)

    def __init__(
        self,
        client: Any = None,
        *,
        job: str | None = None,
        namespace: str | None = None,
        **options: Unpack[IntegrationOptions],
    ) -> None:
        self._client = client
        self._job_name = job
        self._namespace = namespace
        self._options = options
        self._entered_runs: list[TrackedRun] = []

    @staticmethod
    def current() -> TrackedRun:
        """Return the run that encloses the caller. Outside any run, return one that reports nothing."""
        return run_registry.get_current_run() or TrackedRun()

    def __enter__(self) -> TrackedRun:
        run = self._open_run(None)
        self._entered_runs.append(run)
        return run

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Several threads or asyncio tasks may have entered this object concurrently.
        current_run = self.current()
        run = current_run if current_run in self._entered_runs else self._entered_runs[-1]
        self._entered_runs.remove(run)
        run_registry.close_run(run, error)

    def _open_run(self, function_name: str | None) -> TrackedRun:
        with suppress_and_log("This run is not tracked"):
            parent = run_registry.get_current_run()
            parent_task = parent.run.task if parent and parent.run else None
            if parent_task:
                default_name = f"{parent_task.name}.{function_name or 'block'}"
            else:
                default_name = get_cloud_run_name() or ".".join(filter(None, (_get_program_name(), function_name)))
            task = Task(
                namespace=str(self._namespace or get_variable("OPENLINEAGE_NAMESPACE") or "python"),
                name=str(self._job_name or default_name),
                id=generate_task_id(),
                integration="PYTHON",
                type="TASK",
            )
            return run_registry.open_run(task, self._client, self._options)
        return TrackedRun()

    def __call__(self, function: _Function) -> _Function:
        """Track each call of `function`. The run of a coroutine or generator lasts until its body finishes."""
        function_name = getattr(function, "__name__", type(function).__name__)

        def track_function(*args: Any, **kwargs: Any) -> Any:
            with close_on_exit(self._open_run(function_name)):
                return function(*args, **kwargs)

        def track_generator(*args: Any, **kwargs: Any) -> Any:
            with close_on_exit(self._open_run(function_name)):
                return (yield from function(*args, **kwargs))

        async def track_coroutine(*args: Any, **kwargs: Any) -> Any:
            with close_on_exit(self._open_run(function_name)):
                return await function(*args, **kwargs)

        async def track_async_generator(*args: Any, **kwargs: Any) -> Any:
            with close_on_exit(self._open_run(function_name)):
                async with aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        wrappers = (
            (inspect.isgeneratorfunction, track_generator),
            (inspect.iscoroutinefunction, track_coroutine),
            (inspect.isasyncgenfunction, track_async_generator),
        )
        wrapper = next((wrapper for matches, wrapper in wrappers if matches(function)), track_function)
        return cast("_Function", functools.wraps(function)(wrapper))


def _get_program_name() -> str:
    """Return the name of the script or module that Python was started with."""
    module_spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    name = module_spec.name.removesuffix(".__main__") if module_spec else Path(sys.argv[0] if sys.argv else "").stem
    return name if name and not name.startswith("-") else "python"
