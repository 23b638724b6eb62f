"""The manual's examples run, and its reference is whole."""

import argparse
import dataclasses
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from pyiceberg.utils.config import Config

from eqdv import pipeline
from eqdv.pipeline import Report
from eqdv.pipeline.cli.main import build_parser
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.properties import SETTABLE, WRITTEN_BY_EQDV
from support.oracle import SqliteWarehouse
from support.product import eqdv

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "sh") + blocks(page, "console")).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:\$ )?eqdv (.*)", text, re.MULTILINE)]


@pytest.fixture
def shop(warehouse, tmp_path):
    """The catalog and table that the examples name."""
    with SqliteWarehouse(tmp_path / "prod", name="prod") as prod:
        table = prod.create("shop.orders", {"id": "long", "status": "string"})
        table.append([(1, "placed"), (2, "placed")])
        table.upsert(["id"], [(1, "paid")])
        yield SimpleNamespace(warehouse=prod, table=table, rows=table.rows())


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, shop):
    for words in commands(page):
        # These never end or need a cluster, and have tests of their own.
        if words[0] == "stream" or "--every" in words or "--" in words:
            build_parser().parse_args(words[: words.index("--")] if "--" in words else words)
        else:
            run = eqdv(shop.warehouse, *words)
            assert run.status == 0, (words, run.stderr)
    assert shop.table.rows() == shop.rows


# tests/engines/test_manual.py runs the examples for other engines.
EXAMPLES = {
    f"{page.stem}-{i}": code
    for page in PAGES
    if page.name != "engines.md"
    for i, code in enumerate(blocks(page, "python"), 1)
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_the_python_examples_run(code, shop):
    # PyIceberg reads its variables once, on import.
    with mock.patch.dict(os.environ, shop.warehouse.env), mock.patch("pyiceberg.catalog._ENV_CONFIG", Config()):
        exec(code, {})
    is_read_only = "import changes" in code or "ReadChanges" in code
    assert bool(shop.table.equality_deletes()) == is_read_only
    assert shop.table.rows() == shop.rows


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for command in action.choices.values() for flag in flags(command))
        yield from (flag for flag in action.option_strings if flag.startswith("--") and flag != "--help")


def test_the_reference_names_every_flag_and_no_other():
    documented = re.findall(r"(?<![\w-])--[a-z][a-z-]*", (ROOT / "docs/reference.md").read_text())
    assert set(documented) == set(flags(build_parser()))


def test_the_manual_names_every_export_and_property():
    python, text = (ROOT / "docs/python.md").read_text(), "".join(page.read_text() for page in PAGES)
    assert [name for name in pipeline.__all__ if not re.search(rf"\b{name}\b", python)] == []
    assert [key for key in (*SETTABLE, *WRITTEN_BY_EQDV) if f"`{key}" not in text] == []


def test_the_reference_names_every_field_of_a_report():
    text = (ROOT / "docs/reference.md").read_text()
    assert [field.name for field in dataclasses.fields(Report) if f"`{field.name}`" not in text] == []


def test_every_error_code_has_a_remedy_and_the_right_retryability():
    rows = re.findall(r"^\| (`.*`) \| (yes|no) \|", (ROOT / "docs/operating.md").read_text(), re.MULTILINE)
    documented = {code: answer == "yes" for codes, answer in rows for code in re.findall("`(.*?)`", codes)}
    assert documented == {code: EqdvError(code, "").retryable for code in Code}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
