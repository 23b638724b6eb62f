"""What to convert, and when: from arguments, then the table's `eqdv.*` properties, then defaults."""

import string
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from eqdv.tables import properties
from eqdv.tables.catalogs.names import expand_template, split_name
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.spec.metadata import MAIN, Metadata

_BRANCHES = ("target_branch", "staging_branch")
_PUBLISHED = ("tag", "mirror", "changelog")


def is_derived(metadata: Metadata) -> bool:
    """Whether a table is a mirror or a changelog. Its source's job looks after it, so no pattern takes it."""
    return properties.MIRROR_OF in metadata.properties or properties.CHANGELOG_OF in metadata.properties


def is_enabled(metadata: Metadata, *, default: bool) -> bool:
    """Whether a pattern takes this table. One that is named outright is taken whatever it says."""
    return not is_derived(metadata) and bool(properties.read(metadata, "enabled", default))


def stored_table_name(metadata: Metadata, name: str) -> str | None:
    """The table that the property `mirror` or `changelog` names, with its placeholders filled in."""
    return _expanded(_stored(metadata, name), metadata)


def _expanded(template: str | None, metadata: Metadata) -> str | None:
    return template and expand_template(template, metadata.full_name[0], metadata.full_name[1:])


def _stored(metadata: Metadata, name: str) -> Any:
    value = properties.read(metadata, name)
    # Scripts and SQL leave white space and quotes round a value. Iceberg allows both in a ref's name, so they are
    # stripped only if no ref has that exact name.
    if name in (*_BRANCHES, *_PUBLISHED) and value is not None and value not in metadata.refs:
        if name in ("mirror", "changelog") and len(split_name(value.strip("'")) or ()) > 1:
            # The other quotes belong to the name's parts.
            return value.strip(string.whitespace + "'")
        return value.strip(string.whitespace + "\N{NO-BREAK SPACE}'\"`")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    target_branch: str | None = None
    staging_branch: str | None = None
    after_commits: int | None = None
    after_delete_files: int | None = None
    after_delete_rows: int | None = None
    after_age: float | None = None
    min_gap: float | None = None
    max_delete_rows: int | None = None
    # An empty string means no index, whatever the table's property says.
    index_location: str | None = None
    compact: bool | None = None
    expire: bool | None = None
    # In bytes.
    max_metadata_size: int | None = None
    through_snapshot: int | None = None
    # An empty string means no tag, no mirror or no changelog, whatever the table's property says.
    tag: str | None = None
    # These two are templates, such as `clean.{table}`.
    mirror: str | None = None
    changelog: str | None = None
    # Where a table's own property may create a mirror or a changelog, besides its namespace. No property sets this.
    allow_mirrors_in: str | None = None
    dry_run: bool = False
    verify: bool = False
    # In bytes. By default, all that the machine or the container has.
    memory_limit: int | None = None
    # The scheduler sets the rest. A resident job, which is a stream or `convert --every`, keeps to the commit budget.
    is_resident: bool = False
    # A cycle has been found due already. Its commit still waits for `min_gap`.
    is_triggered: bool = False
    # The cycle only moves the tag and the mirror, because the branch's conversion waits for the commit budget.
    only_publishes: bool = False

    def without_triggers(self) -> "Settings":
        """These settings, changed so that any backlog is due at once, whatever the table's properties say."""
        return replace(self, is_triggered=True)

    def for_table(self, metadata: Metadata) -> "Settings":
        """These settings, filled in from the table's properties. The mirror and the changelog become plain names."""
        settings = self._filled(metadata, _FROM_PROPERTIES)
        if settings.target != Settings().branches_for(metadata).target:
            # The table's tag, mirror and changelog follow the table's own target.
            settings = replace(settings, tag=self.tag, mirror=self.mirror, changelog=self.changelog)
        if properties.CHANGELOG_OF in metadata.properties:  # No property makes a log of a log.
            settings = replace(settings, changelog=self.changelog)
        if settings.tag and settings.tag != settings.tag.strip() and settings.tag not in metadata.refs:
            raise EqdvError(Code.USAGE, f"The tag {settings.tag!r} has white space round it. Correct --tag.")
        if settings.tag == MAIN or metadata.refs.get(settings.tag or "", {}).get("type") == "branch":
            raise EqdvError(Code.CONFIGURATION, f"{settings.tag} is a branch. Give --tag another name.")
        if settings.through_snapshot is not None and settings.staging is None:
            raise EqdvError(Code.USAGE, "--through-snapshot names a staged snapshot. Add --staging-branch.")
        mirror, changelog = _expanded(settings.mirror, metadata), _expanded(settings.changelog, metadata)
        return replace(settings, mirror=mirror, changelog=changelog)

    def branches_for(self, metadata: Metadata) -> "Settings":
        """These settings, with only the branches filled in from the table.

        A wrong trigger property cannot make this fail.
        """
        return self._filled(metadata, _BRANCHES)

    def location_for(self, metadata: Metadata) -> "Settings":
        """These settings, with only the branches and the index's location filled in from the table."""
        return self._filled(metadata, (*_BRANCHES, "index_location"))

    def _filled(self, metadata: Metadata, names: Iterable[str]) -> "Settings":
        return replace(self, **{name: _stored(metadata, name) for name in names if getattr(self, name) is None})

    @property
    def target(self) -> str:
        return self.target_branch or MAIN

    @property
    def staging(self) -> str | None:
        """The staging branch. Naming the target itself, or nothing, means converting in place."""
        return self.staging_branch if self.staging_branch not in ("", self.target) else None


_FROM_PROPERTIES = [field.name for field in fields(Settings) if field.name in properties.OPTION_NAMES.values()]
