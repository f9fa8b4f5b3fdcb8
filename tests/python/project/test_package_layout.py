"""The rules that keep the Python package's subpackages apart."""

import ast

import pytest
from tiny import ROOT

PACKAGE = ROOT / "python/hyperexpert"
METHODS = ["shrinking", "healing", "evaluation", "distilling"]
ORDER = ["_engine", "runtime", "files", "ops", "engine", "models", "folder", "calibration"]
ORDER += ["prompts", "pipeline", *METHODS, "output", "cli"]
SOURCES = [path for path in PACKAGE.rglob("*.py") if not path.stem.startswith("__")]


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path):
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.split(".")[0]] if node.module else (n.name for n in node.names)


@pytest.mark.parametrize("part", ORDER[1:])
def test_a_part_imports_only_those_before_it_and_no_method_another(part):
    own = [path for path in SOURCES if part_of(path) == part]
    allowed = set(ORDER[: ORDER.index(METHODS[0] if part in METHODS else part)])
    assert 0 < len(own) <= 12
    assert {name for path in own for name in imported_parts(path)} <= allowed


def test_every_part_has_a_place_and_the_map_names_every_file():
    assert set(map(part_of, SOURCES)) == set(ORDER[1:])
    page = (ROOT / "docs/architecture.md").read_text()
    assert [path.name for path in SOURCES if f"{path.stem}.py" not in page] == []
