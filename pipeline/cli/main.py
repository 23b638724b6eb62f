"""The entry point: parse the command line, run the command, and turn errors into sentences and exit statuses."""

import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from eqdv.pipeline.cli import (
    changes,
    check,
    compact,
    config,
    convert,
    demo,
    expire,
    history,
    index,
    output,
    pause,
    peek,
    staging,
    status,
    stream,
    upgrade,
    verify,
)
from eqdv.pipeline.cli.parser import CommandLineError, Parser
from eqdv.pipeline.logs import configure_logging
from eqdv.tables import eqdv_version
from eqdv.tables.common.errors import as_eqdv_error

# Each module has `register(commands)`, which adds its parsers and sets their `run`.
_MODULES = (
    *(convert, stream, compact, expire),
    *(status, history, verify, peek, changes, check),
    *(config, pause, index, staging, upgrade, demo),
)
_INTERRUPTED = 130
# Warnings about earlier kills and changed credentials are shown even without --verbose, which shows all logs.
_ALWAYS_SHOWN_LOGS = ("eqdv.crash_guard", "eqdv.credentials")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        print(f"eqdv {eqdv_version()}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="eqdv", description="Keep Iceberg change-data tables fast: convert deletes, compact and expire."
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    parser.add_argument("--verbose", "-v", action="store_true", help="show logs and tracebacks")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return output.finish(_run(argv))


def _run(argv: Sequence[str] | None) -> int:
    _collect_less()
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    try:
        args = _parse(words[:split], words[split + 1 :])
    except CommandLineError as error:
        return _refuse(error, as_json="--json" in words[:split])
    configure_logging(args.verbose)
    for name in _ALWAYS_SHOWN_LOGS:
        logging.getLogger(name).handlers = [] if args.verbose else [output.WarningHandler()]
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        from eqdv.tables.catalogs.configuration import read_configuration

        # If the configuration is damaged, importing PyIceberg's catalogs fails with no explanation.
        read_configuration()
        return int(args.run(args))
    except KeyboardInterrupt:
        output.warn("Interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:  # The reader of stdout has closed it, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return output.FAILED
    except Exception as error:
        return output.fail(as_eqdv_error(error), args, getattr(args, "table", None))


def _parse(words: list[str], rest: list[str]) -> argparse.Namespace:
    """`rest` is what follows `--`: Beam's options, or the command that `pause` runs."""
    args = build_parser().parse_args(words)
    args.rest = rest
    if rest and "check_rest" not in args:
        args.parser.error("this command takes nothing after --")
    if rest:
        args.check_rest(args.parser, rest)
    return args


def _refuse(error: CommandLineError, *, as_json: bool) -> int:
    if as_json:
        output.say_failure(error, table=None)
    output.warn(f"{error.parser.format_usage()}{error.parser.prog}: error: {output.printable(error.message)}")
    return output.USAGE


def _collect_less() -> None:
    """Run the garbage collector less often.

    A full collection walks all of Beam's modules, and those at start-up and exit took a quarter of a short run.
    """
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
