"""An argument parser that suggests the right spelling, and raises its errors for the caller to print."""

import argparse
import textwrap
from typing import Any, NoReturn

from eqdv.pipeline.beam_options import DASHES
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import did_you_mean


class CommandLineError(EqdvError):
    def __init__(self, message: str, parser: argparse.ArgumentParser) -> None:
        super().__init__(Code.USAGE, message)
        self.parser = parser


class _HelpFormatter(argparse.HelpFormatter):
    """argparse would break a line at a hyphen, and so cut a flag or a property in two."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width - len(indent)))


class Parser(argparse.ArgumentParser):
    """Each command's parser is of this class too. The parsed namespace's `parser` is that of the chosen command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"formatter_class": _HelpFormatter, **options})
        self.set_defaults(parser=self)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise CommandLineError(message, self)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown words in the command's own parser.

        argparse leaves that to the top-level parser, which does not know the command's flags.
        """
        parsed, unknown = super().parse_known_args(args, namespace)
        if more := self.get_default("takes_more"):  # argparse ends a list of words at the first flag.
            getattr(parsed, more).extend(word for word in unknown if not word.startswith(DASHES))
            unknown = [word for word in unknown if word.startswith(DASHES)]
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}.{self._hint(unknown[0], parsed.parser)}")
        return parsed, unknown

    def _hint(self, word: str, command: "Parser") -> str:
        flag = word.partition("=")[0]
        if command is not self and flag in command.flags:
            return f" Put {flag} after `{command.prog}`."
        return did_you_mean(flag, command.flags, cutoff=0.7)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        commands = action.choices if isinstance(action, argparse._SubParsersAction) else {}
        if commands and value not in commands and (hint := did_you_mean(value, commands)):
            self.error(f"there is no command named {value}.{hint}")
        super()._check_value(action, value)
