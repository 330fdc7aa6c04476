"""The state directory: the outbox of undelivered events, and the receipts of accepted events."""
