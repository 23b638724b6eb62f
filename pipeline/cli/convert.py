"""`eqdv convert`."""

import argparse
import threading
from contextlib import closing
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.pipeline.cli.liveness import Liveness
from eqdv.pipeline.cli.signals import stop_passes_on_signal

if TYPE_CHECKING:
    from eqdv.pipeline.api.runs import RunRequest


def register(commands: Any) -> None:
    summary = "convert tables' equality deletes to positions"
    arguments.add_beam_words(many.add_command(commands, "convert", summary, run))


def run(args: argparse.Namespace) -> int:
    is_many = many.is_many(args)
    request = many.run_request_of(args, streaming=False)
    return _run_in_workers(args, request) if is_many or args.every or args.table_timeout else _run_here(args, request)


def _run_here(args: argparse.Namespace, request: "RunRequest") -> int:
    from eqdv.pipeline.api.runs import run_passes
    from eqdv.pipeline.cli.printers import ProgressPrinter
    from eqdv.pipeline.cli.reports import Recorder, show_report

    with closing(Recorder(args)) as recorder:
        with output.progress_bar(f"Converting {args.table}") as on_progress:
            run_passes(request, printer := ProgressPrinter(on_progress), in_workers=False)
        (report,) = printer.reports
        recorder.record(report)
        return max(recorder.write(), show_report(report, args))


def _run_in_workers(args: argparse.Namespace, request: "RunRequest") -> int:
    from eqdv.pipeline.api.runs import run_passes
    from eqdv.pipeline.cli.printers import PassPrinter
    from eqdv.pipeline.cli.reports import Recorder

    liveness, stop = Liveness(request.options.stuck_after), threading.Event()
    with closing(Recorder(args, liveness.why_stuck if args.every else None)) as recorder:
        printer = PassPrinter(args, recorder, liveness)
        if not args.every:
            run_passes(request, printer, in_workers=True, verbose=args.verbose)
            return printer.status
        stop_passes_on_signal(stop)
        with output.with_timestamps(), liveness.showing(lambda: printer.state, recorder.write, args.every):
            run_passes(request, printer, in_workers=True, stop=stop, verbose=args.verbose)
    return output.DONE
