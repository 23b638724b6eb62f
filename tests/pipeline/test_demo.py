"""`eqdv demo`, in the checkout and as users install it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from eqdv.pipeline import demo
from support.jvm import CHECKOUT
from support.product import EQDV, convert_and_compare

SETUPTOOLS = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]
FOLDERS = list(SETUPTOOLS["package-dir"].values())


def expected_rows(*later):
    rows = {row[0]: row for row in demo.FIRST_ROWS}
    for upserts, deletes in [*demo.CHECKPOINTS, *later]:
        rows = {key: row for key, row in rows.items() if key not in deletes} | {row[0]: row for row in upserts}
    return sorted(rows.values())


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def check_demo(command, folder):
    """With no configuration, and no Java or anything else on the PATH."""
    folder.mkdir()
    done = run(command, "demo", cwd=folder, env={"HOME": str(folder), "TMPDIR": str(folder), "PATH": str(folder)})

    _, _, refused, started, followed, main, tag, feed = re.split(r"^\d\. .*", done.stdout, flags=re.MULTILINE)
    assert "PyIceberg does not yet support equality deletes" in refused
    assert re.search(r"\$ eqdv stream .*Replaced 2 equality .*Compacted .*Expired ", started, re.DOTALL)
    assert "Replaced 1 equality delete file with 1 position" in followed
    rows = [demo.COLUMNS, *([str(value) for value in row] for row in expected_rows(demo.WHILE_RUNNING))]
    for step in (main, tag):
        assert [line.split() for line in step.strip().split("\n\n")[-1].splitlines()] == rows
    assert [line.split() for line in feed.strip().splitlines()[2:]] == [
        ["DELETE", "5", "clock", "placed"],
        ["UPDATE_BEFORE", "2", "lamp", "paid"],
        ["UPDATE_AFTER", "2", "lamp", "shipped"],
        ["INSERT", "6", "desk", "placed"],
    ]
    assert done.stderr == ""
    assert list(folder.iterdir()) == []


def source_files():
    return {path.relative_to(CHECKOUT) for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*.py")}


def test_the_demo_needs_no_set_up_and_leaves_nothing_behind(tmp_path):
    check_demo(EQDV, tmp_path / "an empty földer")


def test_java_agrees_that_the_demos_table_holds_its_changes_as_equality_deletes(warehouse, tmp_path):
    (tmp_path / "demo").mkdir()
    with demo.new_catalog(tmp_path / "demo") as catalog:
        table = warehouse.register("db.demo", demo.make_table(catalog).load().location)

    assert table.rows() == expected_rows()
    assert len(table.equality_deletes()) == len(demo.CHECKPOINTS)
    convert_and_compare(warehouse, table)


def test_every_source_folder_is_a_listed_package():
    assert {".".join(["eqdv", *path.parent.parts]) for path in source_files()} == set(SETUPTOOLS["packages"])


@pytest.mark.slow
def test_the_demo_runs_outside_the_checkout_from_a_wheel_and_from_a_git_url(tmp_path):
    # A copy, so that uncommitted work counts, and the build leaves nothing in the checkout.
    source, venv = tmp_path / "source", tmp_path / "venv"
    for folder in FOLDERS:
        shutil.copytree(CHECKOUT / folder, source / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words, cwd=source, env=alone)
    run(sys.executable, "-m", "venv", venv)
    pip = [venv / "bin" / "python", "-m", "pip", "--disable-pip-version-check"]
    install = [*pip, "install", "--no-compile", "-c", CHECKOUT / "constraints.txt"]

    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"eqdv/{path}" for path in [*source_files(), *(f"{folder}/py.typed" for folder in FOLDERS)]}

    for number, requirement in enumerate([wheel, f"git+{source.as_uri()}"]):
        run(*install, requirement)
        check_demo(venv / "bin" / "eqdv", tmp_path / f"run-{number}")
        run(*pip, "uninstall", "--yes", "eqdv")
