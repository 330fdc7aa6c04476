"""Destinations for the `composite` and `transform` transports and for those in openlineage-python."""
