"""Mark a message so that Google also receives its column links.

The mark is part of the message body. It is therefore saved in the outbox, and `flush` needs no option to honor it.
"""

from bq_lineage.delivery.edges import has_column_edges, has_committed_work
from bq_lineage.delivery.message import STAGE_FINAL, STAGE_MASK, Message
from bq_lineage.model import Event

REQUEST_ID_MEMBER = "bqLineageColumnRequest"
"""The member that marks the body. Its value is the request id of the original message."""

_BODY_PREFIX = b'{"%b":"' % REQUEST_ID_MEMBER.encode()


def add_column_request(message: Message, event: Event) -> Message:
    """Return `message` with the mark if its `event` has column links, and otherwise unchanged."""
    if message.stage != STAGE_FINAL or not has_committed_work(event) or not has_column_edges(event):
        return message
    return message._replace(body=b'%b%b",%b' % (_BODY_PREFIX, message.request_id.encode(), message.body[1:]))


def has_column_request(message: Message) -> bool:
    return message.body.startswith(_BODY_PREFIX)


def remove_column_request(message: Message) -> Message:
    """Return the marked `message` without its mark."""
    return message._replace(body=b"{" + message.body.partition(b",")[2])


def derive_column_message(message: Message) -> Message:
    """Return the marked `message` under another hash, so that it is sent although its event has a receipt."""
    return message._replace(event_hash=message.event_hash ^ (2**64 - 1 - STAGE_MASK))
