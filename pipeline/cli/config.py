"""`eqdv config`."""

import argparse
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many
from eqdv.tables.catalogs.names import require_name_for_each_table
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.properties import SETTABLE, key_meant

if TYPE_CHECKING:
    from eqdv.pipeline.api.config import ConfigReport

# Matches KEY=VALUE. A table name with an equals sign does not match, since a quote comes before that sign.
_ASSIGNMENT = re.compile(r"""([^=`"]*)=(.*)""", re.DOTALL)


def register(commands: Any) -> None:
    parser = arguments.add_command(commands, "config", "show, check and change eqdv.* properties", run, table=False)
    parser.add_argument("words", nargs="+", metavar="TABLE", help="tables or patterns, then KEY=VALUE for each to set")
    parser.set_defaults(takes_more="words")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "keys, with or without their prefix:\n" + "\n".join(f"  {key}" for key in sorted(SETTABLE))


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import config

    args.tables, values = _split(args.words)
    for name, value in values.items():
        if many.is_many(args) and (key := key_meant(name)) in ("eqdv.mirror", "eqdv.changelog"):
            require_name_for_each_table(key.removeprefix("eqdv."), value)
    work = partial(config, values=values, **arguments.keywords(args))
    absent = EqdvError(Code.USAGE, f"No table has {' and '.join(args.unset)}.") if args.unset else None
    return many.run(args, work, _describe, with_disabled=True, if_none_applies=absent)


def _split(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, tables, values = list(words), list[str](), dict[str, str]()
    while rest:
        size = 3 if rest[1:2] == ["="] else 1  # The shell splits `after-age = 5m`.
        word, rest = "".join(rest[:size]), rest[size:]
        if match := _ASSIGNMENT.fullmatch(word):
            if values.setdefault(match[1], match[2]) != match[2]:
                raise EqdvError(Code.USAGE, f"{match[1]} is given twice. Keep one.")
        elif values or (tables and key_meant(word)):
            raise EqdvError(Code.USAGE, f"{word!r} is not KEY=VALUE. Put quotes round a value that has a space.")
        else:
            tables.append(word)
    if not tables:
        raise EqdvError(Code.USAGE, "No table is named. Write one first, with double quotes round a part that has =.")
    return tables, values


def _describe(report: "ConfigReport") -> Iterator[str]:
    if report.changes:
        yield "dry run, nothing written." if report.outcome == "dry-run" else "changed."
        for change in report.changes:
            was = "" if change.before is None else f" (was {change.before})"
            yield f"{change.key} is unset{was}" if change.after is None else f"{change.key}={change.after}{was}"
    elif report.outcome == "nothing-to-do":
        yield "nothing to change."
    else:
        yield f"{len(report.properties) or 'none'} set."
        yield from (f"{key}={value}" for key, value in report.properties.items())
        if report.own_properties:
            yield "Kept by eqdv:"
            yield from (f"  {key}={value}" for key, value in report.own_properties.items())
