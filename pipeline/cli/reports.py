"""Prints a conversion's report as text or JSON, and records it as metrics."""

import argparse
import threading
from collections.abc import Callable, Collection

from eqdv.pipeline.cli import output
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import plural
from eqdv.transforms.report import Action, Outcome, Report


def show_report(report: Report, args: argparse.Namespace, *, one_line: bool = False, name_errors: bool = False) -> int:
    """Print a report, and return its exit status."""
    show_warnings(report, args, name_table=name_errors)
    if args.json:
        output.say_json(report.to_json())
    elif report.error is None:
        output.say((" " if one_line else "\n  ").join(map(output.printable, describe(report))))
    if report.error is not None:
        named = EqdvError(report.error.code, f"{report.table}: {report.error.message}")
        output.warn_of(named if name_errors else report.error, verbose=args.verbose and not name_errors)
    return output.exit_status(report.error)


def show_warnings(report: Report, args: argparse.Namespace, *, name_table: bool = False) -> None:
    """Print each warning only once, or a resident job's log would be little else."""
    told: set[tuple[str, str]] = vars(args).setdefault("told", set())
    for warning in report.warnings:
        if (report.table, warning) not in told:
            told.add((report.table, warning))
            output.warn(output.printable(f"eqdv: {report.table}: {warning}" if name_table else f"eqdv: {warning}"))


class Recorder:
    """Records reports in the metrics that the flags ask for. Without such flags, it does nothing."""

    def __init__(self, args: argparse.Namespace, health: Callable[[], str | None] | None = None) -> None:
        self._metrics = None
        self._is_unwritable = False
        self._writing = threading.Lock()
        if args.metrics_host is not None and args.metrics_port is None:
            raise EqdvError(Code.USAGE, "--metrics-host serves nothing by itself. Add --metrics-port.")
        if args.metrics_port is not None or args.metrics_file is not None:
            from eqdv.pipeline.metrics import PrometheusMetrics

            self._metrics = PrometheusMetrics(
                port=args.metrics_port, host=args.metrics_host, file=args.metrics_file, health=health
            )

    def record(self, report: Report, *, is_poll: bool = False) -> None:
        if self._metrics is not None:
            self._metrics.record(report, is_poll=is_poll)

    def count_conflict(self, table: str) -> None:
        if self._metrics is not None:
            self._metrics.count_conflict(table)

    def keep_only(self, tables: Collection[str]) -> None:
        if self._metrics is not None:
            self._metrics.keep_only(tables)

    def forget(self, table: str) -> None:
        if self._metrics is not None:
            self._metrics.forget(table)

    def write(self) -> int:
        """Write the metrics file, and return an exit status. A failure is printed once, and stops no conversion."""
        with self._writing:
            try:
                if self._metrics is not None:
                    self._metrics.write()
                self._is_unwritable = False
            except EqdvError as error:
                if not self._is_unwritable:
                    output.warn_of(error, verbose=False)
                self._is_unwritable = True
            return output.FAILED if self._is_unwritable else output.DONE

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()


def describe(report: Report) -> list[str]:
    reason = [report.reason] if report.reason else []
    if report.outcome not in (Outcome.COMMITTED, Outcome.DRY_RUN):
        return [f"{report.table}: {report.outcome.replace('-', ' ')}.", *reason]
    done = report.outcome == Outcome.COMMITTED
    headline = f"committed snapshot {report.snapshot_id}" if report.snapshot_id else "committed"
    duration = f" in {report.seconds:.2f} s" if report.seconds else ""  # What a poll commits is not timed.
    lines = [f"{report.table}: {headline if done else 'dry run, nothing written,'}{duration}."]
    if report.is_deferred:
        lines.append("The conversion waits for the commit budget.")
    elif report.has_run_cycle:
        lines += _conversion(report, done)
    if Action.PUBLISH in report.actions:
        lines.append("Published the head." if report.snapshot_id else "Updated the mirror or eqdv's own refs.")
    if report.events_logged:
        lines.append(f"Appended {plural(report.events_logged, 'event')} to the changelog.")
    elif Action.CHANGELOG in report.actions:
        lines.append("Updated the changelog, with no new events.")
    if report.data_files_compacted:
        lines.append(
            f"{'Compacted' if done else 'Would compact'} {plural(report.data_files_compacted, 'data file')} into "
            f"{report.data_files_written:,} ({output.size(report.bytes_written)}), "
            f"less {plural(report.rows_dropped, 'dead row')}."
        )
    if report.manifests_merged:
        lines.append(f"{'Merged' if done else 'Would merge'} {plural(report.manifests_merged, 'manifest')}.")
    if Action.EXPIRE in report.actions:
        lines.append(
            f"{'Expired' if done else 'Would expire'} {plural(report.snapshots_expired, 'snapshot')}, "
            f"with {output.size(report.bytes_deleted)} of files."
        )
    return lines + reason


def _conversion(report: Report, done: bool) -> list[str]:
    promoted = f"{'Promoted' if done else 'Would promote'} {plural(report.data_files_promoted, 'data file')}."
    return [
        *([promoted] if report.data_files_promoted else []),
        f"{'Replaced' if done else 'Would replace'} "
        f"{plural(report.equality_delete_files_removed, 'equality delete file')} "
        f"with {plural(report.rows_deleted, 'position')} in {plural(report.delete_files_written, 'file')}; "
        f"{report.equality_delete_files_remaining:,} left.",
        f"Read the keys of {plural(report.data_files_read, 'data file')} ({output.size(report.bytes_read)}), "
        f"and skipped {report.data_files_skipped:,}.",
    ]
