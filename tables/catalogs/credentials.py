"""Gives an open catalog the credentials that PyIceberg's configuration has now, so that a rotation needs no restart.

Whoever sees a request fail calls `renew_credentials`. The catalog is reconnected in place, because a run's tables share
the one object, and eqdv tells by its identity whether two tables are in one catalog. A reconnected catalog has a new
`properties` object, from which each table then takes its storage settings.
"""

import copy
import logging
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from pyiceberg.catalog import Catalog

from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.redaction import without_credentials
from eqdv.tables.common.text import some_of

Properties = Mapping[str, Any]

# These properties say which catalog and which stores are meant. A job never moves to others, since what it knows of its
# tables would not hold there. Nor does it send the credentials that come with a new address to the old one.
_ADDRESS = re.compile(
    r"^(type|uri|warehouse|prefix|py-catalog-impl|glue\.id)$|endpoint|host|region|account-name|connection-string"
    r"|^header\..*(realm|project|tenant|warehouse)",
    re.IGNORECASE,
)
# In an Azure connection string, these fields and a URL's query are the credentials, and the rest is the address.
_AZURE_SECRET = re.compile(r"(AccountKey|SharedAccessSignature)=[^;]*;?|\?.*")

_log = logging.getLogger("eqdv.credentials")


@dataclass
class _Origin:
    # The properties with which the catalog was last connected, before a server added its own.
    properties: Properties
    read_properties: Callable[[], Properties]
    connect: Callable[[Properties], Catalog]
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_warning: str | None = None


_origins: WeakKeyDictionary[Catalog, _Origin] = WeakKeyDictionary()


def open_renewable(read_properties: Callable[[], Properties], connect: Callable[[Properties], Catalog]) -> Catalog:
    """Connects to a catalog, and remembers how to do so again."""
    properties = read_properties()
    catalog = connect(properties)
    _origins[catalog] = _Origin(properties, read_properties, connect)
    return catalog


def renew_credentials(catalog: Catalog) -> None:
    """Reconnects the catalog if its configuration has changed. A change that cannot be used gets one warning."""
    if (origin := _origins.get(catalog)) is None:
        return
    with origin.lock:
        try:
            problem = _reconnect_if_changed(catalog, origin)
        except EqdvError as error:
            problem = error.message
        if problem and problem != origin.last_warning:
            _log.warning("The changed configuration of the catalog %s is not in use. %s", catalog.name, problem)
        origin.last_warning = problem


def _reconnect_if_changed(catalog: Catalog, origin: _Origin) -> str | None:
    """Returns the reason if a running job cannot take up the change."""
    properties = origin.read_properties()
    if properties == origin.properties:
        return None
    if moved := _changed_addresses(origin.properties, properties):
        return f"Restart the job to change {some_of(moved)}."
    fresh, outdated = origin.connect(properties), copy.copy(catalog)
    # A REST server may choose the catalog by the credentials.
    if moved := _changed_addresses(catalog.properties, fresh.properties):
        fresh.close()
        return f"With it, the server gives other values of {some_of(moved)}. Restart the job if that is intended."
    vars(catalog).update(vars(fresh))
    origin.properties = properties
    outdated.close()  # This closes only idle connections, so requests that are under way go on.
    _log.warning("The catalog %s now uses its changed configuration.", catalog.name)
    return None


def _changed_addresses(old: Properties, new: Properties) -> list[str]:
    names = filter(_ADDRESS.search, sorted(old.keys() | new.keys()))
    return [name for name in names if _address(name, old.get(name)) != _address(name, new.get(name))]


def _address(name: str, value: object) -> str:
    """A value without its credentials. A database's user is one of them, along with the password."""
    if "connection-string" in name:
        return _AZURE_SECRET.sub("", str(value)).strip(";")
    return re.sub(r"://[^/]*@", "://", without_credentials(str(value)))
