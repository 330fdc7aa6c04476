"""Log formatters: tracebacks with masked exception text, and structured JSON for Cloud Logging."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

_SEVERITIES = ("DEBUG", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
"""Cloud Logging's severity for each multiple of 10 in Python's log levels."""


class MaskingFormatter(logging.Formatter):
    """Keeps a traceback's frames, which are source code, and masks the exception text, which can quote input."""

    def formatException(self, ei: Any) -> str:
        # Imported here because every command loads this module and few log a traceback.
        from bq_lineage.masking.exceptions import format_masked_exception

        _, error, error_traceback = ei
        frames = "".join(traceback.format_tb(error_traceback))
        return f"Traceback (most recent call last):\n{frames}{format_masked_exception(error)}" if error else ""


class JsonFormatter(MaskingFormatter):
    """Formats a record as one JSON line. Pass `extra={"fields": {...}}` to add fields that a log query can match."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            **getattr(record, "fields", {}),
            "severity": _SEVERITIES[min(record.levelno // 10, len(_SEVERITIES) - 1)],
            "message": super().format(record),
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "logger": record.name,
        }
        return json.dumps(entry, default=str)
