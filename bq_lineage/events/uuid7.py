"""Convert run ids to UUIDv7, for catalogs that partition runs by the timestamp in their id.

Sources disagree about when a run started: job records differ by seconds, and a Dataform console log has only its file's
modification time. The timestamp is therefore rounded down, so that a run has the same id from each of them.
"""

import re
from datetime import UTC, datetime

from bq_lineage.model import Invocation, Parent

_HOUR_MILLISECONDS = 3_600_000
_DAY_MILLISECONDS = 24 * _HOUR_MILLISECONDS
_DAY_PRECISION_NAMESPACES = ("dataform", "sql", "datapipelab")
"""The job namespaces whose runs can be read from a file that has no timestamps."""
_HOSTED_INVOCATION_ID_PATTERN = re.compile(r"([0-9]{10})-")


def convert_to_uuid7(identity: Parent, start_time: datetime) -> Parent:
    """Return `identity` with a UUIDv7 that consists of the rounded `start_time` and the last 74 bits of its run id."""
    precision = _DAY_MILLISECONDS if identity.namespace in _DAY_PRECISION_NAMESPACES else _HOUR_MILLISECONDS
    timestamp = f"{max(int(start_time.timestamp() * 1000), 0) // precision * precision:012x}"
    return identity._replace(run_id=f"{timestamp[:8]}-{timestamp[8:]}-7{identity.run_id[15:]}")


def get_invocation_start_time(invocation: Invocation) -> datetime | None:
    """Return when `invocation` started. The jobs of a hosted invocation record only its id, which has that time."""
    if invocation.run_type == "hosted" and (match := _HOSTED_INVOCATION_ID_PATTERN.match(invocation.id or "")):
        return datetime.fromtimestamp(int(match[1]), UTC)
    return invocation.start_time
