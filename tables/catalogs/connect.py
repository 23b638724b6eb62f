"""From a name and PyIceberg's configuration to a table in a catalog."""

import os
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from pyiceberg.catalog import Catalog, infer_catalog_type
from pyiceberg.utils.config import merge_config

from eqdv.tables.catalogs import timeouts
from eqdv.tables.catalogs.base import REFUSAL, CatalogTable, NoSuchTable
from eqdv.tables.catalogs.configuration import Configuration, read_configuration
from eqdv.tables.catalogs.credentials import Properties, open_renewable
from eqdv.tables.catalogs.names import Identifier, format_name, parse_name
from eqdv.tables.catalogs.overrides import CatalogOverrides, split_secrets
from eqdv.tables.catalogs.suggestions import table_hint
from eqdv.tables.common.clock import SYSTEM_CLOCK, Clock
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.common.redaction import redacted_cause, remember_secrets
from eqdv.tables.common.sharing import InUse
from eqdv.tables.common.text import did_you_mean, some_of

_HOW_TO_CONFIGURE = "Describe it in .pyiceberg.yaml, or in PYICEBERG_CATALOG__<NAME>__URI and its like."
_TYPES = ("rest", "sql", "glue", "hive")
_SQLITE_FILE = re.compile(r"sqlite(?:\+\w+)?:///(?!file:)([^?]*)")
# A client would take the rest of such a password for the host, and print it. An `@` may also be in a query's value.
_UNENCODED_PASSWORD = re.compile(
    r"https?://[^/:@]*:(?!\d+/)[^@]*[/?#\\][^@]*@|(?!http)[\w+]+://[^/:]*:[^@]*@(?![^@]*\?\w+=)[^@]*@"
)
_NO_CATALOG_TABLES = re.compile('no such table: iceberg_tables|relation "iceberg_tables" does not exist')
_REFUSALS = {"UnauthorizedError", "ForbiddenError", "OAuthError", "AuthorizationExpiredError"}
_OUTAGES = {"OperationalError", "ServerError", "ServiceUnavailableError", "ProtocolError"}
# The extra that installs each client.
_EXTRAS = {"psycopg2": "postgres", "thrift": "hive"}


def split_catalog(text: str, catalog: str | None) -> tuple[str, list[Identifier]]:
    """The catalog that a name is in, and its possible identifiers there. As in Spark, it may name a catalog."""
    parts, config = parse_name(text), read_configuration()
    if catalog is not None and not catalog.strip():
        raise EqdvError(Code.USAGE, "The catalog's name is empty. Give --catalog a name, or leave it out.")
    name = config.default if catalog is None else catalog
    if len(parts) > 2 and (config.key(parts[0]) or parts[0].lower()) == (config.key(name) or name.lower()):
        return catalog or parts[0], [parts[1:], parts]
    if len(parts) > 2 and catalog is None and config.key(parts[0]):
        return parts[0], [parts[1:]]
    if len(parts) > 2 and catalog is None and config.catalogs and not config.key(name):
        return parts[0], [parts[1:]]  # With no default to fall back on, it can only be a mistyped catalog.
    return name, [parts]


class Connection:
    """An open catalog, which is closed when this object is garbage collected."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        weakref.finalize(self, catalog.close)


_connections = InUse[tuple[str, str], Connection]()


def connection(name: str, overrides: Mapping[str, Any], run_id: str) -> Connection:
    """The run's connection to a catalog. The tables of one process share it."""
    return _connections.get((name, run_id), lambda: Connection(open_catalog(name, overrides)))


def open_catalog(name: str, overrides: Mapping[str, Any]) -> Catalog:
    return open_renewable(partial(_read_properties, name, overrides), partial(_connect, name))


def _read_properties(name: str, overrides: Mapping[str, Any]) -> Properties:
    """A catalog's properties in PyIceberg's configuration as it is now, with the caller's laid over them."""
    config = read_configuration()
    configured = config.catalogs.get(config.key(name) or name) or {}
    if not isinstance(configured, dict):
        raise _wrong(name, "its settings must be indented below its name, as `uri: ...`")
    if isinstance(overrides, CatalogOverrides) and (missing := overrides.missing_from(configured)):
        raise EqdvError(
            Code.CONFIGURATION,
            f"This worker lacks these properties of the catalog {name}: {', '.join(missing)}. eqdv keeps secrets out "
            f"of the job's graph, so set them in the workers' .pyiceberg.yaml or PYICEBERG_CATALOG__ variables.",
        )
    properties: Any = merge_config(configured, dict(overrides))
    if not properties:
        raise _unknown(name, config)
    remember_secrets(properties)
    _check(name, properties)
    # SQLAlchemy's default driver is psycopg, and PyIceberg installs psycopg2.
    if str(properties.get("uri")).startswith("postgresql://") and find_spec("psycopg") is None:
        properties["uri"] = properties["uri"].replace("postgresql", "postgresql+psycopg2", 1)
    return dict(properties)


