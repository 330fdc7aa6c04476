import threading
import time

import pytest

from tests.delivery.backends import assert_received_once_in_order, make_http_transport, send_events
from tests.delivery.sample import make_run_events
from tests.fakes.backend import FakeBackend


@pytest.mark.parametrize("slow_event_types", [(b"START", b"COMPLETE"), (b"COMPLETE",)])
def test_backend_that_stores_one_event_at_a_time_receives_no_duplicates(slow_event_types):
    def store_slowly(request):  # The fake holds its lock during this call.
        time.sleep(0.04 * any(event_type in request.body for event_type in slow_event_types))

    events = make_run_events(60)
    with FakeBackend(fault=store_slowly) as backend:
        report = send_events(events, config={"transport": make_http_transport(backend, timeout=2)})
    assert (report.sent, report.remedies) == (120, ())
    assert_received_once_in_order(backend, events)


def test_fast_backend_gets_full_concurrency_after_first_responses():
    barrier = threading.Barrier(100, timeout=10)

    class GatedBackend(FakeBackend):
        """Answers four requests, and the next hundred only when all of them have arrived."""

        request_numbers = iter(range(104))

        def handle_request(self, request):
            if next(self.request_numbers) >= 4:
                barrier.wait()
            return super().handle_request(request)

    events = make_run_events(104)[::2]
    with GatedBackend() as backend:
        assert send_events(events, config={"transport": make_http_transport(backend, timeout=600)}).sent == 104
    assert not barrier.broken
