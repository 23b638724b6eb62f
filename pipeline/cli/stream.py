"""`eqdv stream`."""

import argparse
import os
import threading
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.pipeline.cli.liveness import Liveness
from eqdv.pipeline.cli.signals import stopping_job_on_signal
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import plural, some_of

if TYPE_CHECKING:
    from eqdv.pipeline.api.stream import Stream, StreamSummary


def register(commands: Any) -> None:
    summary = "keep converting tables, each with a live index"
    arguments.add_beam_words(many.add_command(commands, "stream", summary, run))


@output.with_timestamps()
def run(args: argparse.Namespace) -> int:
    stream = None
    stop = threading.Event()
    # The imports take seconds, and a signal meanwhile should end the job cleanly too.
    with stopping_job_on_signal(stop, has_begun=lambda: stream is not None):
        from eqdv.pipeline import Stream
        from eqdv.pipeline.cli.printers import StreamPrinter
        from eqdv.pipeline.cli.reports import Recorder

        is_many = many.is_many(args)
        request = many.run_request_of(args, streaming=True)
        liveness = Liveness(request.options.stuck_after + request.options.poll_interval)

        def health() -> str | None:
            return liveness.why_stuck() or (why_workers_are_lost(stream.summary()) if stream else None)

        with closing(Recorder(args, health)) as recorder:
            stream = Stream(request, StreamPrinter(args, recorder, liveness), stop)
            with liveness.showing(partial(_state, stream), recorder.write, request.options.poll_interval):
                status = _wait(args, stream)
    if is_many and (state := _state(stream, "Stopped with")):
        output.warn(f"eqdv: {output.printable(state)}")
    if stream.summary().may_run_on:
        _leave_behind(stream, status)
    return status


def _wait(args: argparse.Namespace, stream: "Stream") -> int:
    try:
        stream.wait()
    except EqdvError as error:
        if error not in stream.summary().failures.values():
            raise
        # The error has been printed with its table's report.
        output.warn(f"eqdv: Stopped after {args.max_failures} failed cycles in a row.")
        return output.exit_status(error)
    return output.DONE


def _state(stream: "Stream", verb: str = "Watching") -> str | None:
    """A line that sums up the stream. None until the stream has reported on any table."""
    summary = stream.summary()
    if not (summary.tables or summary.failures):
        return None
    failures = [f"{name} ({error.code})" for name, error in summary.failures.items()]
    state = f"{verb} {plural(len(summary.tables), 'table')}, after {plural(summary.commits, 'commit')}."
    return f"{state} Failing: {some_of(failures)}." if failures else state


def why_workers_are_lost(summary: "StreamSummary") -> str | None:
    """A cluster's launcher still has a heartbeat when its workers have fallen silent."""
    errors = [summary.failures.get(table) for table in summary.tables] or list(summary.failures.values())
    lost = [error for error in errors if error and error.code == Code.RUNNER]
    return lost[0].message if lost and len(lost) == len(errors) else None


def _leave_behind(stream: "Stream", status: int) -> None:
    if not stream.is_local:
        output.warn("eqdv: The runner was asked to cancel the job. Check that it has: Flink may need `flink cancel`.")
        return
    output.warn("eqdv: Some work hangs, and is cut short. Every table is sound.")
    os._exit(status)  # A normal exit would wait for the threads that hang.
