"""Every option, declared once. Its flag, its keyword argument and its table property are made from its row here.

The option `after_age` is the flag `--after-age`, the keyword argument `after_age` and the property `eqdv.after-age`.
A row says how the value is read and which commands take it. Defaults belong to the dataclass that holds the value,
since a table's properties come between the arguments and the defaults.
"""

from typing import NamedTuple

from eqdv.tables import value_types as types
from eqdv.tables.value_types import ValueType

_JOBS = ("convert", "stream")
_STAGING = ("staging init", "staging trim", "staging skip")
_USE_BRANCHES = (*_JOBS, *_STAGING, "compact", "expire", "status", "check")


class HelpSection(NamedTuple):
    """A heading in a command's help."""

    title: str
    description: str | None = None


_MAINTENANCE = HelpSection("maintenance", "Each runs when it is due, by the table's properties.")
_TRIGGERS = HelpSection(
    "triggers",
    "Convert when any one is reached; with none, whenever there is work and a resident job's commit budget allows.",
)
_MANY_TABLES = HelpSection("many tables", "The oldest backlog goes first, and one table's failure stops no other.")
_METRICS = HelpSection("Prometheus metrics")
_FILE_SELECTION = HelpSection("which files are compacted")
_ORPHANS = HelpSection("orphan files", "Files in the table's location that none of its metadata names.")


class Option(NamedTuple):
    """An option whose help differs between commands has a row for each text, and all have the same type."""

    name: str
    type: ValueType
    # Empty for a table property that has no flag.
    commands: tuple[str, ...] = ()
    help: str = ""
    section: HelpSection | None = None
    is_property: bool = False
    is_required: bool = False
    # Where they differ from `--name-with-hyphens`.
    flags: tuple[str, ...] = ()

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.flags or ("--" + self.name.replace("_", "-"),)


def _property(
    name: str, type: ValueType, commands: tuple[str, ...] = (), help: str = "", section: HelpSection | None = None
) -> Option:
    return Option(name, type, commands, help, section, is_property=True)


