import os
import time

import pytest

from tests.delivery.backends import send_events
from tests.delivery.sample import flush_outbox, list_state_files, make_event
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse

SECONDS_PER_DAY = 86_400


@pytest.fixture
def set_clock(monkeypatch):
    """Return a function that sets the wall clock to a number of days from now."""
    get_time, get_time_ns = time.time, time.time_ns

    def set_offset(day_count):
        monkeypatch.setattr(time, "time", lambda: get_time() + day_count * SECONDS_PER_DAY)
        monkeypatch.setattr(time, "time_ns", lambda: get_time_ns() + day_count * SECONDS_PER_DAY * 10**9)

    return set_offset


def reject_request(request):
    return FakeResponse(400)


@pytest.mark.parametrize("offset_days", [365, 3650, -365])
def test_runs_with_wrong_clock_delete_no_receipts_or_rejected_events(tmp_path, set_clock, offset_days):
    with FakeBackend(fault=reject_request) as backend:
        send_events(make_event(9), backend.url, state=tmp_path)
        backend.fault = None
        for number, day_count in enumerate([-150, 0, offset_days, offset_days, 0]):
            set_clock(day_count)
            report = send_events([make_event(index) for index in range(number + 1)], backend.url, state=tmp_path)
            assert (report.sent, report.already_sent) == (1, number)
            flush_outbox(tmp_path)
        assert flush_outbox(tmp_path, rejected=True).sent == 1


def test_batch_saved_under_future_clock_is_sent_by_next_run(tmp_path, set_clock):
    with FakeBackend(fault=lambda request: FakeResponse(401)) as backend:
        set_clock(365)
        send_events(make_event(0), backend.url, state=tmp_path)
        set_clock(0)
        backend.fault = None
        assert send_events(make_event(1), backend.url, state=tmp_path).sent == 2


def test_receipts_are_compacted_and_expire_after_200_days_of_use(tmp_path, set_clock):
    ages_in_days = [230, *range(199, 0, -8), *[0] * 20]
    with FakeBackend() as backend:
        for number, age_days in enumerate(ages_in_days):
            set_clock(-age_days)
            send_events(make_event(number), backend.url, state=tmp_path)
        assert len(list_state_files(tmp_path, "receipts")) <= 20
        report = send_events([make_event(number) for number in range(46)], backend.url, state=tmp_path)
    assert (report.sent, report.already_sent, backend.events[-1]) == (1, 45, make_event(0))


@pytest.mark.parametrize("is_flush", [False, True])
def test_rejected_events_expire_after_90_days_of_use(tmp_path, is_flush):
    with FakeBackend(fault=reject_request) as backend:
        files = []
        for number in range(5):
            send_events(make_event(number), backend.url, state=tmp_path)
            files += set(list_state_files(tmp_path, "rejected")) - set(files)
        for file, age_days in zip(files, [120, 91, 89, 60, 30], strict=True):
            os.utime(file, (time.time() - age_days * SECONDS_PER_DAY,) * 2)
        backend.fault = None
        flush_outbox(tmp_path) if is_flush else send_events(make_event(9), backend.url, state=tmp_path)
    assert list_state_files(tmp_path, "rejected") == sorted(files[2:])
