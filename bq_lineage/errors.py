"""The exception types that are reported to users without a traceback."""

import os
from typing import Any

HIDDEN_VALUE: Any = Ellipsis
"""The `value` of an `InvalidArgumentError` whose actual value may contain a secret."""


class LineageError(Exception):
    """Invalid input or configuration. The message names the resource, the cause and the fix."""


class InvalidArgumentError(LineageError):
    """The `value` of `parameter` does not meet `requirement`.

    `parameter` is the name of a public Python keyword argument or of an environment variable. The CLI prints the
    corresponding option instead. `value` is printed, so the caller must first remove credentials from it.

    >>> print(InvalidArgumentError("batch_size", 0, "must be from 1 to 1000"))
    batch_size=0: must be from 1 to 1000.
    """

    def __init__(self, parameter: str, value: Any, requirement: str) -> None:
        super().__init__(parameter, value, requirement)
        self.parameter = parameter
        self.value = os.fspath(value) if isinstance(value, os.PathLike) else value
        self.requirement = requirement.removesuffix(".")

    def __str__(self) -> str:
        argument = self.parameter if self.value is HIDDEN_VALUE else f"{self.parameter}={self.value!r}"
        return f"{argument}: {self.requirement}."


class InputFileError(LineageError):
    """The input file `file_name` cannot be read, or cannot be read past `line_number`."""

    def __init__(self, file_name: str, reason: str, line_number: int | None = None) -> None:
        super().__init__(file_name, reason, line_number)
        self.file_name = file_name
        self.reason = reason
        self.line_number = line_number

    @property
    def position(self) -> str:
        """`FILE` or `FILE:LINE`."""
        return self.file_name if self.line_number is None else f"{self.file_name}:{self.line_number}"

    def __str__(self) -> str:
        return f"{self.position}: {self.reason}"


class OutputWriteError(LineageError):
    """Events cannot be written to a file or to standard output. The emitter also adds the message to its report."""


class UnroutableEventError(LineageError):
    """The destination requires a project or a location, and neither the event nor the arguments specify it."""


class MissingLocationError(UnroutableEventError):
    """An `UnroutableEventError` for an event that lacks at least the location."""
