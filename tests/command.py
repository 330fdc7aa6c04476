"""Run the command line in this process."""

from click.testing import CliRunner

from bq_lineage.cli import main


def run_cli(*args, input=None, env=None):
    """Run `bq-lineage` with `args` and return click's result. An unhandled exception fails the test."""
    runner = CliRunner()
    runner.mix_stderr = False  # for click 8.1, which Airflow 2 pins
    return runner.invoke(main, [str(arg) for arg in args], input=input, env=env, catch_exceptions=False)
