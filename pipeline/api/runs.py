"""Turns the arguments of `convert` and `stream` into a run of the scheduler, for the functions and the CLI."""

import threading
from collections.abc import Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from eqdv.pipeline.beam_options import beam_options_of
from eqdv.pipeline.executors.local import BatchPipelines
from eqdv.pipeline.executors.processes import ProcessExecutor
from eqdv.pipeline.logs import configure_logging
from eqdv.pipeline.options import Options, Selection, checked, settings_of
from eqdv.tables.catalogs.names import require_name_for_each_table
from eqdv.tables.common.errors import Code, WrongArgument, cause
from eqdv.tables.patterns import check_syntax
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.events import Listener
from eqdv.transforms.scheduler.executor import Executor, InlineExecutor
from eqdv.transforms.scheduler.loop import Scheduler
from eqdv.transforms.scheduler.options import RunOptions
from eqdv.transforms.scheduler.routines import names_one_table


class RunRequest(NamedTuple):
    """The checked arguments of one call."""

    # Their names may be patterns.
    tables: Sequence[TableRef]
    settings: Settings
    options: RunOptions


def refs_of(selection: Selection) -> list[TableRef]:
    names, catalog, properties = selection
    return [TableRef(name, catalog, properties) for name in names]


def run_request(
    tables: Sequence[TableRef], table_options: Options, *, streaming: bool = False, beam_options: Any = (), **given: Any
) -> RunRequest:
    """Check the arguments. The `given` ones are fields of `RunOptions`, and None stands for the default."""
    check_syntax([table.name for table in tables])
    settings = settings_of(table_options)
    options = RunOptions(streaming=streaming, beam_options=beam_options_of(beam_options, settings), **checked(**given))
    if settings.through_snapshot is not None and (streaming or options.every or not names_one_table(tables)):
        message = "through_snapshot (--through-snapshot) is for one run of `convert` on one table."
        raise WrongArgument(Code.USAGE, f"{message} Name one table, without --every.")
    for name in ("mirror", "changelog"):
        if (template := getattr(settings, name)) and not names_one_table(tables):
            require_name_for_each_table(name, template)
    return RunRequest(tables, settings, options)


def run_passes(
    request: RunRequest,
    listener: Listener,
    *,
    in_workers: bool,
    stop: threading.Event | None = None,
    verbose: bool = False,
) -> None:
    """Convert the tables, in worker processes or on this thread. A table's failure is an event, and raises nothing.

    With `verbose`, the workers log to stderr.
    """
    if not request.tables:
        return
    runner = BatchPipelines(request.options)
    executor: Executor = InlineExecutor(runner)
    if in_workers:
        _check_picklable(request)
        executor = ProcessExecutor(runner, partial(configure_logging, verbose))
    Scheduler(*request, executor, listener, stop).run()


def _check_picklable(request: RunRequest) -> None:
    try:
        ForkingPickler.dumps(request)
    except Exception as error:
        message = f"The catalog's properties or the Beam options cannot reach a worker process: {cause(error)}."
        raise WrongArgument(Code.USAGE, f"{message} Use run(convert), which stays in this one.") from error
