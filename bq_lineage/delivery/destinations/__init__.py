"""The destinations that events can be sent to."""
