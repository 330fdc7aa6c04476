"""The `read_*` functions reject an invalid argument at the call, before iteration, and use its Python name."""

from datetime import timedelta

import pytest

from bq_lineage import read_dataform, read_jobs, read_sql, read_stored
from bq_lineage.errors import InvalidArgumentError, LineageError
from tests.work import FIXTURES

GRAPH = FIXTURES / "graph.json"
JOBS = FIXTURES / "jobs"
HOSTED_REPOSITORY = "projects/p/locations/us/repositories/shop"


@pytest.mark.parametrize(
    ("read_runs", "source", "arguments", "expected_prefix"),
    [
        (read_stored, JOBS, {"select": ["daily"]}, "select='daily': "),
        (read_stored, JOBS, {"exclude": ["pii"]}, "exclude='pii': "),
        (read_stored, JOBS, {"select": "daily"}, "select='daily': "),
        (read_jobs, [], {}, "since: is required"),
        (read_stored, JOBS, {"shard": (4, 4)}, "shard=(4, 4): "),
        (read_dataform, GRAPH, {"shard": (-1, 4)}, "shard=(-1, 4): "),
        (read_dataform, GRAPH, {"since": timedelta(days=1)}, "since: "),
        (read_dataform, HOSTED_REPOSITORY, {"results": "run.log"}, "results='run.log': "),
        (read_jobs, ["p:US.job"], {"shard": (0, 0)}, "shard=(0, 0): "),
        (read_sql, "-", {"shard": (2, 2)}, "shard=(2, 2): "),
        (read_sql, "-", {"dataset": "d"}, "dataset='d': "),
        (read_sql, "-", {"dataset": "p.d.t"}, "dataset='p.d.t': "),
    ],
)
def test_invalid_argument_raises_at_the_call(read_runs, source, arguments, expected_prefix):
    with pytest.raises(InvalidArgumentError) as raised:
        read_runs(source, **arguments)
    assert str(raised.value).startswith(expected_prefix)
    assert "--" not in raised.value.requirement.replace(str(source), "")


@pytest.mark.parametrize("parameter", ["graph", "schemas"])
def test_read_stored_raises_at_the_call_for_missing_file(parameter, tmp_path):
    with pytest.raises(LineageError, match=r"missing\.json"):
        read_stored(JOBS, **{parameter: tmp_path / "missing.json"})


@pytest.mark.parametrize("parameter", ["select", "exclude"])
def test_string_is_one_pattern(parameter):
    def list_targets(patterns):
        return [run.action.target for run in read_dataform(GRAPH, **{parameter: patterns}) if run.action]

    expected_targets = list_targets(["stg_*"])
    assert 0 < len(expected_targets) < len(list_targets([]))
    assert list_targets("stg_*") == list_targets(iter(["stg_*"])) == expected_targets
