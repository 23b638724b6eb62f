"""Fits lines and tables into a terminal's width. A word that is wider, such as a long path, is left whole."""

import re
from collections.abc import Iterator, Sequence

_GAP = "  "
# A command that the user may paste: one in back-ticks, or one that ends a line and has a label or an indent before it.
_COMMAND = r"`eqdv [^`]*`\S*|(?<=  )eqdv [a-z]+ .*"
# A flag stays with its number, as in `--from 42`.
_WORD_OR_COMMAND = re.compile(rf" *(?:{_COMMAND}|--[a-z-]+ \d[^ ]*|[^ ]+)")
_SHELL_WORD = re.compile(r""" *(?:'[^']*'|"[^"]*"|[^ ])+""")
# The start of a line up to its last column, as in "  Data files        12, of which".
_LABELS = re.compile(r" *(?:\S+(?: \S+)*  +)+")
# A table's last column moves below its row if it would get less room than this.
_NARROWEST_COLUMN = 24


def width_of(text: str) -> int:
    """The cells that a text takes. Many Asian characters take two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrap(line: str, width: int, indent: int | None = None) -> Iterator[str]:
    """Breaks a line between words. A command stays whole if it can, and otherwise goes on after a backslash."""
    if width_of(line) <= width:
        yield line
        return
    if indent is None:
        labels = len(found[0]) if (found := _LABELS.match(line)) else width
        indent = labels if labels <= width // 3 else len(line) - len(line.lstrip(" ")) + len(_GAP)
    current = ""
    for piece in _WORD_OR_COMMAND.findall(line):
        is_long_command = " " in piece.strip(" ") and indent + width_of(piece.strip(" ")) > width
        for number, word in enumerate(_SHELL_WORD.findall(piece) if is_long_command else [piece]):
            bare, room = word.lstrip(" "), width - len(" \\") * is_long_command
            if width_of(current + word) <= room:
                current += word
                continue
            if current:
                yield current + " \\" * (number > 0)
            # A long word, such as a path, gives up as much of the indent as it needs.
            current = " " * max(min(indent, room - width_of(bare)), 0) + bare
    yield current


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], width: int | None, expendable: Sequence[str] = ()
) -> Iterator[str]:
    """Lines in which the cells align. A heading that starts with `>` aligns its column to the right.

    The last column is free text. To fit the others into `width`, the `expendable` ones are dropped, in that order.
    """
    cells = [[heading.removeprefix(">") for heading in headings], *rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    kept = list(range(len(headings) - 1))

    def left_width() -> int:
        return sum(widths[column] + len(_GAP) for column in kept)

    for heading in expendable:
        if width is not None and left_width() - len(_GAP) > width:
            kept.remove(headings.index(heading))
    is_beside = width is None or width - left_width() >= min(widths[-1], _NARROWEST_COLUMN)
    for row in cells:
        left = "".join(_pad(row[column], widths[column], headings[column].startswith(">")) + _GAP for column in kept)
        if is_beside:
            line = (left + row[-1]).rstrip()
            yield from [line] if width is None else wrap(line, width, left_width())
        else:
            yield left.rstrip()
            if row[-1] and row is not cells[0]:
                yield _GAP + row[-1]


def _pad(cell: str, width: int, to_the_right: bool) -> str:
    padding = " " * (width - width_of(cell))
    return padding + cell if to_the_right else cell + padding
