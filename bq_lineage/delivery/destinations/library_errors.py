"""Capture and format the errors of openlineage-python and of users' plugin classes."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bq_lineage.delivery.destinations.errors import ConfigError
from bq_lineage.errors import LineageError
from bq_lineage.masking import mask_error
from bq_lineage.masking.credentials import contains_secret, mask_values

_MAX_MESSAGE_CHARACTERS = 300


class _ErrorCaptureHandler(logging.Handler):
    """Collects error messages for each thread.

    It is never removed from the logger: removing a handler while another thread logs can make that thread skip one.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread_state = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        errors = getattr(self.thread_state, "errors", None)
        if errors is not None:
            if record.levelno >= logging.ERROR:
                errors.append(record.getMessage())
        elif logging.lastResort and not logging.root.handlers and _LIBRARY_LOGGER.handlers == [self]:
            logging.lastResort.handle(record)  # the default behaviour of a logger that has no handler


_LIBRARY_LOGGER = logging.getLogger("openlineage")
_CAPTURE_HANDLER = _ErrorCaptureHandler()


@contextmanager
def capture_logged_errors() -> Iterator[list[str]]:
    """Yield a list that collects the errors that openlineage-python logs on this thread.

    The Kafka transport reports a lost event only by logging an error.
    """
    _LIBRARY_LOGGER.addHandler(_CAPTURE_HANDLER)
    outer_errors = getattr(_CAPTURE_HANDLER.thread_state, "errors", None)
    errors: list[str] = []
    _CAPTURE_HANDLER.thread_state.errors = errors
    try:
        yield errors
    finally:
        _CAPTURE_HANDLER.thread_state.errors = outer_errors


def format_library_error(error: BaseException | str, settings: Mapping[str, Any]) -> str:
    """Return the text of `error` on one line, with data values and the credentials in `settings` masked."""
    if isinstance(error, ModuleNotFoundError):
        return f"the Python module {error.name} is not installed"
    text = str(error.args[0] if isinstance(error, KeyError) and error.args else error) or type(error).__name__
    # Extract the message from KafkaError{code=...,str="..."}, which would otherwise be masked entirely.
    text = text.rpartition(',str="')[2].removesuffix('"}')
    masked_text = mask_error(mask_values(text, _iter_secret_values(settings)))
    return " ".join(masked_text.split())[:_MAX_MESSAGE_CHARACTERS].rstrip(".")


def _iter_secret_values(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _iter_secret_values(value)
        elif contains_secret(str(name)):
            yield str(value)


@contextmanager
def convert_setup_errors(config_source: str, component: str, settings: Mapping[str, Any]) -> Iterator[None]:
    """Raise `ConfigError` if creating `component` from `settings` fails. Third-party code can raise any exception."""
    try:
        with capture_logged_errors():
            yield
    except LineageError:
        raise
    except Exception as error:
        cause = format_library_error(error, settings)
        raise ConfigError(
            config_source, f"{component} cannot be created: {cause}. Correct its settings or install its package."
        ) from None
