"""The run tags that select where a backend stores an event. A run that is sent to another tenant is not a duplicate."""

from hashlib import blake2b

from bq_lineage.delivery.message import Message, encode_json
from bq_lineage.json_utils import get_nested

_TENANT_TAG_KEYS = ("ibm_project_id", "ibm_space_id")


def hash_tenant_tags(message: Message) -> int | None:
    """Return a 64-bit hash of the tenant tags of `message`, or None if it has none."""
    if b'"ibm_' not in message.body:  # Searching the bytes is much faster than decoding them.
        return None
    tags = get_nested(message.decode_event(), "run", "facets", "tags", "tags")
    tenant_tags = sorted(
        (tag["key"], str(tag.get("value")))
        for tag in (tags if isinstance(tags, list) else ())
        if get_nested(tag, "key") in _TENANT_TAG_KEYS
    )
    return int.from_bytes(blake2b(encode_json(tenant_tags), digest_size=8).digest()) if tenant_tags else None
