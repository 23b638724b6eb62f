"""`eqdv compact`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.tables.actions.compact.report import CompactionReport
from eqdv.tables.common.text import format_moment, plural

_MOST_GROUPS_SHOWN = 20


def register(commands: Any) -> None:
    summary = "pack small files, drop dead rows, and keep the table sorted"
    parser = many.add_command(commands, "compact", summary, run)
    arguments.add_beam_words(parser)


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import compact

    given = arguments.keywords(args, without=["opted_in"])
    return many.run(args, partial(compact, beam_options=args.rest, **given), _describe, activity="Compacting")


def _describe(report: CompactionReport) -> Iterator[str]:
    if report.commits:
        yield f"committed snapshot {report.snapshot_id} in {report.seconds:.2f} s."
    elif report.error:
        return
    elif report.outcome == "dry-run":
        yield "dry run, nothing written."
    else:
        yield f"{report.outcome.replace('-', ' ')}."
    if report.data_files_compacted:
        yield f"{'Replaced' if report.commits else 'Would replace'} {_change(vars(report), report.dry_run)}."
    if report.rows_remapped:
        yield f"Carried over the deletes of {plural(report.rows_remapped, 'row')} that died meanwhile."
    if report.manifests_merged:
        yield f"{'Merged' if report.commits else 'Would merge'} {plural(report.manifests_merged, 'manifest')}."
    for number, group in enumerate(report.plan[:_MOST_GROUPS_SHOWN], 1):
        where = f", {group['partition']}" if group["partition"] else ""
        yield f"  Group {number}{where}: {_change(group, True)}."
    if len(report.plan) > _MOST_GROUPS_SHOWN:
        yield f"  And {plural(len(report.plan) - _MOST_GROUPS_SHOWN, 'more group')}: see --json."
    if report.paused_until:
        yield f"The table is paused until {format_moment(report.paused_until)}."
    yield from report.notes


def _change(figures: dict[str, Any], is_estimate: bool) -> str:
    return (
        f"{plural(figures['data_files_compacted'], 'data file')} ({output.size(figures['bytes_compacted'])}) with "
        f"{'about ' * is_estimate}{figures['data_files_written']:,} ({output.size(figures['bytes_written'])}), "
        f"less {plural(figures['rows_dropped'], 'dead row')}"
    )
