"""Decide when each event is sent: one thread for each route queues, rate-limits and retries its events."""
