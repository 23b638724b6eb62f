"""The `eqdv.*` table properties: those that users set, which are options, and those that eqdv writes itself."""

from collections.abc import Callable
from typing import Any

from eqdv.tables import value_types
from eqdv.tables.common.text import letters, nearest
from eqdv.tables.options import OPTIONS, TYPES
from eqdv.tables.pause import PAUSED_UNTIL
from eqdv.tables.spec.metadata import Metadata

PREFIX = "eqdv."
# This key is in the summary of every snapshot that eqdv makes, and says what made it, such as `convert`.
ACTION = "eqdv.action"
# The action of the empty snapshot before a conversion. `actions/convert/shape.py` says what it is for.
PRELUDE = "prelude"
# The action that removes a changelog's old rows. Its operation is `replace`, although it changes rows.
RETENTION = "retention"

PROMOTED = "eqdv.promoted"
EXPIRIES = "eqdv.expiries"
DEFERRED = "eqdv.deferred"
TAGGED = "eqdv.tagged"
# This property marks a table as a mirror.
MIRROR_OF = "eqdv.mirror-of"
# This one marks a table as a changelog. The source has the second, with a suffix, for each of its changelogs.
CHANGELOG_OF, LOGGED_TO = "eqdv.changelog-of", "eqdv.logged-to"
# The properties that eqdv writes itself, each with the command that writes it. eqdv may extend a key with a dot and a
# suffix.
WRITTEN_BY_EQDV = {
    PROMOTED: "convert",
    PAUSED_UNTIL: "pause",
    EXPIRIES: "expire",
    DEFERRED: "expire",
    TAGGED: "convert",
    MIRROR_OF: "convert",
    CHANGELOG_OF: "convert",
    LOGGED_TO: "convert",
}


def key_of(name: str) -> str:
    return PREFIX + name.replace("_", "-")


# The properties that users set: each one's option by its key, and the function that reads its text.
OPTION_NAMES = {key_of(option.name): option.name for option in OPTIONS if option.is_property}
SETTABLE: dict[str, Callable[[str], Any]] = {
    key: TYPES[name].read_stored or TYPES[name].read for key, name in OPTION_NAMES.items()
}
# The properties whose value names a branch, a tag or a table.
NAMES = [
    key for key, name in OPTION_NAMES.items() if TYPES[name] in (value_types.BRANCH, value_types.TAG, value_types.TABLE)
]


def read(metadata: Metadata, name: str, default: Any = None) -> Any:
    """The value of an option's table property, or the default. Raises EqdvError if the value is wrong."""
    return metadata.setting(key_of(name), SETTABLE[key_of(name)], default)


def writer_of(key: str) -> str | None:
    """The command that writes a property, if it is one of eqdv's own."""
    return next(
        (writer for prefix, writer in WRITTEN_BY_EQDV.items() if key == prefix or key.startswith(prefix + ".")), None
    )


def is_meant_for_eqdv(key: str) -> bool:
    return sorted(letters(key)[:4]) == sorted("eqdv")


def _stem(key: str) -> str:
    return letters(key)[len(letters(PREFIX)) if is_meant_for_eqdv(key) else 0 :]


_BY_STEM = {_stem(key): key for key in (*SETTABLE, PAUSED_UNTIL)}


def key_meant(name: str) -> str | None:
    """The property key that a name stands for, if the two differ only in prefix, case or punctuation."""
    return _BY_STEM.get(_stem(name))


def hint_for(name: str) -> str:
    """A suggestion with which to end the error message for an unknown property name."""
    near = [meant] if (meant := key_meant(name)) else [_BY_STEM[stem] for stem in nearest(_stem(name), _BY_STEM)]
    return f": did you mean {' or '.join(near)}?" if near else "."


def property_warnings(metadata: Metadata) -> list[str]:
    """A sentence for each table property that seems meant for eqdv, and that eqdv does not read."""
    unread = (key for key in sorted(metadata.properties) if key not in SETTABLE and not writer_of(key))
    return [f"The table property {key!r} has no effect{hint_for(key)}" for key in unread if is_meant_for_eqdv(key)]
