"""From names and patterns to tables. Nothing here loads a table or imports Beam.

In a pattern, `*`, `?` and `[a-z]` match within one part of a name, and a part that is `**` matches any
number of nested namespaces. A quoted part is always literal.
"""

import glob
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any
from uuid import uuid4

from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchNamespaceError

from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.credentials import renew_credentials
from eqdv.tables.catalogs.names import Identifier, format_name, parse_name
from eqdv.tables.common.errors import Code, EqdvError, as_eqdv_error, cause
from eqdv.tables.table import TableRef

_QUOTED = re.compile(r'`(?:[^`]|``)+`|"(?:[^"]|"")+"')
_WILDCARD = re.compile(r"[*?\[]")
_ESCAPED = re.compile(r"\[([*?\[])\]")
_ANY_DEPTH = "**"
_REFUSAL = re.compile(r"denied|forbidden|unauthori[sz]ed|not authorized|authentication", re.IGNORECASE)

Properties = Mapping[str, Any]


@dataclass(frozen=True)
class Member:
    ref: TableRef
    # Its name in reports. It starts with the catalog only where the fleet spans several.
    label: str
    # Named outright, and not only matched by a pattern.
    is_named: bool


@dataclass(frozen=True)
class Fleet:
    members: list[Member] = field(default_factory=list)
    # By pattern. A pattern that failed in one namespace still has its members from the others.
    errors: dict[str, EqdvError] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    """What one name or pattern stands for."""

    catalog: str | None = None
    tables: dict[Identifier, TableRef] = field(default_factory=dict)
    error: EqdvError | None = None
    is_pattern: bool = False


def is_pattern(text: str) -> bool:
    return bool(_WILDCARD.search(_QUOTED.sub("", text)))


def gather(patterns: Sequence[str | TableRef], catalog: str | None, properties: Properties | None = None) -> Fleet:
    """Each table once, in the order of the patterns. One pattern's failure does not hide the others' tables."""
    wanted: dict[str, TableRef] = {}
    for pattern in patterns:
        if isinstance(pattern, str):
            wanted[pattern] = TableRef(pattern, catalog, properties or {})
        else:
            wanted[f"{pattern.catalog}.{pattern.name}" if pattern.catalog else pattern.name] = pattern
    return fleet_of({text: find_ref(ref) for text, ref in wanted.items()}, list(wanted.values()))


def find_ref(wanted: TableRef) -> Found:
    """Its name may be a pattern, and only a pattern opens its catalog. Each match is a run of its own."""
    name, tables, matches = None, {}, is_pattern(wanted.name)
    try:
        name, meanings = _catalog_and_meanings(wanted.name, wanted.catalog)
        if matches:
            connection = connect.connection(name, wanted.catalog_properties, wanted.run_id)
            for identifier in _search(wanted.name, connection.catalog, meanings):
                tables[identifier] = replace(wanted, name=_name_in(name, identifier), catalog=name, run_id=uuid4().hex)
        else:
            tables[meanings[0]] = wanted
    except Exception as error:
        return Found(name, tables, as_eqdv_error(error), matches)
    return Found(name, tables, is_pattern=matches)


def _catalog_and_meanings(text: str, catalog: str | None) -> tuple[str, list[Identifier]]:
    escaped = _QUOTED.sub(lambda quoted: glob.escape(quoted[0]), text) if is_pattern(text) else text
    return connect.split_catalog(escaped, catalog)


def catalog_of(text: str, catalog: str | None) -> str:
    return _catalog_and_meanings(text, catalog)[0]


def unlisted(text: str, catalog: str | None, error: EqdvError | None = None) -> Found:
    """A pattern that was not listed. Its catalog still counts, or the other tables' labels would change with it."""
    with suppress(EqdvError):
        return Found(catalog_of(text, catalog), error=error)
    return Found(error=error)


