"""Runs over many tables."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack

from eqdv.pipeline.api.calls import bind, public
from eqdv.pipeline.api.config import config
from eqdv.pipeline.api.pause import pause, pause_for, resume
from eqdv.pipeline.api.runs import refs_of, run_passes, run_request
from eqdv.pipeline.fleet import TableResult, run_on_each, summary
from eqdv.pipeline.options import (
    CatalogLike,
    Duration,
    Options,
    Properties,
    TableLike,
    checked_value,
    selection_of,
)
from eqdv.tables.catalogs.names import require_name_for_each_table
from eqdv.tables.common.errors import Code, EqdvError, WrongArgument
from eqdv.tables.patterns import check_syntax, gather, is_pattern
from eqdv.tables.properties import key_meant
from eqdv.transforms.report import Report
from eqdv.transforms.scheduler.events import Event, Reported, TableLeftOut

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Results(Generic[R]):
    """What a run over many tables did.

    Each table is in one of the three mappings, by its name, and a pattern that could not be listed is among the
    `failures`.
    """

    reports: dict[str, R] = field(default_factory=dict)
    failures: dict[str, EqdvError] = field(default_factory=dict)
    # The tables that a pattern matched and the run passed over, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)

    def raise_failures(self) -> None:
        """If any table has failed, raise an EqdvError that names them all.

        The error is retryable if every failure is.
        """
        if errors := sorted(self.failures.items(), key=lambda item: item[1].retryable):
            outcomes = {name: vars(report).get("outcome", "done") for name, report in self.reports.items()}
            codes = {name: error.code for name, error in errors}
            line = summary(outcomes | dict.fromkeys(self.skipped, "skipped"), codes)
            error = EqdvError(errors[0][1].code, f"{line} {errors[0][0]}: {errors[0][1]}")
            error.report = self
            raise error from errors[0][1]


class Tables:
    """A set of tables, given as names, patterns or PyIceberg tables. The patterns are listed anew for each run."""

    @public
    def __init__(
        self,
        tables: TableLike | Iterable[TableLike],
        *,
        opted_in: bool = False,
        catalog: CatalogLike = None,
        catalog_properties: Properties = None,
    ) -> None:
        self._selection = selection_of(tables, catalog, catalog_properties)
        self._opted_in = checked_value("opted_in", opted_in)
        check_syntax(self._selection.patterns)

    @public
    def run(self, function: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs) -> Results[R]:
        """Call one of eqdv's functions on each table in turn, in this process. One table's failure stops no other."""
        chosen: object = function
        is_ours = inspect.isfunction(chosen) and chosen.__module__.startswith("eqdv.")
        if not is_ours or "table" not in inspect.signature(function).parameters:
            hint = (
                "`pause` takes patterns itself" if chosen is pause else "pass one such as `status`, without calling it"
            )
            raise WrongArgument(Code.USAGE, f"run takes one of eqdv's functions for one table: {hint}.")
        given = bind(inspect.signature(function), function.__name__, ("", *args), kwargs)
        if kwargs.keys() & {"catalog", "catalog_properties"}:
            raise WrongArgument(Code.USAGE, "Give the catalog and its properties to Tables, and not to run.")
        self._check_shared(given.get("values") or kwargs)
        return _results(
            run_on_each(
                gather(*self._selection),
                lambda ref: function(ref, *args, **kwargs),
                opted_in=self._opted_in,
                with_disabled=chosen in (config, pause_for, resume),
            )
        )

    @public
    def convert(
        self,
        *,
        jobs: int = 1,
        table_timeout: Duration | None = None,
        until_clean: bool = False,
        shards: int | None = None,
        beam_options: "Sequence[str] | PipelineOptions" = (),
        **options: Unpack[Options],
    ) -> Results[Report]:
        """Convert in worker processes, the oldest backlog first. A table that hangs or crashes stops no other."""
        request = run_request(
            refs_of(self._selection),
            options,
            jobs=jobs,
            table_timeout=table_timeout,
            until_clean=until_clean,
            shards=shards,
            beam_options=beam_options,
            opted_in=self._opted_in,
        )
        table_results: list[TableResult[Report]] = []

        def note(event: Event) -> None:
            if isinstance(event, Reported):
                table_results.append(TableResult.of(event.report.table, event.report, event.report.error))
            elif isinstance(event, TableLeftOut):
                table_results.append(TableResult.left_out(event.table))

        run_passes(request, note, in_workers=True)
        return _results(table_results)

    def _check_shared(self, given: object) -> None:
        patterns = self._selection.patterns
        if isinstance(given, Mapping) and (len(patterns) > 1 or any(map(is_pattern, patterns))):
            for name, value in given.items():
                if value and name == "through_snapshot":
                    raise WrongArgument(Code.USAGE, f"{name} is for one table, and these are many.")
                if value and (key := key_meant(str(name))) in ("eqdv.mirror", "eqdv.changelog"):
                    require_name_for_each_table(key.removeprefix("eqdv."), str(value))


def _results(table_results: Iterable[TableResult[R]]) -> Results[R]:
    results = Results[R]()
    for result in table_results:
        if result.error:
            result.error.report = result.report
            results.failures[result.table] = result.error
        elif result.report:
            results.reports[result.table] = result.report
        else:
            results.skipped[result.table] = str(result.reason)
    return results
