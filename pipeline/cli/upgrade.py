"""`eqdv upgrade`."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.tables.common.errors import Code, EqdvError

if TYPE_CHECKING:
    from eqdv.pipeline import UpgradeReport

_WARNINGS = """\
  - It cannot be undone.
  - Some engines don't read version 3. Check every one that uses this table.
  - Drain the writers first: one that is running may hold position delete files, which version 3 rejects.
  - Flink's upsert sink cannot commit to version 3 once any history has expired."""


def register(commands: Any) -> None:
    parser = arguments.add_command(commands, "upgrade", "move a table to format version 3, for deletion vectors", run)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"before you upgrade:\n{_WARNINGS}"


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import upgrade

    confirm = None if args.yes else _confirm
    return many.run_one(args, partial(upgrade, confirm=confirm, catalog=args.catalog), _describe)


def _describe(report: "UpgradeReport") -> Iterator[str]:
    if report.outcome == "committed":
        yield f"upgraded {_versions(report)}."
    else:
        yield f"nothing to do. It has format version {report.previous_format_version} already."


def _versions(report: "UpgradeReport") -> str:
    return f"from format version {report.previous_format_version} to {report.format_version}"


def _confirm(report: "UpgradeReport") -> bool:
    output.warn(f"This upgrades {output.printable(report.table)} {_versions(report)}.\n{_WARNINGS}")
    for warning in report.warnings:
        output.warn(f"  - {output.printable(warning)}")
    if sys.stdin is None or not sys.stdin.isatty():
        raise EqdvError(Code.USAGE, "The upgrade needs a confirmation, and there is no terminal to ask on. Add --yes.")
    return output.confirm("Upgrade it?")
