"""Turns reports into Prometheus metrics, served over HTTP or written to a file. Also serves the health check."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server, write_to_textfile
from prometheus_client.metrics import MetricWrapperBase, disable_created_metrics

from eqdv.tables.common.clock import SYSTEM_CLOCK, Clock
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.transforms.report import METRICS, Action, Outcome, Report

LOOPBACK = "127.0.0.1"
HEALTH_PATH = "/healthz"
_CYCLE_BUCKETS = (0.25, 1, 5, 15, 60, 300, 1800)
_GAUGES = {
    "lag_seconds": "Age of the oldest waiting change. It keeps growing during a cycle, and while the table fails.",
    "tag_lag_seconds": "Age of the oldest change that the tag lacks.",
    "mirror_lag_seconds": "Age of the oldest change that the mirror lacks.",
    "changelog_lag_seconds": "Age of the oldest change that the changelog lacks.",
    "backlog_rows": "Deleted keys that waited, when the table was last polled.",
    "backlog_files": "Equality delete files left after the last poll or cycle.",
    "index_bytes": "Size of the primary-key index after the last cycle.",
    "metadata_bytes": "Size of the table's metadata file, without compression.",
    "metadata_limit_bytes": "The lower of --max-metadata-size and the catalog's limit. 0 if there is neither.",
    "snapshots": "Snapshots in the table's metadata file.",
    "paused": "1 while the table is paused.",
    "deferred": "1 while the conversion waits for the commit budget.",
    "failing": "1 from a failure until the next success.",
    "maintenance_failing": "1 from a failed compaction, expiry or changelog until that action next succeeds.",
    "last_success_timestamp_seconds": "When a poll or a cycle last ended well.",
}
_PUBLISHED_LAGS = ("tag_lag_seconds", "mirror_lag_seconds", "changelog_lag_seconds")
# These are unknown while a table cannot be polled. They are then absent, since an old value would look like a fact.
_POLLED_GAUGES = ("backlog_rows", "backlog_files", "deferred", "paused", "metadata_bytes", "snapshots")
# Each counter except `failures` adds up the report's field of that name.
_COUNTERS = {**METRICS, "failures": "Failed runs and cycles."}

# Says why a resident job is stuck, if it is.
Health = Callable[[], str | None]


class _Lag(NamedTuple):
    seconds: float
    # The monotonic time at which a poll or a cycle measured it.
    measured_at: float


class PrometheusMetrics:
    """A run's metrics. The constructor raises EqdvError if the port is taken or the file cannot be written."""

    def __init__(
        self,
        *,
        port: int | None = None,
        host: str | None = None,
        file: str | None = None,
        health: Health | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._gauges = {n: Gauge(f"eqdv_{n}", text, ["table"], registry=registry) for n, text in _GAUGES.items()}
        self._counters = {n: Counter(f"eqdv_{n}", text, ["table"], registry=registry) for n, text in _COUNTERS.items()}
        self._cycles = Histogram(
            "eqdv_cycle_seconds", "Time of a conversion.", ["table"], buckets=_CYCLE_BUCKETS, registry=registry
        )
        self._held = Gauge(
            "eqdv_snapshots_held", "Snapshots that are held past the retention.", ["table", "holder"], registry=registry
        )
        self._holders: dict[str, set[str]] = {}
        if health:
            Gauge("eqdv_healthy", "0 while the job is stuck.", registry=registry).set_function(lambda: not health())
            Gauge("eqdv_heartbeat_timestamp_seconds", "When the job gave these.", registry=registry).set_function(
                clock.time
            )
            Gauge("eqdv_start_timestamp_seconds", "When the job started.", registry=registry).set(clock.time())
        self._tables: set[str] = set()
        # By the gauge's name and the table.
        self._lags: dict[tuple[str, str], _Lag] = {}
        self._failing_actions = defaultdict[str, set[Action]](set)
        self._file, self._clock = file, clock
        # Each table's conflicts that were counted as they happened, and that a report will tell of again.
        self._early_conflicts = defaultdict[str, int](int)
        if file is not None:
            _check_writable(file)
        try:
            self._server = None if port is None else start_http_server(port, host or LOOPBACK, registry)[0]
        except OSError as error:
            raise EqdvError(
                Code.CONFIGURATION,
                f"Metrics cannot be served on {host or LOOPBACK}, port {port}: {cause(error)}. "
                "Choose another --metrics-port or --metrics-host.",
            ) from error
        if self._server and (app := self._server.get_app()):
            self._server.set_app(_with_health(app, health or (lambda: None)))

    def record(self, report: Report, *, is_poll: bool = False) -> None:
        """Update the table's metrics.

        A poll that finds work due does not clear `failing`, since the job may be waiting to retry a failed cycle.
        """
        self._tables.add(table := report.table)
        failed = report.error is not None
        # A stream reports compaction and expiry separately, and those reports say nothing of the backlog.
        if Action.CONVERT in report.actions:
            self._record_conversion(report, is_poll)
        if maintenance := set(report.actions) - {Action.CONVERT, Action.PUBLISH}:
            self._record_maintenance(report, maintenance)
        self._record_history(report)
        for name, counter in self._counters.items():
            amount = failed if name == "failures" else getattr(report, name)
            if name == "conflicts":
                amount -= self._take_early_conflicts(report)
            counter.labels(table).inc(0 if report.outcome == Outcome.DRY_RUN else amount)

    def count_conflict(self, table: str) -> None:
        """Counts a conflict at once, since a commit that loses every race reports only when it gives up."""
        self._tables.add(table)
        self._early_conflicts[table] += 1
        self._counters["conflicts"].labels(table).inc()

    def _take_early_conflicts(self, report: Report) -> int:
        """How many of the report's conflicts have been counted already."""
        taken = min(self._early_conflicts[report.table], report.conflicts)
        self._early_conflicts[report.table] -= taken
        if report.error:  # A commit that has given up does not report its conflicts.
            del self._early_conflicts[report.table]
        return taken

    def _record_maintenance(self, report: Report, actions: set[Action]) -> None:
        """A stream reports each action separately, and only the same action's success clears a failure."""
        failing = self._failing_actions[report.table]
        if Action.CONVERT in report.actions:  # The report of `convert` covers all that was due.
            failing.clear()
        (failing.update if report.error else failing.difference_update)(actions)
        self._gauges["maintenance_failing"].labels(report.table).set(bool(failing))

    def _record_conversion(self, report: Report, is_poll: bool) -> None:
        failed = report.error is not None
        gauges: dict[str, float] = {}
        if not (is_poll and report.leaves_work_due):
            gauges["failing"] = failed
            if not failed:
                gauges["last_success_timestamp_seconds"] = self._clock.time()
        has_seen_backlog = not failed or bool(report.lag_seconds) or report.snapshots is not None
        if has_seen_backlog:
            gauges["paused"] = report.outcome == Outcome.PAUSED
            gauges["deferred"] = bool(report.is_deferred)
            gauges["backlog_rows"] = report.backlog_rows
            gauges["backlog_files"] = report.equality_delete_files_remaining
        else:
            for name in _POLLED_GAUGES:
                self._remove(name, report.table)
            self._set_holders(report.table, {})
        for name in ("lag_seconds", *_PUBLISHED_LAGS):
            self._record_lag(name, report, getattr(report, name) if has_seen_backlog else None, is_poll)
        if report.has_run_cycle:
            gauges["index_bytes"] = report.index_bytes
            self._cycles.labels(report.table).observe(report.seconds)
        for name, value in gauges.items():
            self._gauges[name].labels(report.table).set(value)

    def _record_lag(self, name: str, report: Report, seconds: float | None, is_poll: bool) -> None:
        """`seconds` is None if the report has not measured this lag."""
        table, failed = report.table, report.error is not None
        if seconds is not None:
            self._lags[name, table] = _Lag(seconds, self._clock.monotonic())
            # No poll measures the lag during a cycle, or during the wait after a failure.
            self._show_lag(name, table, grows=seconds > 0 and (is_poll or failed))
        elif failed and (name, table) in self._lags:
            # Even if nothing waited at the last poll, a change may have been waiting ever since.
            self._show_lag(name, table, grows=True)
        elif is_poll and not report.leaves_work_due:  # The table no longer has a tag, a mirror or a changelog.
            self._remove(name, table)

    def _show_lag(self, name: str, table: str, *, grows: bool) -> None:
        clock, (seconds, measured_at) = self._clock, self._lags[name, table]
        gauge = self._gauges[name].labels(table)
        gauge.set_function(lambda: seconds + int(clock.monotonic() - measured_at) if grows else seconds)

    def _remove(self, name: str, table: str) -> None:
        self._lags.pop((name, table), None)
        _remove_series(self._gauges[name], table)

    def _record_history(self, report: Report) -> None:
        for name in ("metadata_bytes", "snapshots"):
            if (value := getattr(report, name)) is not None:
                self._gauges[name].labels(report.table).set(value)
        if report.history_held is not None:
            self._gauges["metadata_limit_bytes"].labels(report.table).set(report.metadata_limit_bytes or 0)
            self._set_holders(report.table, report.history_held)

    def _set_holders(self, table: str, held: Mapping[str, int]) -> None:
        for holder in self._holders.pop(table, set()) - held.keys():
            self._held.remove(table, holder)
        for holder, snapshots in held.items():
            self._held.labels(table, holder).set(snapshots)
            self._holders.setdefault(table, set()).add(holder)

    def keep_only(self, tables: Collection[str]) -> None:
        """Forget tables that have left the fleet, whose last lag would otherwise alert for ever."""
        for table in self._tables.difference(tables):
            self.forget(table)

    def forget(self, table: str) -> None:
        for name in self._gauges:
            self._remove(name, table)
        for metric in (*self._counters.values(), self._cycles):
            _remove_series(metric, table)
        self._set_holders(table, {})
        self._tables.discard(table)
        self._early_conflicts.pop(table, None)
        self._failing_actions.pop(table, None)

    def write(self) -> None:
        """Replace the file, if there is one, by a rename: a reader never sees half of it."""
        if self._file is not None:
            try:
                write_to_textfile(self._file, self._registry)
            except OSError as error:
                raise _unwritable(self._file, error) from error

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()


def _remove_series(metric: MetricWrapperBase, table: str) -> None:
    with suppress(KeyError):  # Older clients refuse to remove what is not there.
        metric.remove(table)


def _with_health(metrics: WSGIApplication, health: Health) -> WSGIApplication:
    def app(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"].rstrip("/") != HEALTH_PATH:
            return metrics(request, respond)
        problem = health()
        respond("503 Service Unavailable" if problem else "200 OK", [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{problem or 'ok'}\n".encode()]

    return app


def _check_writable(file: str) -> None:
    """Check that the file can be written, without touching it.

    Its last values should stand until there are new ones.
    """
    if os.path.exists(file) and not os.path.isfile(file):
        raise _unwritable(file, OSError("it is not a regular file"))
    try:
        tempfile.TemporaryFile(dir=os.path.dirname(file) or ".").close()
    except OSError as error:
        raise _unwritable(file, error) from error


def _unwritable(file: str, error: OSError) -> EqdvError:
    return EqdvError(
        Code.CONFIGURATION,
        f"Metrics cannot be written to {file}: {error.strerror or cause(error)}. "
        "Give --metrics-file a file in a folder that exists and can be written.",
    )
