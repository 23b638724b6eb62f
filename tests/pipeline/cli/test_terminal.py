"""The commands on a terminal of 80 columns: what they print fits, and long work shows its progress."""

import contextlib
import os
import pty
import re
import shlex
import termios
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from eqdv.pipeline.cli import layout
from eqdv.pipeline.cli.main import main
from support.fleet import with_backlog
from support.product import convert, eqdv

WIDTH = 80


def on_terminal(warehouse, *words, streams=("stdout", "stderr")):
    """All that the command writes to the terminal, without the control sequences."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, WIDTH))

    def read():
        chunks = []
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:  # The end is an error on Linux.
            while chunk := reader.read(4096):
                chunks.append(chunk)
        return b"".join(chunks).decode()

    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read)
        with (
            open(terminal, "w", encoding="utf-8") as file,
            mock.patch.dict(os.environ, warehouse.env | {"TERM": "xterm", "COLUMNS": str(WIDTH)}),
            mock.patch.multiple("sys", **dict.fromkeys(streams, file)),
            contextlib.suppress(SystemExit),
        ):
            main([str(word) for word in words])
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.result())


@pytest.fixture
def wordy(warehouse):
    table = with_backlog(warehouse, "warehouse_europe.customer_orders", {"eqdv.afterage": "5m"})
    with_backlog(warehouse, "warehouse_europe.users", {"eqdv.after-age": "soon"})
    convert(warehouse, table, tag="clean")
    table.set_properties({"eqdv.min-input-files": 2})
    return table


def test_no_line_is_too_wide_and_no_word_is_cut_or_lost(warehouse, wordy):
    name = wordy.name
    for words in (
        ["status", name],
        ["history", name, "--all"],
        ["verify", name],
        ["peek", name, "id=1"],
        ["check", name],
    ):
        shown = on_terminal(warehouse, *words, streams=["stdout"]).splitlines()
        assert [line for line in shown if len(line) > WIDTH and len(line.split()) > 1] == []
        if words[0] in ("verify", "peek"):  # The others print ages, or drop a heading.
            assert " ".join(shown).split() == eqdv(warehouse, *words).stdout.split()
    shown = on_terminal(warehouse, "status", "warehouse_europe.*", "--max-lag", "1h")
    assert max(map(len, shown.splitlines())) <= WIDTH
    assert re.search(r"warehouse_europe.users +FAILED .*\n +configuration", shown)
    assert len(on_terminal(warehouse, "status", name, "--json", streams=["stdout"]).splitlines()) == 1


@pytest.mark.parametrize("command", ["convert", "stream", "compact", "expire", "verify"])
def test_help_breaks_no_flag_at_a_hyphen(warehouse, command):
    assert not re.search(r"\w-\r\n", on_terminal(warehouse, command, "--help"))


def test_a_command_that_is_too_long_for_a_line_can_still_be_pasted():
    command = "eqdv compact 'a table  with spaces' --staging-branch staging --target-branch other --catalog production"
    lines = list(layout.wrap(f"  Run               {command}", 60))
    assert max(map(len, lines)) <= 60
    assert all(line.endswith(" \\") for line in lines[:-1])
    assert shlex.split("\n".join(lines).replace("\\\n", "")) == ["Run", *shlex.split(command)]
    assert list(layout.wrap("It is wrong. Run `eqdv upgrade db.t`.", 30)) == [
        "It is wrong. Run",
        "  `eqdv upgrade db.t`.",
    ]


def test_a_long_word_gives_up_its_indent_and_a_flag_keeps_its_value():
    assert list(layout.wrap("  Kafka:  a.very.long.setting=1", 24)) == ["  Kafka:", "   a.very.long.setting=1"]
    assert list(layout.wrap("Resume with --from 12345.", 20)) == ["Resume with", "  --from 12345."]


def test_wide_characters_count_twice():
    assert list(layout.wrap("注文 注文 注文", 10)) == ["注文 注文", "  注文"]


@pytest.mark.parametrize(
    ("words", "phase"),
    [
        (["compact"], "Groups rewritten"),
        (["expire", "--older-than", "0s"], "Snapshots read"),
        (["verify", "--since", "1h"], "Commits checked"),
        (["changes", "--output", "events.parquet"], "Events written"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_stays_out_of_stdout(warehouse, wordy, capsys, monkeypatch, words, phase):
    monkeypatch.chdir(warehouse.root)
    shown = on_terminal(warehouse, words[0], wordy.name, *words[1:], "--json", streams=["stderr"])
    assert wordy.name in shown
    assert phase in shown
    assert len(capsys.readouterr().out.splitlines()) == 1
    assert phase not in eqdv(warehouse, words[0], wordy.name, *words[1:]).stderr
