"""Runs a command on several tables. Each table's result is printed as it comes, and a summary follows."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from eqdv.pipeline.cli import arguments, output
from eqdv.tables.common.errors import Code, EqdvError

if TYPE_CHECKING:
    from eqdv.pipeline.api.runs import RunRequest
    from eqdv.pipeline.fleet import TableResult


class _Report(Protocol):
    def to_json(self) -> dict[str, Any]: ...


R = TypeVar("R", bound=_Report)
# A function that gives a report's lines. The first line is printed after the table's name.
Describe = Callable[[R], Iterable[str]]

# Exit statuses, the worst first. A table that could not be inspected may be worse off than one that lags.
_STATUSES = (output.UNKNOWN, output.FAILED, output.USAGE, output.LAGGING, output.DONE)


class Summary:
    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.failures: dict[str, Code] = {}
        self.status = output.DONE

    def add(self, table: str, outcome: str, error: EqdvError | None) -> None:
        self.outcomes[table] = outcome
        if error:
            self.failures[table] = error.code
        status = output.LAGGING if outcome == "lagging" else output.exit_status(error)
        self.status = min(self.status, status, key=_STATUSES.index)

    def say(self) -> None:
        """Print the summary on stderr, beside the errors. A single table needs none."""
        from eqdv.pipeline.fleet import LEFT_OUT, summary

        if len(self.outcomes) > 1 or LEFT_OUT in self.outcomes.values():
            hint = " Patterns leave out mirrors and changelogs, and go by the property eqdv.enabled."
            line = summary(self.outcomes, self.failures) + hint * (LEFT_OUT in self.outcomes.values())
            output.warn(f"eqdv: {output.printable(line)}")


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    parser = arguments.add_command(commands, name, summary, run, table=False)
    parser.add_argument("tables", nargs="+", metavar="TABLE", help="[CATALOG.]NAMESPACE.TABLE, or a pattern: 'cdc.*'")
    return parser


def is_many(args: argparse.Namespace) -> bool:
    """Whether the command has several tables or a pattern.

    Otherwise this sets `args.table`, so that an error which ends the command can name the table.
    """
    from eqdv.tables.patterns import check_syntax, is_pattern

    has_many = len(args.tables) > 1 or is_pattern(args.tables[0])
    args.table = None if has_many else args.tables[0]
    check_syntax(args.tables)
    return has_many


def run_request_of(args: argparse.Namespace, *, streaming: bool) -> "RunRequest":
    """The flags of `convert` or `stream`, checked as the public functions' arguments are."""
    from eqdv.pipeline.api.runs import refs_of, run_request
    from eqdv.pipeline.options import Options, selection_of

    given = arguments.keywords(args, without=("catalog", "metrics_port", "metrics_host", "metrics_file"))
    table_options: Any = {name: given.pop(name) for name in list(given) if name in Options.__annotations__}
    tables = refs_of(selection_of(args.tables, args.catalog, None))
    return run_request(tables, table_options, streaming=streaming, beam_options=args.rest, **given)


def run(
    args: argparse.Namespace,
    work: Callable[[Any], R],
    describe: Describe[R],
    *,
    activity: str | None = None,
    with_disabled: bool = False,
    if_none_applies: EqdvError | None = None,
) -> int:
    """Run the command, and return its exit status. `work` is a public function that lacks only its table.

    With an `activity`, such as "Compacting", a terminal shows each table's progress.
    """
    from eqdv.pipeline.fleet import run_on_each
    from eqdv.tables.patterns import gather

    if activity:
        work = partial(_with_progress, activity, work)
    if not is_many(args):
        return run_one(args, work, describe)
    fleet, summary, has_applied = gather(args.tables, args.catalog), Summary(), False
    for result in run_on_each(fleet, work, opted_in=getattr(args, "opted_in", False), with_disabled=with_disabled):
        show(args, result, describe, name_table=True)
        summary.add(result.table, result.outcome, result.error)
        has_applied |= result.reason is None
    summary.say()
    if if_none_applies and not has_applied:
        raise if_none_applies
    return summary.status


def _with_progress(activity: str, work: Callable[[Any], R], table: Any) -> R:
    with output.progress_bar(f"{activity} {table if isinstance(table, str) else table.name}"):
        return work(table)


def run_one(args: argparse.Namespace, work: Callable[[Any], R], describe: Describe[R]) -> int:
    from eqdv.pipeline.fleet import TableResult

    try:
        report, error = work(args.table), None
    except EqdvError as failure:
        if failure.report is None:
            raise
        report, error = failure.report, failure
    show(args, TableResult[R].of(vars(report)["table"], report, error), describe, name_table=False)
    return output.exit_status(error)


def show(args: argparse.Namespace, result: "TableResult[R]", describe: Describe[R] | None, *, name_table: bool) -> None:
    """Print one table's result. Without `describe` or `--json`, only its warnings and its error are printed."""
    from eqdv.pipeline.fleet import LEFT_OUT

    if result.outcome == LEFT_OUT:
        return
    if args.json and result.report:
        output.say_json(result.report.to_json())
    elif args.json and result.error:
        output.say_failure(result.error, result.table)
    elif args.json:
        output.say_json({"table": result.table, "outcome": result.outcome, "reason": result.reason})
    elif result.reason:
        output.say(output.printable(f"{result.table}: skipped. {result.reason}"))
    elif describe and result.report and (lines := list(describe(result.report))):
        text = "\n".join(map(output.printable, [lines[0], *(line and f"  {line}" for line in lines[1:])]))
        output.say(f"{output.printable(result.table)}: {text}")
    about = f"{result.table}: " if name_table else ""
    for warning in getattr(result.report, "warnings", ()):
        output.warn(output.printable(f"eqdv: {about}{warning}"))
    if result.error:
        output.warn_of(result.error, verbose=args.verbose, about=about)
