"""eqdv's public API. Every other module may change between releases."""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eqdv.pipeline.api.changes import Changes, changes
    from eqdv.pipeline.api.compact import compact
    from eqdv.pipeline.api.config import ConfigReport, config
    from eqdv.pipeline.api.convert import convert
    from eqdv.pipeline.api.expire import expire
    from eqdv.pipeline.api.index import DropIndexReport, build_index, drop_index, index
    from eqdv.pipeline.api.inspection import check, history, peek, status, verify
    from eqdv.pipeline.api.pause import PauseReport, pause, pause_for, resume
    from eqdv.pipeline.api.read_changes import ReadChanges
    from eqdv.pipeline.api.staging import (
        StagingInitReport,
        StagingSkipReport,
        StagingTrimReport,
        staging_init,
        staging_skip,
        staging_trim,
    )
    from eqdv.pipeline.api.stream import Stream, StreamSummary, stream
    from eqdv.pipeline.api.tables import Results, Tables
    from eqdv.pipeline.api.upgrade import UpgradeReport, upgrade
    from eqdv.pipeline.graph import ConvertEqualityDeletes
    from eqdv.pipeline.indexing import IndexReport
    from eqdv.pipeline.inspection.check import CheckReport
    from eqdv.pipeline.inspection.events import HistoryReport
    from eqdv.pipeline.inspection.peek import PeekReport
    from eqdv.pipeline.inspection.range_verification import RangeVerifyReport
    from eqdv.pipeline.inspection.status_report import StatusReport
    from eqdv.pipeline.inspection.verification import VerifyReport
    from eqdv.tables.actions.compact.report import CompactionReport
    from eqdv.tables.actions.expire.report import ExpiryReport
    from eqdv.tables.common.errors import EqdvError
    from eqdv.transforms.report import Report

__all__ = [
    "Changes",
    "CheckReport",
    "CompactionReport",
    "ConfigReport",
    "ConvertEqualityDeletes",
    "DropIndexReport",
    "EqdvError",
    "ExpiryReport",
    "HistoryReport",
    "IndexReport",
    "PauseReport",
    "PeekReport",
    "RangeVerifyReport",
    "ReadChanges",
    "Report",
    "Results",
    "StagingInitReport",
    "StagingSkipReport",
    "StagingTrimReport",
    "StatusReport",
    "Stream",
    "StreamSummary",
    "Tables",
    "UpgradeReport",
    "VerifyReport",
    "build_index",
    "changes",
    "check",
    "compact",
    "config",
    "convert",
    "drop_index",
    "expire",
    "history",
    "index",
    "pause",
    "pause_for",
    "peek",
    "resume",
    "staging_init",
    "staging_skip",
    "staging_trim",
    "status",
    "stream",
    "upgrade",
    "verify",
]

_HOMES = {
    "pipeline.api.changes": ("Changes", "changes"),
    "pipeline.api.read_changes": ("ReadChanges",),
    "pipeline.api.compact": ("compact",),
    "pipeline.api.config": ("ConfigReport", "config"),
    "pipeline.api.convert": ("convert",),
    "pipeline.api.expire": ("expire",),
    "pipeline.api.index": ("DropIndexReport", "build_index", "drop_index", "index"),
    "pipeline.api.inspection": ("check", "history", "peek", "status", "verify"),
    "pipeline.api.pause": ("PauseReport", "pause", "pause_for", "resume"),
    "pipeline.api.staging": (
        *("StagingInitReport", "StagingSkipReport", "StagingTrimReport"),
        *("staging_init", "staging_skip", "staging_trim"),
    ),
    "pipeline.api.stream": ("Stream", "StreamSummary", "stream"),
    "pipeline.api.tables": ("Results", "Tables"),
    "pipeline.api.upgrade": ("UpgradeReport", "upgrade"),
    "pipeline.graph": ("ConvertEqualityDeletes",),
    "pipeline.indexing": ("IndexReport",),
    "pipeline.inspection.check": ("CheckReport",),
    "pipeline.inspection.events": ("HistoryReport",),
    "pipeline.inspection.peek": ("PeekReport",),
    "pipeline.inspection.status_report": ("StatusReport",),
    "pipeline.inspection.range_verification": ("RangeVerifyReport",),
    "pipeline.inspection.verification": ("VerifyReport",),
    "tables.actions.compact.report": ("CompactionReport",),
    "tables.actions.expire.report": ("ExpiryReport",),
    "tables.common.errors": ("EqdvError",),
    "transforms.report": ("Report",),
}

# Or Python would print our warnings in a program that has set up no logging.
logging.getLogger("eqdv").addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # A type checker would take any mistyped name for one of these.

    def __getattr__(name: str) -> Any:
        # Beam takes seconds to import, and `--help`, `status` and a run with nothing to do never need it.
        from importlib import import_module

        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"eqdv.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
