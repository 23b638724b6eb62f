"""Table names as people type them: `db.t`, `catalog.db.t`, `` `my db`."t.1" ``.

The name of a mirror or a changelog is a template, in which `{namespace}` and `{table}` stand for its source's.
"""

import re
from collections.abc import Sequence

from eqdv.tables.common.errors import Code, EqdvError, WrongArgument

Identifier = tuple[str, ...]

_PART = re.compile(r"""\s*(?:`((?:[^`]|``)+)`|"((?:[^"]|"")+)"|([^.`"]*[^.`"\s]))\s*(\.|\Z)""")
_PLAIN = re.compile(r"\w[\w-]*")
_NEEDS_QUOTES = re.compile(r"""[.`"/]|^[\s']|\s$""")
_BRACES = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]")
_NAMESPACE, _TABLE = "{namespace}", "{table}"


def split_name(text: str) -> Identifier | None:
    """The parts of a dotted name, or None if one is empty or a quote is not closed."""
    parts, position, more = [], 0, True
    while more:
        match = _PART.match(text, position)
        if match is None:
            return None
        ticked, quoted, bare, dot = match.groups()
        parts.append(ticked.replace("``", "`") if ticked else quoted.replace('""', '"') if quoted else bare)
        position, more = match.end(), bool(dot)
    return tuple(parts)


def parse_name(text: str) -> Identifier:
    if re.match(r"\w+://|\.{0,2}/", text):
        raise EqdvError(
            Code.USAGE, f"{text!r} is a path, and eqdv finds tables through a catalog. Write it as NAMESPACE.TABLE."
        )
    # Quotes that were meant for a shell arrive as they are from a YAML list or from Windows.
    shell_quoted = re.fullmatch(r"\s*'([^']*)'\s*", text)
    parts = split_name(shell_quoted[1] if shell_quoted else text)
    if parts is None:
        raise EqdvError(
            Code.USAGE,
            f"{text!r} is not a table name: a part is empty, or a quote is not closed. "
            "Write NAMESPACE.TABLE, with back-ticks round a part that holds a dot.",
        )
    if len(parts) < 2:
        why = ": the quotes make it one part. Quote each part, as in `db`.`t`" if "." in parts[0] else ""
        raise EqdvError(Code.USAGE, f"{text!r} has no namespace{why or '. Write the table as NAMESPACE.TABLE'}.")
    return parts


def format_name(identifier: Sequence[str]) -> str:
    """The inverse of `parse_name`."""
    return ".".join("`" + part.replace("`", "``") + "`" if _NEEDS_QUOTES.search(part) else part for part in identifier)


def literal_name(catalog: str, identifier: Sequence[str]) -> str:
    """A name that, in this catalog, is taken for no pattern, no flag and no other table."""
    if len(identifier) > 2 and identifier[0].lower() == catalog.lower():
        identifier = (catalog, *identifier)
    # Not back-ticks, which mark a command in a message.
    return ".".join(part if _PLAIN.fullmatch(part) else '"' + part.replace('"', '""') + '"' for part in identifier)


def check_template(text: str) -> str:
    """Returns the text, or raises ValueError if it has a brace that is neither doubled nor part of a placeholder."""
    for found in _BRACES.findall(text):
        if found not in ("{{", "}}", _NAMESPACE, _TABLE):
            raise ValueError(f"{found!r} is no placeholder: write {_TABLE} or {_NAMESPACE}, or double a literal brace")
    if _has_placeholder(text) and len(split_name(text) or ()) == 1:
        raise ValueError(f"{text!r} has no namespace: write it like {_NAMESPACE}.{_TABLE}_clean or clean.{_TABLE}")
    return text


def require_name_for_each_table(option: str, template: str) -> None:
    """Raises unless the template of a mirror or a changelog can serve many tables."""
    if _TABLE not in _BRACES.findall(template):
        raise WrongArgument(
            Code.USAGE,
            f"Each table needs a {option} of its own, and {template} would be the name of them all. "
            f"Write a template with {_TABLE}, such as '{_NAMESPACE}.{_TABLE}_{option}', or name one table.",
        )


def expand_template(template: str, catalog: str, source: Sequence[str]) -> str:
    """The name that a template gives for one source table.

    Placeholders are replaced within the template's parts, so a dot, a quote or a brace in the source's name stays text.
    A nested namespace keeps its levels, except in the last part, where underscores join them.
    """
    if not _BRACES.search(template):
        return template
    *namespace_parts, table_part = parts = parse_name(template)
    namespace = [level for part in namespace_parts for level in _expand_part(part, source[:-1], source[-1])]
    (table,) = _expand_part(table_part, ["_".join(source[:-1])], source[-1])
    # The first of three parts may name a catalog, and the source's name must not choose one.
    is_catalog_open = len(namespace) > 1 and _has_placeholder(parts[0])
    return format_name([catalog] * is_catalog_open + [*namespace, table])


def _has_placeholder(text: str) -> bool:
    return any(found in (_NAMESPACE, _TABLE) for found in _BRACES.findall(text))


def _expand_part(part: str, namespace: Sequence[str], table: str) -> list[str]:
    values = {"{{": ["{"], "}}": ["}"], _NAMESPACE: namespace, _TABLE: [table]}
    levels = [""]
    for piece in re.split(f"({_BRACES.pattern})", part):
        first, *rest = values.get(piece, [piece])
        levels[-1] += first
        levels += rest
    return levels
