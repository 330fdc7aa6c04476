"""Log the outcome of delivery from a `Report`."""

import logging

from bq_lineage.delivery.report import Report

log = logging.getLogger("bq_lineage")


def log_delivery_errors(report: Report) -> None:
    """Log each error message in `report`, and the number of rejected events."""
    for error_message in report.remedies:
        log.warning("%s", error_message)
    if report.rejected:
        log.error("%d lineage events were rejected.", report.rejected)


def log_pending_events(report: Report, recovery_hint: str, *, command_prefix: str = "") -> None:
    """Log how to send the undelivered and the rejected events in `report`, if there are any.

    If they are in a persistent outbox, the message has `command_prefix` and the `flush` command. Otherwise it ends
    with the sentence `recovery_hint`.
    """
    if report.recover_rejected:
        log.warning("Send the rejected lineage events again with: %s%s", command_prefix, report.recover_rejected)
    if report.waiting and report.saved:
        command = f"{command_prefix}{report.recover}"
        log.warning("%d lineage events are pending in the outbox. Send them with: %s", report.waiting, command)
    elif report.waiting:
        log.error("%d lineage events were not delivered and are not saved. %s", report.waiting, recovery_hint)


def log_dry_run(report: Report) -> None:
    """Log how many events a dry run built."""
    log.warning("Dry run: %d lineage events were built and none was sent.", report.built)