def _connect(name: str, properties: Properties) -> Catalog:
    try:
        # We only ever use a catalog that exists, and may lack the right to create its tables.
        return _client_class(name, properties)(
            name, **{"init_catalog_tables": "false", "pool_pre_ping": "true", **properties}
        )
    except EqdvError:
        raise
    except Exception as error:
        raise _not_opened(name, properties, error) from redacted_cause(error)


def properties_of(catalog: Catalog) -> dict[str, Any]:
    """The properties that open another connection to a catalog, when they are added to PyIceberg's configuration.

    Secrets that came from that configuration are left out, since every worker reads its own.
    """
    config = read_configuration()
    configured = config.catalogs.get(config.key(catalog.name) or catalog.name)
    added = {
        name: value
        for name, value in catalog.properties.items()
        if not (isinstance(configured, dict) and configured.get(name) == value and split_secrets({name: value})[1])
    }
    # A catalog that was made from its class, as Glue's often is, states no type.
    is_stated = catalog.properties.keys() & {"type", "py-catalog-impl"}
    return {**({} if is_stated else {"type": _type_of(type(catalog))}), **added}


def _client_class(name: str, properties: Any) -> type[Catalog]:
    """eqdv's subclass of PyIceberg's catalog, combined with the user's `py-catalog-impl` if there is one."""
    if "py-catalog-impl" not in properties:
        inferred: Any = properties.get("type") or infer_catalog_type(name, properties)
        return _classes(str(getattr(inferred, "value", inferred)).lower())[0]
    users_class = resolve_name(properties["py-catalog-impl"])
    ours = _classes(_type_of(users_class))[0]
    return type(users_class.__name__, (ours, users_class), {})


def _type_of(catalog_class: type) -> str:
    ancestors = {ancestor.__name__ for ancestor in catalog_class.__mro__}
    if kind := next((kind for kind in _TYPES if f"{kind.title()}Catalog" in ancestors), None):
        return kind
    raise EqdvError(
        Code.UNSUPPORTED,
        f"eqdv cannot commit through a {catalog_class.__name__}. Use a REST, SQL, Glue or Hive catalog.",
    )


def _classes(kind: str) -> tuple[type[Catalog], Callable[[Any, Identifier, Clock], CatalogTable]]:
    # Each kind's client is slow to import, and may not be installed.
    if kind == "sql":
        from eqdv.tables.catalogs.sql import SqlClient, SqlTable

        return SqlClient, SqlTable
    if kind == "rest":
        from eqdv.tables.catalogs.rest import RestTable
        from eqdv.tables.catalogs.rest_client import RestClient

        return RestClient, RestTable
    if kind == "glue":
        from eqdv.tables.catalogs.glue import GlueClient, GlueTable

        return GlueClient, GlueTable
    from eqdv.tables.catalogs.hive import HiveTable
    from eqdv.tables.catalogs.hive_client import HiveClient

    return HiveClient, HiveTable


def _unknown(name: str, config: Configuration) -> EqdvError:
    others = [other for other in config.catalogs if other != config.key(name)]
    if not others:
        return EqdvError(Code.CONFIGURATION, f"No catalog named {name} is configured. {_HOW_TO_CONFIGURE}")
    hint = did_you_mean(name, others) or f" Choose among {some_of(others)}, with --catalog or CATALOG.NAMESPACE.TABLE."
    return EqdvError(Code.CONFIGURATION, f"No catalog named {name} is configured.{hint}")


def _wrong(name: str, problem: str) -> EqdvError:
    return EqdvError(Code.CONFIGURATION, f"The catalog {name} is configured wrongly: {problem}.")


def _check(name: str, properties: Mapping[str, Any]) -> None:
    """Raises a clear error for the usual mistakes, which PyIceberg explains badly or not at all."""
    try:
        timeouts.Timeouts.of(properties)
    except ValueError as error:
        raise _wrong(name, f"its {timeouts.PROPERTY} cannot be used: {error}") from error
    if _UNENCODED_PASSWORD.match(str(properties.get("uri"))):
        raise _wrong(name, "the password in its uri has a special character. Percent-encode it, as in %40 for @")
    if "py-catalog-impl" in properties:
        return
    uri, kind = str(properties.get("uri", "")), str(properties.get("type", "")).lower()
    if kind == "jdbc" or uri.startswith(("jdbc:", "postgres:")):
        raise _wrong(name, "for a JDBC catalog, give the type sql and a uri such as postgresql+psycopg2://HOST/DB")
    if kind and kind not in _TYPES:
        raise _wrong(name, f"eqdv knows no type {kind}. Use one of {some_of(_TYPES)}")
    if not uri and kind != "glue":
        raise _wrong(name, "it has no uri. Add one, or the type glue")
    if not kind and not uri.startswith(("http", "thrift", "sqlite", "postgresql")):
        raise _wrong(
            name, "its uri does not show its type. Start it with http://, thrift://, sqlite:// or postgresql://"
        )
    # SQLite would create the file, and then find no table in it.
    if (database := _SQLITE_FILE.match(uri)) and not os.path.isfile(database[1]):
        slashes = ": an absolute path needs four slashes" if os.path.isfile("/" + database[1]) else ""
        raise _wrong(name, f"its database {database[1]} does not exist. Correct its uri{slashes}")


