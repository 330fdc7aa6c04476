import errno
import os

import pytest

from bq_lineage import track
from bq_lineage.model import Dataset
from tests.integrations.reported import ReportedEvents, get_error_message

OVERDUE_TEMPLATE = "invoice of {} is overdue"
PASSPHRASE = "purple horse staple"


class UnpaidError(Exception):
    def __str__(self):
        return f"{self.args[0]} owes rent"


@pytest.fixture
def events_path(tmp_path):
    return tmp_path / "events.jsonl"


def raise_constant_message():
    raise ValueError("Kaput")


def raise_formatted_message():
    name = "Ann Lee"
    raise ValueError(f"bad shipment for {name}")


def raise_message_from_variable(name="ann"):
    message = f"{name} lacks consent"
    raise RuntimeError(message)


def raise_message_from_template():
    raise ValueError(OVERDUE_TEMPLATE.format("Ann"))


def raise_message_with_passphrase():
    raise ValueError(f"refused {PASSPHRASE}")


def raise_custom_exception():
    raise UnpaidError("".join(["A", "nn"]))


def raise_chained_exception():
    try:
        raise_formatted_message()
    except ValueError as cause:
        raise RuntimeError(f"nightly crashed ({cause})") from cause


def raise_os_error():
    raise OSError(errno.ECHILD, os.strerror(errno.ECHILD), "/home/ann/x.csv")


@pytest.mark.parametrize(
    ("raise_error", "message"),
    [
        (raise_constant_message, "ValueError: Kaput"),
        (raise_formatted_message, "ValueError: bad shipment for ?"),
        (raise_message_from_variable, "RuntimeError: ? lacks consent"),
        (raise_message_from_template, "ValueError: invoice of ? is overdue"),
        (raise_message_with_passphrase, "ValueError: refused ?"),
        (raise_custom_exception, "UnpaidError: ? owes rent"),
        (raise_chained_exception, "RuntimeError: nightly crashed (bad shipment for ?)"),
        (raise_os_error, f"ChildProcessError: [Errno {errno.ECHILD}] {os.strerror(errno.ECHILD)}: '?'"),
        (lambda: None.upper(), "AttributeError: 'NoneType' object has no attribute 'upper'"),
        (lambda: getattr(None, "".join("ann")), "AttributeError: 'NoneType' object has no attribute '?'"),
        (
            lambda: raise_os_error(**dict.fromkeys(["ann"])),
            "TypeError: raise_os_error() got an unexpected keyword argument '?'",
        ),
        (lambda: {}["Ann"], "KeyError: '?'"),
    ],
)
def test_exception_message_keeps_source_text_and_masks_values(events_path, raise_error, message):
    with pytest.raises(Exception, match=r"."), track(to=events_path):
        raise_error()
    assert [get_error_message(event) for event in ReportedEvents(events_path).final_events] == [message]


def test_verbatim_mode_does_not_mask_errors_facets_or_tags(events_path):
    with pytest.raises(ValueError, match="Ann"), track(to=events_path, sql="verbatim", tags={"token": "a"}) as run:
        run.facet("acme", password="b")
        raise_formatted_message()
    (final_event,) = ReportedEvents(events_path).final_events
    facets = final_event["run"]["facets"]
    assert (facets["tags"]["tags"][0]["value"], facets["acme"]["password"]) == ("a", "b")
    assert get_error_message(final_event) == "ValueError: bad shipment for Ann Lee"


def test_only_credentials_are_masked_in_facets_and_tags(events_path):
    tags = {"owner": "data@example.com", "api_key": "HUSH", "source": "https://a:HUSH@example.com/x"}
    with track(to=events_path, tags=tags) as run:
        run.facet("acme", rows=12345, db={"password": "HUSH", "url": "mysql://a:HUSH@db/x"}, sql="SELECT 'HUSH'")
    facets = ReportedEvents(events_path).final_events[0]["run"]["facets"]
    assert "HUSH" not in events_path.read_text()
    assert (facets["acme"]["rows"], facets["acme"]["db"]["url"]) == (12345, "mysql://db/x")
    assert facets["tags"]["tags"][0]["value"] == "data@example.com"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("jdbc:postgresql://app:HUSH@db:5432/shop?password=HUSH", ("postgresql://db:5432", "shop")),
        ("postgres://app:HU/SH#1?@db/shop", ("postgres://db", "shop")),
        ("sqlserver://db:1433;user=app;password=HUSH", ("sqlserver://db:1433", "/")),
        ("https://example.com/feed#access_token=HUSH", ("https://example.com", "feed")),
        ("https://hooks.slack.com/services/T0/B0/HUSH", ("https://hooks.slack.com", "/")),
        (Dataset("mysql://app:HUSH@db:3306", "shop.orders"), ("mysql://db:3306", "shop.orders")),
        ("abfss://raw@acme.dfs.core.windows.net/a", ("abfss://raw@acme.dfs.core.windows.net", "a")),
        ("sftp://host:22/in/a@b.csv", ("sftp://host:22", "in/a@b.csv")),
    ],
)
def test_credentials_are_stripped_from_declared_dataset(events_path, argument, expected):
    with track(to=events_path) as run:
        run.reads(argument)
    assert [(item["namespace"], item["name"]) for item in ReportedEvents(events_path).final_events[0]["inputs"]] == [
        expected
    ]
