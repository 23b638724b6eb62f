"""The parts of the report that `status` returns."""

from dataclasses import dataclass, field
from datetime import datetime

from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.records import OPTIONAL, Record, TableRecord
from eqdv.tables.common.text import format_duration, format_size


@dataclass(frozen=True, kw_only=True)
class KeySetBacklog(Record):
    """The waiting equality deletes that have one key set, including staged ones."""

    columns: tuple[str, ...]
    field_ids: tuple[int, ...]
    files: int
    rows: int


@dataclass(frozen=True, kw_only=True)
class Committed(Record):
    snapshot_id: int
    committed_at: datetime
    age_seconds: float


@dataclass(frozen=True, kw_only=True)
class Staging(Record):
    """What waits to be promoted. The counts of files and rows are None if an obstacle hides them."""

    branch: str
    snapshots: int
    data_files: int | None
    data_rows: int | None
    equality_delete_files: int | None
    equality_delete_rows: int | None
    position_delete_files: int | None
    lag_seconds: float
    # As in `maintenance.ExpiryForecast`.
    expires_in_seconds: float | None
    expires_after_commits: int
    retention: str | None
    obstacle: EqdvError | None


@dataclass(frozen=True, kw_only=True)
class PublishedStatus(Record):
    """The state of a tag, a mirror or a changelog. The ids are None until it exists."""

    name: str
    snapshot_id: int | None
    source_snapshot_id: int | None
    lag_seconds: float


@dataclass(frozen=True, kw_only=True)
class Files(Record):
    data_files: int
    data_bytes: int
    small_files: int
    rows: int
    dead_rows: int
    is_compaction_due: bool
    # How many files of its partition a lookup of a row's key opens, on average. None if the table has no key.
    files_per_lookup: float | None = None


@dataclass(frozen=True, kw_only=True)
class HeldSnapshots(Record):
    """Snapshots that a retention hold keeps past the retention."""

    snapshots: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Snapshots(Record):
    count: int
    oldest_age_seconds: float | None
    expirable: int
    held: tuple[HeldSnapshots, ...]
    # For each holder that keeps history growing, a message. The report's `warnings` repeat them.
    alerts: tuple[str, ...]
    is_expiry_due: bool


@dataclass(frozen=True, kw_only=True)
class MetadataFile(Record):
    """The size of the table's metadata file, without compression, and where it will level off."""

    bytes: int
    # The rate and the forecast are None until the table has enough recent commits.
    snapshots_per_hour: float | None
    retention_seconds: float
    forecast_bytes: int | None
    # The table's `eqdv.max-metadata-size`, and the catalog's limit if eqdv knows of one.
    max_bytes: int | None
    catalog_limit_bytes: int | None
    # If the file is or will be too large, a message, and the command that prevents it.
    warning: str | None
    remedy: str | None

    @property
    def description(self) -> str:
        size = format_size(self.bytes)
        if self.forecast_bytes is None:
            return size
        if self.forecast_bytes == self.max_bytes:
            return f"{size}, with a limit of {format_size(self.forecast_bytes)}"
        rate, retention = f"{self.snapshots_per_hour:,g} snapshots an hour", format_duration(self.retention_seconds)
        return f"{size}; {format_size(self.forecast_bytes)} at {rate}, if they expire after {retention}"

    @property
    def exceeds_catalog_limit(self) -> bool:
        limit = self.catalog_limit_bytes
        return limit is not None and max(self.bytes, self.forecast_bytes or 0) > limit


@dataclass(frozen=True, kw_only=True)
class StatusReport(TableRecord):
    """The `outcome` is `ok`, `growing`, `stale`, `lagging` or `failed`.

    A table is `stale` if no limit was given for its lag, and a tag, a mirror or a changelog is over an hour behind.

    A table is `growing` if something holds its history, or if its metadata file is headed past the catalog's limit.

    A wrong table property fails the report, which shows the backlog all the same.
    """

    format_version: int
    branch: str
    snapshot_id: int | None
    # The age of the oldest change that waits: to be converted, promoted, published or logged.
    lag_seconds: float
    max_lag_seconds: float | None
    equality_delete_files: int
    equality_delete_rows: int
    equality_delete_bytes: int
    oldest_delete_age_seconds: float | None
    oldest_delete_age_is_lower_bound: bool
    key_sets: tuple[KeySetBacklog, ...]
    deletion_vectors: int
    deletion_vector_rows: int
    position_delete_files: int
    position_delete_rows: int
    last_conversion: Committed | None
    last_compaction: Committed | None
    reader_needs: tuple[str, ...]
    paused_until: datetime | None
    quiet_window: str | None
    waiting_because: str | None
    staging: Staging | None
    tag: PublishedStatus | None
    mirror: PublishedStatus | None
    changelog: PublishedStatus | None = field(default=None, metadata=OPTIONAL)
    # These three are None if an error kept them from being counted.
    files: Files | None
    snapshots: Snapshots | None
    metadata_file: MetadataFile | None
    # The commands that are due.
    advice: tuple[str, ...]
    warnings: tuple[str, ...]
    error: EqdvError | None = field(default=None, metadata=OPTIONAL)