def _not_opened(name: str, properties: Mapping[str, Any], error: Exception) -> EqdvError:
    chain: list[BaseException] = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    kinds = {type(link).__name__ for link in chain}
    if module := next((link.name for link in chain if isinstance(link, ImportError)), None):
        package = module.partition(".")[0]
        remedy = f"Run `pip install 'eqdv[{_EXTRAS[package]}]'`" if package in _EXTRAS else "Install it"
        return EqdvError(
            Code.CONFIGURATION, f"The catalog {name} needs the package {package}, which is missing. {remedy}."
        )
    if kinds & _REFUSALS or ("OperationalError" in kinds and REFUSAL.search(cause(error))):
        message = f"The catalog {name} refuses access: {cause(error)}. Check the credentials and grants."
        return EqdvError(Code.ACCESS_DENIED, message)
    if "TooManyRequestsError" in kinds:
        return EqdvError(Code.CATALOG, f"The catalog {name} is throttling requests: {cause(error)}. Run again later.")
    # `requests` calls a malformed address an OSError too.
    is_down = isinstance(error, OSError) and not isinstance(error, ValueError)
    if is_down or kinds & _OUTAGES:
        reason = next((link.strerror for link in reversed(chain) if isinstance(link, OSError)), None)
        return EqdvError(
            Code.CATALOG,
            f"The catalog {name} cannot be reached at {properties.get('uri', 'its endpoint')}: "
            f"{reason or cause(error)}. Check that it is running, and its uri.",
        )
    return EqdvError(Code.CONFIGURATION, f"The catalog {name} cannot be opened: {cause(error)}. Check its settings.")


def entry_beside(table: CatalogTable, text: str) -> tuple[CatalogTable, bool]:
    """The entry for a name, whether or not it exists, and whether it is in another catalog than the table.

    The entry is in the table's catalog, unless the name starts with another catalog that is configured.
    """
    parts, config, home = parse_name(text), read_configuration(), table.catalog.name
    first = (config.key(parts[0]) or parts[0].lower()) if len(parts) > 2 else None
    is_own = first == (config.key(home) or home.lower())
    other = Connection(open_catalog(first, {})) if first and not is_own and config.key(first) else None
    identifier = parts[1:] if other or is_own else parts
    found = entry(other.catalog if other else table.catalog, identifier, table.storage.clock)
    found.connection = other or table.connection
    return found, other is not None


def ignores_case(catalog: Catalog) -> bool:
    return _type_of(type(catalog)) in ("glue", "hive")


def entry(catalog: Catalog, identifier: Identifier, clock: Clock) -> CatalogTable:
    """A catalog's entry for a table, which need not exist. It costs no request."""
    return _classes(_type_of(type(catalog)))[1](catalog, identifier, clock)


def find_table(catalog: Catalog, meanings: list[Identifier], clock: Clock = SYSTEM_CLOCK) -> CatalogTable:
    """The table that one of a name's possible identifiers leads to. Raises EqdvError if none or several do."""
    found = []
    for identifier in meanings:
        table = entry(catalog, identifier, clock)
        try:
            table.load()
            found.append(table)
        except NoSuchTable:
            continue
        except EqdvError as error:
            if _NO_CATALOG_TABLES.search(error.message):
                raise _wrong(catalog.name, "its database holds no Iceberg catalog. Correct its uri") from error
            # A catalog may reject the other meaning outright, for its nested namespace.
            if not found and (identifier is meanings[0] or "HTTP 400" not in error.message):
                raise
    if len(found) > 1:
        short, long = (format_name(table.identifier) for table in found)
        raise EqdvError(
            Code.USAGE,
            f"{long} is ambiguous: the catalog {catalog.name} has both {short} and {long}. "
            f"Write {short} for the first, or {catalog.name}.{long} for the second.",
        )
    if not found:
        name = format_name(meanings[0])
        hint = table_hint(catalog, meanings[0]) or " Check the name, and --catalog."
        raise EqdvError(Code.TABLE_NOT_FOUND, f"The catalog {catalog.name} has no table {name}.{hint}")
    return found[0]