def fleet_of(findings: Mapping[str, Found], wanted: Sequence[TableRef]) -> Fleet:
    """`wanted` are the run's names and patterns, and `findings` what each stands for."""
    refs: dict[tuple[str, Identifier], TableRef] = {}
    named, catalogs = set(), set()
    for found in findings.values():
        if found.catalog is None:
            continue
        catalogs.add(name := found.catalog.lower())
        for identifier, ref in found.tables.items():
            if found.is_pattern:
                refs.setdefault((name, identifier), ref)
            else:
                named.add((name, identifier))
                refs[name, identifier] = ref
    if len(wanted) > 1 or any(is_pattern(ref.name) for ref in wanted):
        companions = tuple(wanted)
        refs = {key: replace(ref, companions=companions) for key, ref in refs.items()}
    members = [
        Member(ref, format_name((name, *identifier) if len(catalogs) > 1 else identifier), (name, identifier) in named)
        for (name, identifier), ref in refs.items()
    ]
    return Fleet(members, {text: found.error for text, found in findings.items() if found.error})


def check_syntax(patterns: Sequence[str]) -> None:
    for text in patterns:
        parse_name(text)


def _name_in(catalog: str, identifier: Identifier) -> str:
    # Or an outer namespace that is named like its catalog would be read as the catalog.
    is_ambiguous = len(identifier) > 2 and identifier[0].lower() == catalog.lower()
    return format_name((catalog, *identifier) if is_ambiguous else identifier)


def _search(text: str, catalog: Catalog, meanings: Sequence[Identifier]) -> Iterator[Identifier]:
    """The tables of the first meaning that has any. A listing's failure is raised after the others' tables."""
    for parts in meanings:
        listing = CatalogListing(catalog)
        found = sorted(set(listing.matches((), parts)))
        yield from found
        if listing.error is not None and (found or parts is meanings[0]):
            renew_credentials(catalog)
            raise listing.error
        if found:
            return
    raise EqdvError(
        Code.TABLE_NOT_FOUND,
        f"No table in the catalog {catalog.name} matches {text}. Check the pattern, and --catalog. "
        "A * stays within one namespace; ** reaches into nested ones.",
    )


class CatalogListing:
    """Lists the tables of a catalog that match a pattern. A failure is kept in `error`, and the listing goes on."""

    def __init__(self, catalog: Catalog) -> None:
        self.error: EqdvError | None = None
        self._name = catalog.name
        self._tables = cache(lambda namespace: self._list(catalog.list_tables, namespace))
        self._namespaces = cache(lambda namespace: self._list(catalog.list_namespaces, namespace))

    def matches(self, namespace: Identifier, parts: Identifier) -> Iterator[Identifier]:
        part, rest = parts[0], parts[1:]
        if part == _ANY_DEPTH:
            yield from self.matches(namespace, rest or ("*",))
            for child in self._namespaces(namespace):
                yield from self.matches((*namespace, child), parts)
        elif not rest:
            tables = self._tables(namespace) if namespace else []
            yield from ((*namespace, table) for table in tables if fnmatchcase(table, part))
        elif _WILDCARD.search(_ESCAPED.sub("", part)):
            for child in self._namespaces(namespace):
                if fnmatchcase(child, part):
                    yield from self.matches((*namespace, child), rest)
        else:
            # Not listed: a user who may see one namespace need not be allowed to see them all.
            yield from self.matches((*namespace, _ESCAPED.sub(r"\1", part)), rest)

    def _list(self, listing: Callable[[Identifier], Sequence[Identifier]], namespace: Identifier) -> list[str]:
        try:
            # A server without nested namespaces may ignore the parent, and list the top level again.
            return [found[-1] for found in listing(namespace) if len(found) > len(namespace)]
        except NoSuchNamespaceError:
            return []
        except Exception as error:
            is_refusal = _REFUSAL.search(f"{type(error).__name__} {error}")
            self.error = self.error or EqdvError(
                Code.ACCESS_DENIED if is_refusal else Code.CATALOG,
                f"The catalog {self._name} cannot list {format_name(namespace) or 'its namespaces'}: {cause(error)}. "
                + ("Check the grants, or name the tables." if is_refusal else "Check it, and run again."),
            )
            return []