# fmt: off
OPTIONS = (
    # Branches, and what is published.
    _property("target_branch", types.BRANCH, (*_USE_BRANCHES, "index", "peek", "verify", "changes"),
              "the branch that readers use (default: main)"),
    _property("staging_branch", types.BRANCH, _USE_BRANCHES, "the branch that the writer commits to"),
    _property("tag", types.TAG, (*_JOBS, "status"), "a tag that follows the table, without equality deletes"),
    _property("mirror", types.TABLE, (*_JOBS, "status"),
              "a second table that follows the table, without equality deletes, and shares its files; "
              "its name may hold {namespace} and {table}"),
    Option("allow_mirrors_in", types.NAMESPACES, _JOBS,
           "other namespaces in which a table's eqdv.mirror or eqdv.changelog may create a table: "
           "[CATALOG.]NAMESPACE, separated by commas, with * as a wildcard"),
    _property("mirror_grace", types.DURATION),
    _property("changelog", types.TABLE, (*_JOBS, "status"),
              "a second table to which the change feed is appended; its name may hold {namespace} and {table}"),
    _property("changelog_retention", types.DURATION),

    # Conversion.
    Option("dry_run", types.SWITCH, _JOBS, "resolve everything, and write nothing"),
    Option("verify", types.SWITCH, _JOBS, "check the positions with a plain join before committing"),
    Option("until_clean", types.SWITCH, ("convert",), "repeat until the branch's head has no equality deletes"),
    Option("through_snapshot", types.SNAPSHOT_ID, ("convert",), "promote no staged snapshot after this one"),
    _property("max_delete_rows", types.COUNT, _JOBS, "deleted keys in memory at once (default: as many as fit)"),
    _property("index_location", types.LOCATION, (*_JOBS, "index", "peek", "expire", "changes"),
              "the folder of the index of keys"),
    Option("shards", types.SHARDS, (*_JOBS, "index"), "index shards (default: 4 locally, 16 on a cluster)"),
    Option("memory_limit", types.MEMORY, (*_JOBS, "compact", "index", "changes"),
           "such as 2GiB (default: the container's)"),
    _property("compact", types.BOOLEAN, _JOBS, "as `eqdv compact` does", _MAINTENANCE),
    _property("expire", types.BOOLEAN, _JOBS, "as `eqdv expire` does, but leave orphan files", _MAINTENANCE),
    _property("max_metadata_size", types.SIZE, _JOBS,
              "expire snapshots early to keep the metadata file under this size; implies --expire", _MAINTENANCE),
    _property("after_commits", types.COUNT, _JOBS, "this many commits wait", _TRIGGERS),
    _property("after_delete_files", types.COUNT, _JOBS, "this many equality delete files wait", _TRIGGERS),
    _property("after_delete_rows", types.COUNT, _JOBS, "this many deleted keys wait", _TRIGGERS),
    _property("after_age", types.DURATION, _JOBS, "the oldest change is this old", _TRIGGERS),
    _property("min_gap", types.DURATION, _JOBS, "but commit nothing this soon after eqdv's last commit", _TRIGGERS),

    # How a job runs.
    Option("poll_interval", types.DURATION, ("stream",), "how often each table is polled (default: 5s)"),
    Option("max_failures", types.COUNT, ("stream",),
           "end after N failed cycles in a row, of any one table (default: never)"),
    Option("jobs", types.COUNT, ("convert",), "tables at a time (default: 1)", _MANY_TABLES),
    Option("table_timeout", types.PERIOD, ("convert",), "kill a table's run, or a listing, after this", _MANY_TABLES),
    Option("every", types.PERIOD, ("convert",), "repeat until SIGTERM", _MANY_TABLES),
    Option("opted_in", types.SWITCH, (*_JOBS, "compact"), "patterns take only tables with eqdv.enabled=true"),
    _property("enabled", types.BOOLEAN),
    Option("metrics_port", types.PORT, _JOBS, "serve them over HTTP", _METRICS),
    Option("metrics_host", types.HOST, _JOBS, "the address to serve on (default: 127.0.0.1)", _METRICS),
    Option("stuck_after", types.PERIOD, _JOBS,
           "work that makes no progress for this long fails, and so does /healthz (default: 10m)", _METRICS),
    Option("metrics_file", types.PATH, _JOBS, "write them here, for the textfile collector", _METRICS),

    # Compaction.
    Option("dry_run", types.SWITCH, ("compact",), "show the plan and the saving, and write nothing"),
    Option("verify", types.SWITCH, ("compact",), "compare whole rows, and check the statistics, before committing"),
    _property("target_file_size", types.SIZE, ("compact",),
              "of new files (default: write.target-file-size-bytes, or 512MB)", _FILE_SELECTION),
    _property("min_file_size", types.SIZE, ("compact",),
              "pack smaller files (default: 75% of the target)", _FILE_SELECTION),
    _property("max_file_size", types.SIZE, ("compact",),
              "split larger files (default: 180% of the target)", _FILE_SELECTION),
    _property("min_input_files", types.COUNT, ("compact",),
              "pack small files once there are this many (default: 5)", _FILE_SELECTION),
    _property("delete_ratio", types.RATIO, ("compact",),
              "rewrite a file with this share of deleted rows (default: 0.3)", _FILE_SELECTION),
    Option("rewrite_all", types.SWITCH, ("compact",), "every file, whatever its size", _FILE_SELECTION),
    Option("where", types.ROW_FILTER, ("compact",),
           "only partitions that may match, such as \"day >= '2024-03-01'\"", _FILE_SELECTION),
    Option("max_bytes", types.SIZE, ("compact",), "rewrite at most this much, best gain first", _FILE_SELECTION),
    _property("sort_by", types.SORT_ORDER, ("compact",),
              "such as 'region, id DESC', 'zorder(a, b)' or none (default: the table's sort order)"),

    # Expiry.
    Option("older_than", types.DURATION, ("expire",), "expire snapshots of this age (default: 5d)"),
    Option("retain_last", types.COUNT, ("expire",), "but keep this many on each branch (default: 1)"),
    _property("max_metadata_size", types.SIZE, ("expire",), "expire younger ones too, to keep the metadata this small"),
    Option("dry_run", types.SWITCH, ("expire",), "show what would be removed, and change nothing"),
    Option("orphans", types.SWITCH, ("expire",), "list them, and delete them once you confirm", _ORPHANS),
    Option("orphans_older_than", types.ORPHAN_AGE, ("expire",),
           "leave younger ones (default: 3d; at least 1d)", _ORPHANS),
    Option("orphans_in", types.FOLDERS, ("expire",),
           "also search this write.data.path or write.metadata.path, which no other table writes to", _ORPHANS),
    Option("yes", types.SWITCH, ("expire",), "don't ask for confirmation", _ORPHANS, flags=("--yes", "-y")),
    _property("expire_older_than", types.DURATION),
    _property("expire_retain_last", types.COUNT),
    _property("expire_after_snapshots", types.COUNT),
    _property("expire_writer_timeout", types.DURATION),
    _property("expire_erase_parents", types.SWITCH),

    # Inspection.
    Option("max_lag", types.DURATION, ("status",), "exit with status 4 if a change has waited longer than this"),
    Option("long", types.SWITCH, ("status",), "show each of several tables in full, and not as a row"),
    Option("since", types.MOMENT, ("history",), "such as 2h, or '2024-03-01 13:00' in UTC"),
    Option("limit", types.COUNT, ("history",), "show the newest N (default: 20; with --since, all)"),
    Option("all", types.SWITCH, ("history",), "also list each publication to a tag or a mirror, as --json always does"),
    Option("since", types.MOMENT, ("verify",), "check every commit of eqdv's since then, such as 2h or '2024-03-01'"),
    Option("snapshot", types.SNAPSHOT_ID, ("verify",), "the conversion or compaction to check (default: the newest)"),
    Option("limit", types.COUNT, ("peek",), "show the newest N versions (default: 20)"),
    Option("live", types.SWITCH, ("peek",), "leave out what position deletes remove; quick with an index"),

    # The change feed.
    Option("from_", types.SNAPSHOT_OR_TIME, ("changes",),
           "start after this snapshot or time (default: start with the table's rows, as inserts)", flags=("--from",)),
    Option("to", types.SNAPSHOT_OR_TIME, ("changes",), "end with this snapshot or time (default: the head)"),
    Option("output", types.PATH, ("changes",),
           "write Parquet, or JSON Lines if it ends in .jsonl (default: JSON Lines on stdout)"),
    Option("key", types.COLUMNS, ("changes",),
           "the columns that pair a delete and an insert into an update (default: the identifier or equality fields)"),
    Option("columns", types.COLUMNS, ("changes",), "read only these top-level columns"),
    Option("net", types.SWITCH, ("changes",), "collapse the whole range into the changes of one commit"),

    # The other commands.
    Option("build", types.SWITCH, ("index",), "read the data files that the index does not cover yet"),
    Option("key", types.COLUMNS, ("index",), "with --build, a key column (default: those of the deletes)"),
    Option("drop", types.SWITCH, ("index",), "delete this table's segments, of every key and branch"),
    Option("dry_run", types.SWITCH, ("index",), "with --drop, count the files and delete none"),
    Option("unset", types.KEYS, ("config",), "remove this property"),
    Option("force", types.SWITCH, ("config",), "unset even a property that eqdv keeps for itself"),
    Option("dry_run", types.SWITCH, ("config",), "check the change, and write nothing"),
    Option("duration", types.PAUSE_LENGTH, ("pause",), "how long; with a command, how long at most", flags=("--for",)),
    Option("lease", types.PAUSE_LENGTH, ("pause",), "how long a command's pause outlives a killed eqdv (default: 2m)"),
    Option("all", types.SWITCH, ("resume",), "also end the pauses that commands hold"),
    _property("quiet_window", types.DAILY_WINDOW),
    Option("keep", types.DURATION, ("staging init",), "keep staged snapshots this long (default: 7 days)"),
    Option("yes", types.SWITCH, ("staging init", "staging trim"),
           "do so even to a branch that readers may use", flags=("--yes", "-y")),
    Option("through", types.SNAPSHOT_ID, ("staging skip",), "the last staged snapshot to skip", is_required=True),
    Option("dry_run", types.SWITCH, ("staging skip",), "say what would be skipped, and write nothing"),
    Option("yes", types.SWITCH, ("upgrade",), "don't ask for confirmation", flags=("--yes", "-y")),
)
# fmt: on

TYPES = {option.name: option.type for option in OPTIONS}


def options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS if command in option.commands]
