"""Install each peer from its registry, into a separate environment that later runs reuse."""

import os
import subprocess
import sys
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bq-lineage-benchmarks"


def _install_once(name: str, packages: tuple[str, ...], *commands: list[str]) -> None:
    marker_file = CACHE_DIRECTORY / name / "installed"
    expected_contents = "\n".join(packages)
    if not marker_file.exists() or marker_file.read_text() != expected_contents:
        for command in commands:
            subprocess.run(command, check=True, stdout=sys.stderr)
        marker_file.write_text(expected_contents)


def install_python_packages(name: str, *requirements: str) -> Path:
    """Install `requirements` into the virtual environment `name`, and return the path of its interpreter."""
    interpreter = CACHE_DIRECTORY / name / "bin" / "python"
    create_command = [sys.executable, "-m", "venv", "--clear", str(CACHE_DIRECTORY / name)]
    _install_once(
        name, requirements, create_command, [str(interpreter), "-m", "pip", "install", "--quiet", *requirements]
    )
    return interpreter


def install_node_packages(name: str, *packages: str) -> Path:
    """Install the npm `packages` into the directory `name`, and return the path of its `node_modules`."""
    _install_once(name, packages, ["npm", "install", "--silent", "--prefix", str(CACHE_DIRECTORY / name), *packages])
    return CACHE_DIRECTORY / name / "node_modules"
