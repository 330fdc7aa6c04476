import pickle
from pathlib import Path

import pytest

from bq_lineage.cli.options import format_cli_error
from bq_lineage.errors import HIDDEN_VALUE, InputFileError, InvalidArgumentError


@pytest.mark.parametrize(
    ("parameter", "value", "expected_python", "expected_cli"),
    [
        ("batch_size", 0, "batch_size=0", "--batch 0"),
        ("event_time", "next week", "event_time='next week'", "--event-time 'next week'"),
        ("state", Path("a/b"), "state='a/b'", "--state a/b"),
        ("shard", (4, 4), "shard=(4, 4)", "--shard 4/4"),
        ("endpoints", HIDDEN_VALUE, "endpoints", "--endpoint"),
        ("BQ_LINEAGE_RATE", "fast", "BQ_LINEAGE_RATE='fast'", "BQ_LINEAGE_RATE='fast'"),
    ],
)
def test_invalid_argument_is_written_in_the_syntax_of_the_caller(parameter, value, expected_python, expected_cli):
    error = InvalidArgumentError(parameter, value, "must be valid")
    assert str(error) == f"{expected_python}: must be valid."
    assert format_cli_error(error) == f"{expected_cli}: must be valid."


@pytest.mark.parametrize(
    "error", [InvalidArgumentError("to", HIDDEN_VALUE, "must be a URL"), InputFileError("a.json", "invalid JSON.", 3)]
)
def test_error_can_be_pickled_for_a_worker_process(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
