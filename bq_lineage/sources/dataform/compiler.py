"""Find the Dataform CLI, and compile a project directory with it."""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.console import strip_ansi_escapes
from bq_lineage.sources.dataform.document import MAX_GRAPH_BYTES
from bq_lineage.sources.files import StrPath, read_text

_MAX_CAUSE_LENGTH = 400


def build_dataform_command(subcommand: str, project_directory: StrPath) -> list[str]:
    """Return the command line for `subcommand`, using the CLI on the PATH or else the project's own copy."""
    absolute_directory = Path(project_directory).absolute()
    if not any((absolute_directory / name).is_file() for name in ("workflow_settings.yaml", "dataform.json")):
        raise LineageError(
            f"{project_directory}: not a Dataform project: it has no workflow_settings.yaml or dataform.json. "
            "Pass the project's root directory."
        )
    program = shutil.which("dataform") or shutil.which("dataform", path=absolute_directory / "node_modules" / ".bin")
    if program is None:
        raise LineageError(
            f"{project_directory}: the `dataform` command was not found. Run `npm install -g @dataform/cli`."
        )
    return [program, subcommand, str(absolute_directory)]


def read_cli_version(program: str) -> tuple[int, ...] | None:
    """Return the version in the package.json beside `program`, or None. `dataform --version` takes over a second."""
    try:
        package = json.loads(Path(program).resolve().with_name("package.json").read_bytes())
        return tuple(map(int, package["version"].split("."))) if package["name"] == "@dataform/cli" else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def build_start_error(project_directory: StrPath, error: OSError) -> LineageError:
    return LineageError(
        f"{project_directory}: `dataform` could not be started: {error.strerror}. Install @dataform/cli again."
    )


def compile_project(project_directory: StrPath, args: Sequence[str] = (), *, detached: bool = False) -> str:
    """Return the output of `dataform compile --json`. With `detached`, a Ctrl-C meant for a run does not stop it."""
    command = [*build_dataform_command("compile", project_directory), "--json", *args]
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Not a pipe: the CLI exits without waiting for one to drain, which truncates a large graph.
        output_path = Path(temporary_directory, "graph.json")
        try:
            with output_path.open("wb") as file:
                process = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE, start_new_session=detached
                )
        except OSError as error:
            raise build_start_error(project_directory, error) from None
        text = read_text(output_path, MAX_GRAPH_BYTES)
    # After compilation errors the CLI still prints a graph, which lists them.
    if process.returncode and '"compilationErrors"' not in text:
        stderr = strip_ansi_escapes(process.stderr.decode(errors="replace"))
        error_line = re.search(r"(?<=Dataform encountered an error: ).+", stderr) or re.search(r"\S.*", stderr)
        cause = error_line[0][:_MAX_CAUSE_LENGTH].rstrip(". ") if error_line else f"exit code {process.returncode}"
        raise LineageError(
            f"{project_directory}: `dataform compile` failed: {cause}. Run it in that directory for details."
        )
    return text
