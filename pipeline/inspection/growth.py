"""For `status` and `check`: how large the metadata file will get, from the commit rate and the retention."""

from eqdv.pipeline.inspection.status_report import MetadataFile
from eqdv.tables import properties
from eqdv.tables.actions.expire.clean import clean_snapshots
from eqdv.tables.actions.expire.deferred import deferrals
from eqdv.tables.actions.expire.policy import ExpirySettings, Policy, owns_its_files
from eqdv.tables.catalogs.size_limits import CatalogLimit, catalog_limit
from eqdv.tables.commands import command
from eqdv.tables.common.text import format_size
from eqdv.tables.spec.metadata import MAIN, Metadata
from eqdv.tables.spec.metadata_size import SNAPSHOT_LOG_ENTRY_BYTES, metadata_bytes, record_bytes
from eqdv.tables.table import Table

# The rate is that of the last day. A few commits, or a burst of them, say nothing of the days to come.
_WINDOW_MS, _SHORTEST_WINDOW_MS, _FEWEST_SNAPSHOTS = 86_400_000, 300_000, 10
_MEASURED_SNAPSHOTS = 500
# Every commit rewrites the file, and every query reads it. From about this size on, that takes seconds.
_SLOW_BYTES = 10 << 20


def forecast_metadata(table: Table, metadata: Metadata, now_ms: int) -> MetadataFile:
    """The file's size now, and where it levels off if the table is expired as its properties say."""
    policy, size = ExpirySettings().policy(metadata), metadata_bytes(metadata)
    # A job's `--max-metadata-size` is no table property, but shows in the expiries that it has caused.
    latest = max(deferrals(metadata), key=lambda deferral: deferral.expired_at_ms, default=None)
    max_bytes = policy.max_metadata_bytes or (latest.max_metadata_bytes if latest else None)
    retention_ms = metadata.refs.get(MAIN, {}).get("max-snapshot-age-ms") or policy.max_snapshot_age_ms
    per_hour, forecast = _rate_and_forecast(metadata, policy, retention_ms, now_ms)
    if forecast and max_bytes:
        forecast = min(forecast, max_bytes)
    limit = catalog_limit(table.catalog_table)
    return MetadataFile(
        bytes=size,
        snapshots_per_hour=per_hour,
        retention_seconds=retention_ms / 1000,
        forecast_bytes=forecast,
        max_bytes=max_bytes,
        catalog_limit_bytes=limit.bytes if limit else None,
        **_problem(metadata, size, forecast, max_bytes, limit),
    )


def _rate_and_forecast(
    metadata: Metadata, policy: Policy, retention_ms: float, now_ms: int
) -> tuple[float | None, int | None]:
    clean = clean_snapshots(metadata)
    history = [header for header in metadata.snapshots.headers() if header.id not in clean]
    recent = [header for header in history if header.timestamp_ms > now_ms - _WINDOW_MS]
    span_ms = now_ms - min((header.timestamp_ms for header in recent), default=now_ms)
    if len(recent) < _FEWEST_SNAPSHOTS or span_ms < _SHORTEST_WINDOW_MS:
        return None, None
    newest = [metadata.snapshots[header.id] for header in recent[-_MEASURED_SNAPSHOTS:]]
    each = sum(map(record_bytes, newest)) / len(newest) + SNAPSHOT_LOG_ENTRY_BYTES
    rate = len(recent) / span_ms
    # Clean snapshots last only for their grace period, so they take as much room as they do now.
    fixed = max(0.0, metadata_bytes(metadata) - each * len(history))
    kept = max(rate * retention_ms, policy.min_snapshots_to_keep)
    return round(rate * 3_600_000, 1), round(fixed + each * kept)


def _problem(
    metadata: Metadata, size: int, forecast: int | None, max_bytes: int | None, limit: CatalogLimit | None
) -> dict[str, str | None]:
    """A warning if the file is or will be too large, and the command that prevents it."""
    peak = max(size, forecast or 0)
    is_refused = limit is not None and peak > limit.bytes
    if not is_refused and (max_bytes or peak <= _SLOW_BYTES):
        return {"warning": None, "remedy": None}
    harm = f"{limit.service} accepts about {format_size(limit.bytes)}" if limit and is_refused else None
    verb = "has" if peak == size else "is on course for"
    problem = f"The metadata file {verb} {format_size(peak)}, and {harm or 'that slows every commit and query'}."
    if not owns_its_files(metadata):
        return {"warning": f"{problem} With gc.enabled=false, eqdv expires nothing.", "remedy": None}
    setting = f"{properties.key_of('max_metadata_size')}={format_size(limit.bytes if limit else _SLOW_BYTES)}"
    remedy = command(metadata, "config", setting)
    return {"warning": f"{problem} To keep less history instead, run `{remedy}`.", "remedy": remedy}
