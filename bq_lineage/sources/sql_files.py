"""Read SQL script files as declared runs."""

import hashlib
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from bq_lineage.errors import InputFileError
from bq_lineage.model import Run, Task
from bq_lineage.sources.files import StrPath, expand_paths, get_display_name, get_modified_time, is_stream, read_text

SQL_SUFFIXES = (".sql", ".bqsql", ".sql.gz")
_MAX_FILE_CHARACTERS = 16 * 2**20


def read_sql_runs(
    paths: Iterable[StrPath],
    *,
    project: str | None,
    location: str | None,
    dataset: tuple[str, str] | None,
    event_time: datetime | None,
) -> list[Run]:
    """Return one declared run for each SQL file in `paths`.

    The default `dataset` is part of the run id, because it determines which tables the script names.
    """
    runs = []
    default_qualifier = ".".join(dataset) if dataset else project
    for path, job_name in _get_job_names(expand_paths(paths, SQL_SUFFIXES)).items():
        sql = read_text(path, _MAX_FILE_CHARACTERS)
        if path.endswith(".sqlx") or sql.lstrip()[:1] in ("{", "["):
            reason = "not plain SQL. For Dataform, use `bq-lineage dataform PROJECT_DIR`."
            raise InputFileError(get_display_name(path), reason)
        timestamp = event_time or get_modified_time(path)
        digest = hashlib.sha256(f"{default_qualifier}\n{timestamp.date()}\n{sql}".encode()).hexdigest()
        task = Task(namespace="sql", name=job_name, id=digest, integration="BIGQUERY", type="SCRIPT", file=job_name)
        runs.append(
            Run(
                status="COMPLETE",
                start_time=timestamp,
                end_time=timestamp,
                project=project,
                location=location,
                statements=(sql,),
                task=task,
                declared=True,
            )
        )
    return runs


def _get_job_names(paths: list[str]) -> dict[str, str]:
    """Map each of `paths` to a job name that is the same on every machine.

    The name is the path relative to its git checkout, or else to the working directory. Files outside both are named
    relative to their common parent directory.
    """
    job_names = {path: "stdin" if is_stream(path) else path for path in paths}
    external_files = {}
    for path in paths:
        if not (is_stream(path) or "://" in path):
            file = Path(os.path.abspath(path))
            root = next((directory for directory in file.parents if (directory / ".git").exists()), Path.cwd())
            if file.is_relative_to(root):
                job_names[path] = file.relative_to(root).as_posix()
            else:
                external_files[path] = file
    common_directory = os.path.commonpath([file.parent for file in external_files.values()] or [Path()])
    return job_names | {path: file.relative_to(common_directory).as_posix() for path, file in external_files.items()}
