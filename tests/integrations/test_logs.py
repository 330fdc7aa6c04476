import json
import logging

import pytest

from bq_lineage.runtime.log_format import JsonFormatter


@pytest.mark.parametrize(
    ("level", "severity"),
    [(5, "DEBUG"), (20, "INFO"), (30, "WARNING"), (40, "ERROR"), (50, "CRITICAL"), (99, "CRITICAL")],
)
def test_record_is_one_json_line_with_severity(level, severity):
    record = logging.makeLogRecord(
        {
            "name": "bq_lineage",
            "levelno": level,
            "msg": 'sent %d\n"x"',
            "args": (3,),
            "created": 0,
            "fields": {"sent": 3},
        }
    )
    (line,) = JsonFormatter().format(record).splitlines()
    assert json.loads(line) == {
        "severity": severity,
        "message": 'sent 3\n"x"',
        "time": "1970-01-01T00:00:00+00:00",
        "logger": "bq_lineage",
        "sent": 3,
    }


def test_traceback_keeps_frames_and_masks_values():
    def read_row(name):
        raise ValueError(f"no row for {name}")

    customer = "Ann Lee"
    try:
        read_row(customer)
    except ValueError as error:
        record = logging.makeLogRecord({"levelno": logging.ERROR, "exc_info": (ValueError, error, error.__traceback__)})
    message = json.loads(JsonFormatter().format(record))["message"]
    assert "in read_row" in message
    assert message.endswith("ValueError: no row for ?")
