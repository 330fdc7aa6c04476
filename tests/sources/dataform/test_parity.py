"""Compare our facets with those of the Dataform CLI's payload builder, for one execution graph and RunResult."""

import json
import subprocess

import pytest

from bq_lineage import LineagePayloadBuilder, read_dataform
from tests.fakes.dataform_cli import BUNDLE_LOADER, needs_dataform
from tests.fakes.dataform_files import FIXTURES
from tests.spec import validate_events

pytestmark = needs_dataform

# Calls the builder as the CLI's emitter does: when an action starts, and again when it ends.
DATAFORM_BUILDER_SCRIPT = """
const [loader, graphFile, resultFile] = process.argv.slice(1);
const { dataform, LineagePayloadBuilder } = require(loader).load();
const graph = dataform.ExecutionGraph.fromObject(require(graphFile));
const key = ({ database, schema, name }) => `${database}.${schema}.${name}`;
const { RUNNING, SKIPPED, DISABLED } = dataform.ActionResult.ExecutionStatus;
const builder = new LineagePayloadBuilder("shop");
const events = {};
for (const result of dataform.RunResult.fromObject(require(resultFile)).actions) {
  const action = graph.actions.find(({ target }) => key(target) === key(result.target));
  if (![SKIPPED, DISABLED].includes(result.status)) {
    events[key(action.target)] = [{ ...result, status: RUNNING }, result].map((state) =>
      builder.build(action, state, action.target.database, "us", "acme-billing"));
  }
}
console.log(JSON.stringify(events));
"""
GRAPH_PATH = FIXTURES / "execution.json"
RESULT_PATH = FIXTURES / "run-result.json"
OWNER_BY_FACET = {"externalQuery": "run", "jobType": "job", "gcp_bq_pipelines_job": "job", "gcp_lineage": "job"}
# Each is listed in docs/dataform.md.
DIFFERING_KEY_BY_FACET = {"gcp_bq_pipelines_job": "dataformCoreVersion", "gcp_lineage": "origin"}


@pytest.fixture(scope="module")
def expected_events():
    return json.loads(
        subprocess.run(
            ["node", "-e", DATAFORM_BUILDER_SCRIPT, BUNDLE_LOADER, GRAPH_PATH, RESULT_PATH],
            capture_output=True,
            check=True,
        ).stdout
    )


@pytest.fixture(scope="module")
def actual_events():
    builder = LineagePayloadBuilder(sql="verbatim")
    runs = read_dataform(GRAPH_PATH, results=RESULT_PATH, project="acme-billing")
    return {run.action.target.name: validate_events(builder.build(run))[:2] for run in runs if run.action}


def test_event_types_and_start_times_equal_dataform_builder(actual_events, expected_events):
    def summarize_events(events_by_action):
        return {
            name: [(event["eventType"], event["run"]["facets"]["nominalTime"]["nominalStartTime"]) for event in events]
            for name, events in events_by_action.items()
        }

    assert len(expected_events) == 24
    assert summarize_events(actual_events) == summarize_events(expected_events)


@pytest.mark.parametrize("facet", OWNER_BY_FACET)
def test_facet_equals_dataform_builder(actual_events, expected_events, facet):
    def extract_facets(events_by_action):
        ignored_keys = ("_producer", "_schemaURL", DIFFERING_KEY_BY_FACET.get(facet))
        return {
            (name, event["eventType"]): {key: value for key, value in facet_fields.items() if key not in ignored_keys}
            for name, events in events_by_action.items()
            for event in events
            if (facet_fields := event[OWNER_BY_FACET[facet]]["facets"].get(facet))
        }

    assert extract_facets(expected_events)
    assert extract_facets(actual_events) == extract_facets(expected_events)
