"""The types of options' values: how each is read from a flag, from a table property, and from a Python argument.

Schedulers and environment variables give every value as text, so a Python argument that is text is read as a flag is.
Every reader raises ValueError or TypeError, with a clause that says what is wrong and how to write it.
"""

import os
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple

from eqdv.tables import pause
from eqdv.tables.catalogs.names import check_template
from eqdv.tables.common import text
from eqdv.tables.common.memory import parse_memory
from eqdv.tables.spec.sort_orders import parse_sort_order

_MAX_SHARDS = 4096
_MIN_ORPHAN_AGE_SECONDS = 86_400


class ValueType(NamedTuple):
    # What stands for the value in a command's help. Empty for a flag that takes no value.
    metavar: str
    # Reads a flag's text, or a Python value.
    read: Callable[[Any], Any]
    # Reads a table property, where that is stricter.
    read_stored: Callable[[str], Any] | None = None
    # Whether the flag may be given several times, for a list.
    is_repeated: bool = False


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it must be text, not {type(value).__name__}")
    return value


def _boolean(value: Any) -> bool:
    """Empty text is false, as an unset variable is."""
    return value != "" and text.parse_boolean(str(value))


def _count(value: Any) -> int:
    return text.parse_count(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _shards(value: Any) -> int:
    if (shards := _count(value)) > _MAX_SHARDS:
        raise ValueError(f"{shards:,} shards are too many: choose {_MAX_SHARDS:,} at most")
    return shards


def _port(value: Any) -> int:
    if not (str(value).isdecimal() and 0 < int(value) < 65536):
        raise ValueError(f"{value!r} is not a port: write a number from 1 to 65535")
    return int(value)


def _snapshot_id(value: Any) -> int:
    # Going through text refuses a float, which has lost the id's last digits.
    if not str(value).strip().removeprefix("-").isdecimal():
        raise ValueError(f"{value!r} is not a snapshot id")
    return int(value)


def _seconds(value: Any) -> float:
    if isinstance(value, str):
        return text.parse_duration(value)
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if value is True or not seconds >= 0:
        raise ValueError(f"{value!r} is not a duration of zero or more")
    return min(seconds, text.LONGEST_SECONDS)


def _period(value: Any) -> float:
    if not (seconds := _seconds(value)):
        raise ValueError(f"{value!r} is no time at all: write it like 90s or 15 min")
    return seconds


def check_orphan_age(seconds: float) -> float:
    if seconds < _MIN_ORPHAN_AGE_SECONDS:
        raise ValueError("a file that is less than a day old may be about to be committed: write 1d or more")
    return seconds


def _moment(value: Any) -> datetime:
    """A duration counts back from now. A date or a time without a zone is in UTC."""
    if isinstance(value, str):
        return text.parse_since(value)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return datetime.now(UTC) - timedelta(seconds=_seconds(value))


def _sort_order(value: Any) -> str:
    parse_sort_order(_text(value))
    return str(value)


def _row_filter(value: Any) -> str:
    """Empty text, as from an unset variable, must not stand for the whole table."""
    if not _text(value).strip():
        raise ValueError("it is empty: write a filter, such as \"day >= '2024-03-01'\"")
    return str(value)


def _snapshot_or_time(value: Any) -> int | datetime:
    is_number = isinstance(value, int | float) or str(value).strip().removeprefix("-").isdecimal()
    return _snapshot_id(value) if is_number else _moment(value)


def _list_of(metavar: str, read_one: Callable[[Any], str]) -> ValueType:
    """A Python caller may give one value in place of a list."""

    def read(value: Any) -> list[str]:
        return [read_one(item) for item in ([value] if isinstance(value, str | os.PathLike) else value)]

    return ValueType(metavar, read, is_repeated=True)


# A flag that is on or absent, and one that has a `--no-` form too, to override a table property.
SWITCH = ValueType("", _boolean)
BOOLEAN = ValueType("", _boolean, text.parse_boolean)

COUNT = ValueType("N", _count)
SHARDS = ValueType("N", _shards)
PORT = ValueType("PORT", _port)
SNAPSHOT_ID = ValueType("ID", _snapshot_id)
SIZE = ValueType("SIZE", lambda value: text.parse_size(str(value)))
MEMORY = ValueType("SIZE", lambda value: parse_memory(str(value)))
RATIO = ValueType("SHARE", lambda value: text.parse_ratio(f"{value:.12f}" if isinstance(value, float) else str(value)))

# Each is read as seconds. A period is above zero.
DURATION = ValueType("TIME", _seconds)
PERIOD = ValueType("TIME", _period)
PAUSE_LENGTH = ValueType("TIME", lambda value: pause.check_length(_seconds(value)))
ORPHAN_AGE = ValueType("TIME", lambda value: check_orphan_age(_seconds(value)))
MOMENT = ValueType("TIME", _moment)
SNAPSHOT_OR_TIME = ValueType("ID|TIME", _snapshot_or_time)
DAILY_WINDOW = ValueType("WINDOW", pause.parse_window)

BRANCH = ValueType("BRANCH", _text)
TAG = ValueType("NAME", _text)
TABLE = ValueType("TABLE", lambda value: check_template(_text(value)))
NAMESPACES = ValueType("NAMESPACES", _text)
SORT_ORDER = ValueType("ORDER", _sort_order)
ROW_FILTER = ValueType("FILTER", _row_filter)
HOST = ValueType("HOST", _text)
PATH = ValueType("PATH", os.fsdecode)
LOCATION = ValueType("URI", lambda value: text.absolute_location(os.fsdecode(value)), text.parse_location)

COLUMNS = _list_of("COLUMN", _text)
CONDITIONS = _list_of("COLUMN=VALUE", _text)
FOLDERS = _list_of("FOLDER", os.fsdecode)
KEYS = _list_of("KEY", _text)
