"""Calls one public function on each of many tables, in this process. One table's failure stops no other."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar
from uuid import uuid4

from eqdv.tables.common.errors import Code, EqdvError, Inapplicable, WrongArgument, as_eqdv_error
from eqdv.tables.common.text import plural
from eqdv.tables.common.threads import in_threads
from eqdv.tables.patterns import Fleet, Member
from eqdv.tables.settings import is_derived, is_enabled
from eqdv.tables.table import Table

R = TypeVar("R")
LEFT_OUT = "left-out"


@dataclass(frozen=True)
class TableResult(Generic[R]):
    """What came of one table, or of a pattern that could not be listed."""

    table: str
    outcome: str
    # A table that failed has a report too, if something was done or found.
    report: R | None = None
    error: EqdvError | None = None
    # Why the table was passed over.
    reason: str | None = None

    @classmethod
    def of(cls, table: str, report: Any, error: EqdvError | None) -> "TableResult[R]":
        return cls(table, "failed" if error else report.outcome, report and replace(report, table=table), error)

    @classmethod
    def left_out(cls, table: str) -> "TableResult[R]":
        reason = "Patterns leave it out: it is a mirror or a changelog, or not enabled by eqdv.enabled."
        return cls(table, LEFT_OUT, reason=reason)


def run_on_each(
    fleet: Fleet, work: Callable[[Any], R], *, opted_in: bool = False, with_disabled: bool = False, at_once: int = 1
) -> Iterator[TableResult[R]]:
    """Call `work` on each table, and yield the results in the fleet's order.

    `work` is a public function, which accepts a TableRef as its table. A wrong argument is raised at once, since it
    would be wrong for every table.
    """
    # The patterns' tables get one run id, so they share a connection to a catalog for as long as it is held here.
    # Named tables connect side by side, since nothing has shown yet that their catalog answers.
    run_id, connections = uuid4().hex, set[object]()

    def one(member: Member) -> TableResult[R]:
        ref = member.ref if member.is_named else replace(member.ref, run_id=run_id)
        try:
            table = ref.open()  # While this reference is held, `work` gets the same open table.
            if not member.is_named:
                connections.add(table.catalog_table.connection)
            if not is_taken(member, table, opted_in=opted_in, with_disabled=with_disabled):
                return TableResult.left_out(member.label)
            # A lone table gets its resolved name. Labels are made before any name is resolved, and only serve to tell
            # tables apart.
            return TableResult.of(member.label if len(fleet.members) > 1 else table.name, work(ref), None)
        except WrongArgument:
            raise
        except Exception as failure:
            if isinstance(failure, Inapplicable) and not member.is_named:
                return TableResult(member.label, failure.outcome, reason=failure.message)
            error = as_eqdv_error(failure)
            return TableResult.of(member.label, error.report, error)

    yield from (TableResult.of(pattern, None, error) for pattern, error in fleet.errors.items())
    yield from in_threads(one, fleet.members, at_once)


def is_taken(member: Member, table: Table, *, opted_in: bool = False, with_disabled: bool = False) -> bool:
    """Whether a run takes this table. A pattern takes no mirror or changelog, and heeds `eqdv.enabled` by default."""
    if member.is_named:
        return True
    # Loaded from the catalog itself, since a table that eqdv refuses to load can still opt out.
    metadata = table.catalog_table.load()
    if with_disabled and not opted_in:
        return not is_derived(metadata)
    return is_enabled(metadata, default=not opted_in)


def summary(outcomes: Mapping[str, str], failures: Mapping[str, Code]) -> str:
    """A line such as `4 tables: 2 committed, 1 paused, 1 failed: db.a (timeout).` Both mappings are by table name."""
    counts = Counter(outcome.replace("-", " ") for table, outcome in outcomes.items() if table not in failures)
    by_code = defaultdict(list)
    for table, code in sorted(failures.items()):
        by_code[code].append(table)
    parts = [f"{count:,} {outcome}" for outcome, count in counts.most_common()]
    if failures:
        named = "; ".join(f"{', '.join(tables)} ({code})" for code, tables in by_code.items())
        parts.append(f"{len(failures):,} failed: {named}")
    return f"{plural(len(outcomes.keys() | failures.keys()), 'table')}: {', '.join(parts)}."
