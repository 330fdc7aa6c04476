"""The errors that are raised when a destination is created from invalid settings."""

from bq_lineage.errors import LineageError


class ConfigError(LineageError):
    """The OpenLineage config is invalid. `source` names its file or variables, and `reason` contains no secret."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(source, reason)
        self.source = source
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


class InvalidUrlError(LineageError):
    """A backend URL is invalid. The message omits the URL, which may contain a password."""
