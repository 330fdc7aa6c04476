"""The delivery counts and errors that `LineageEmitter` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of delivery so far. `built` counts each event once; the other counts, once for each destination."""

    built: int = 0
    """Events that were passed to `emit` and not filtered out."""
    sent: int = 0
    """Events that a server accepted, or that were written to a file or standard output."""
    already_sent: int = 0
    """Events that were skipped because they have a receipt or duplicate another event."""
    updated: int = 0
    """Final events that were sent again because their edges or job id changed. They are not counted in `sent`."""
    repeated: int = 0
    """Events of the runs that `repeat_interval` skipped."""
    waiting: int = 0
    """Events that are not yet delivered."""
    rejected: int = 0
    """Events that were rejected permanently, or could not be read from a corrupt outbox file."""
    saved: bool = True
    """Whether every undelivered event is in a state directory that outlives this process."""
    remedies: tuple[str, ...] = ()
    """Error messages, each with a suggested fix."""
    recover: str | None = None
    """The `bq-lineage flush` command line that sends the undelivered events, if they are saved."""
    recover_rejected: str | None = None
    """The `bq-lineage flush --rejected` command line that sends the rejected events again, if they are saved."""
