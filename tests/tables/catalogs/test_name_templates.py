"""The names of mirrors and changelogs as templates, which let one flag or one property serve many tables."""

import pytest

from eqdv.tables.catalogs.names import check_template, expand_template, parse_name
from support.product import eqdv

SCHEMA = {"id": "long", "v": "string"}
BOTH = ("--mirror", "{namespace}.{table}_clean", "--changelog", "{namespace}.{table}_log")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("template", "source", "expected"),
    [
        ("clean.{table}", ("db", "t"), ("clean", "t")),
        ("`clean`.`{table}`", ("db", "t"), ("clean", "t")),
        ("other.{namespace}.{table}", ("db", "t"), ("other", "db", "t")),
        ("clean.{table}", ("db", "a.b`c"), ("clean", "a.b`c")),
        ("{namespace}.{table}_log", ("{table}", "{namespace}}"), ("{table}", "{namespace}}_log")),
        ("clean.{{{table}}}", ("db", "t"), ("clean", "{t}")),
        ("clean.{namespace}_{table}", ("a", "b", "t"), ("clean", "a_b_t")),
        # The namespace `finance` must not be taken for a catalog of that name.
        ("{namespace}_clean.{table}", ("finance", "b", "t"), ("prod", "finance", "b_clean", "t")),
        ("db.{{table}}", ("db", "t"), ("db", "{table}")),
    ],
)
def test_a_sources_name_stays_text(template, source, expected):
    assert parse_name(expand_template(check_template(template), "prod", source)) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["convert", "db.*", "--mirror", "db.clean"], "Write a template with {table}"),
        (["stream", "db.a", "db.b", "--changelog", "logs.{namespace}"], "Write a template with {table}"),
        (["convert", "db.*", "--changelog", "db.{{table}}"], "Write a template with {table}"),
        (["config", "db.*", "changelog=db.log"], "Write a template with {table}"),
        (["convert", "db.*", "--mirror", "db.{name}"], "'{name}' is no placeholder"),
        (["convert", "db.a", "--changelog", "db.{table"], "'{' is no placeholder"),
        (["config", "db.a", "mirror=db.{TABLE}"], "'{TABLE}' is no placeholder"),
        (["convert", "db.*", "--changelog", "{table}_log"], "has no namespace"),
    ],
)
def test_a_wrong_template_is_a_usage_error(warehouse, words, message):
    run = eqdv(warehouse, *words)
    assert (run.status, message in run.stderr) == (2, True), run.stderr


def upserted(warehouse, name, value):
    table = warehouse.create(name, SCHEMA)
    table.append([(1, "first"), (2, "first")])
    table.upsert(["id"], [(1, value)])
    return table


@slow
@pytest.mark.parametrize("given_as", ["flags", "properties"])
def test_a_pattern_gives_each_table_a_mirror_and_a_log_and_never_takes_those(warehouse, given_as):
    tables = [upserted(warehouse, name, name) for name in ("db.a", "db.{b}")]
    flags = BOTH if given_as == "flags" else ()
    if not flags:
        assert eqdv(warehouse, "config", "db.*", f"mirror={BOTH[1]}", f"changelog={BOTH[3]}").status == 0
    assert eqdv(warehouse, "convert", "db.*", *flags).status == 0
    changed = eqdv(warehouse, "config", "db.*", "enabled=true", "--json").json_lines
    assert [line["table"] for line in changed if line["outcome"] != "left-out"] == ["db.a", "db.{b}"]
    warehouse.load("db.a_log").set_properties({"eqdv.enabled": "true"})
    for table in tables:
        table.delete(["id"], [2])
    assert eqdv(warehouse, "convert", "db.*", *flags).status == 0

    assert len(warehouse.pyiceberg().list_tables("db")) == 6
    for table in tables:
        assert warehouse.load(f"{table.name}_clean").rows() == [(1, table.name)]
        assert [event[:3] for event in warehouse.load(f"{table.name}_log").rows()] == [(2, "first", "DELETE")]
    assert eqdv(warehouse, "status", "db.*", *flags).status == 0


@slow
@pytest.mark.parametrize("flag", ["--mirror", "--changelog"])
def test_a_name_that_two_tables_expand_to_stays_with_the_first(warehouse, flag):
    first, second = (upserted(warehouse, f"{namespace}.t", namespace) for namespace in "ab")
    warehouse.pyiceberg().create_namespace("out")
    assert eqdv(warehouse, "convert", first.name, flag, "out.{table}").status == 0
    before = warehouse.load("out.t").rows()
    second.delete(["id"], [2])
    run = eqdv(warehouse, "convert", "[ab].*", flag, "out.{table}")
    assert (run.status != 0, "add {namespace} to its template" in run.stderr) == (True, True), run.stderr
    assert warehouse.load("out.t").rows() == before
