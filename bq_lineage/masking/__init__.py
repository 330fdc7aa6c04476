"""Remove credentials and data values from SQL, error text, tags and stored events."""

from bq_lineage.masking.modes import mask_error, mask_sql, mask_tags
from bq_lineage.sql.literals import MASK

__all__ = ["MASK", "mask_error", "mask_sql", "mask_tags"]
