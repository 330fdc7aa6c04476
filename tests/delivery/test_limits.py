import copy
import itertools

import orjson
import pytest
from google.cloud.datacatalog_lineage_v1 import ProcessOpenLineageRunEventRequest
from hypothesis import given, settings
from hypothesis import strategies as st

from bq_lineage.delivery.destinations.google.wire import serialize_event, serialize_request
from tests.delivery.sample import deliver_events, make_event, make_facet, make_table
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.spec import validate_events


def deliver_and_get_received(events, fault=None):
    original_events = copy.deepcopy(events)
    with FakeLineage(fault) as server:
        report = deliver_events(events, server)
    assert (report.waiting, report.rejected) == (0, 0)
    assert events == original_events
    return validate_events(server.events)


def list_links(events):
    return sorted(
        (source["name"], target["name"])
        for event in events
        for source in event["inputs"]
        for target in event["outputs"]
    )


@pytest.mark.parametrize(
    ("namespace", "name", "expected"),
    [
        ("hive://meta:9083", "sales.orders", ("custom", "hive://meta:9083/sales.orders")),
        ("bigquery", "orders", ("custom", "bigquery:orders")),
        ("bigquery", "p.region-us.INFORMATION_SCHEMA.JOBS", ("custom", "bigquery:p.region-us.INFORMATION_SCHEMA.JOBS")),
        ("bigquery", "example.com:p.d.événement 1", None),
        ("bigquery", "p.d.events_*", None),
        ("gs://acme-in", "orders", None),
        ("custom", "anything", None),
    ],
)
def test_only_unsupported_dataset_names_move_to_custom_namespace(namespace, name, expected):
    source = {"namespace": namespace, "name": name}
    lineage = make_facet(fields={"id": {"inputFields": [source | {"field": "id"}]}})
    (sent,) = deliver_and_get_received(
        make_event(1, inputs=[source], outputs=[make_table("p.d.t", columnLineage=lineage)])
    )
    (column,) = sent["outputs"][0]["facets"]["columnLineage"]["fields"]["id"]["inputFields"]
    names = {(dataset["namespace"], dataset["name"]) for dataset in (sent["inputs"][0], column)}
    assert names == {expected or (namespace, name)}


def test_long_names_are_truncated_and_stay_distinct():
    inputs = [{"namespace": "gs://b", "name": "x" * 5000 + suffix} for suffix in "12"]
    job = {"namespace": "n", "name": "j", "facets": {"gcp_lineage": make_facet(displayName="a/b (c) " * 50)}}
    (sent,) = deliver_and_get_received(make_event(1, inputs=inputs, job=job))
    assert len({source["name"] for source in sent["inputs"]}) == 2
    assert sent["job"]["facets"]["gcp_lineage"]["displayName"].startswith("a_b _c_ ")


@pytest.mark.parametrize(
    ("input_count", "output_count", "expected_part_count"), [(1000, 1, 1), (2001, 1, 3), (400, 3, 2), (2, 1001, 4)]
)
def test_event_over_link_limit_is_split_without_losing_links(input_count, output_count, expected_part_count):
    wide_event = make_event(
        1,
        inputs=[make_table(f"p.in.t{index}") for index in range(input_count)],
        outputs=[make_table(f"p.out.t{index}") for index in range(output_count)],
        job={"namespace": "n", "name": "j", "facets": {"note": make_facet(text="kept")}},
        validate=False,
    )
    faults = iter([None, GrpcFault(store_event=True)])
    sent = deliver_and_get_received(wide_event, lambda call: next(faults, None))
    assert (len(sent), list_links(sent)) == (expected_part_count, list_links([wide_event]))
    assert all(part["job"] == wide_event["job"] for part in sent)


def test_only_oversized_and_too_deep_facets_are_dropped():
    deep = {}
    for _ in range(40):
        deep = {"in": deep}
    facets = {
        "huge": make_facet(text="x" * 5_100_000),
        "deep": make_facet(**deep),
        "large": make_facet(text="x" * 4_000_000),
    }
    (sent,) = deliver_and_get_received(make_event(1, job={"namespace": "n", "name": "j", "facets": facets}))
    assert list(sent["job"]["facets"]) == ["large"]
    assert list_links([sent]) == list_links([make_event(1)])


@pytest.mark.parametrize("wrap", [lambda inner: {"in": inner}, lambda inner: [inner]])
def test_facet_is_dropped_before_it_exceeds_protobuf_depth_limit(wrap):
    nested_values = list(itertools.accumulate(range(52), lambda inner, _: wrap(inner), initial=1))[26:]
    jobs = [
        {"namespace": "n", "name": "j", "facets": {"deep": make_facet(value=nested_value)}}
        for nested_value in nested_values
    ]
    with FakeLineage() as server:
        report = deliver_events(
            [make_event(number, job=job, validate=False) for number, job in enumerate(jobs)], server, timeout=5
        )
    assert report.sent == len(jobs)
    assert {len(sent["job"]["facets"]) for sent in server.events} == {0, 1}


def test_invalid_run_event_is_rejected_without_call():
    runless_event = make_event(1) | {"run": {}}
    with FakeLineage() as server:
        report = deliver_events(
            [runless_event, make_event(2, inputs=[{"name": 3}], validate=False), make_event(3)], server
        )
    assert (report.sent, report.rejected, len(server.calls)) == (1, 2, 1)
    assert "accepts only run events" in report.remedies[0]


JSON_SCALARS = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.just("é" * 20_000)
)
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
)


@settings(max_examples=25)
@given(st.dictionaries(st.text(), JSON_VALUES, min_size=1, max_size=4))
def test_serialized_request_equals_protobuf_struct_update(data):
    data = orjson.loads(orjson.dumps(data))
    expected = ProcessOpenLineageRunEventRequest.pb()(parent="p", request_id="i")
    expected.open_lineage.update(data)
    assert type(expected).FromString(serialize_request("p", serialize_event(data), "i")) == expected
