"""Run a command, check its exit code and return its output."""

from tests.command import run_cli


def get_stdout(*args, **options):
    """Return the standard output of a command that must succeed."""
    result = run_cli(*args, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def get_stdout_lines(*args, **options):
    return get_stdout(*args, **options).splitlines()


def get_usage_error(*args, **options):
    """Return the standard error of a command that must exit with code 2 and print no events."""
    result = run_cli(*args, **options)
    assert (result.exit_code, result.stdout) == (2, "")
    return result.stderr
