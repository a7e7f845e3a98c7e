"""pyproject.toml declares exactly the packages that the source and the tests import."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support.shared import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE = [*PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], "scripts"]
TESTS = ["tests", "ptf_tests"]


def names(requirements):
    return {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in requirements}


def imported_by(folders):
    modules = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    ours = {*TESTS, "harness", *PYPROJECT["tool"]["importlinter"]["root_packages"]}
    providers = packages_distributions() | {"google": ["protobuf"]}  # a namespace package
    foreign = modules - ours - sys.stdlib_module_names
    return names(providers.get(module, [module])[0] for module in foreign)


def test_the_dependencies_are_what_the_source_imports():
    for_mininet = {"setuptools"}
    assert names(PYPROJECT["project"]["dependencies"]) == imported_by(SOURCE) | for_mininet


def test_the_test_extra_is_what_only_the_tests_import():
    project, for_ptf = PYPROJECT["project"], {"unittest-xml-reporting"}
    needed = imported_by(TESTS) - names(project["dependencies"])
    assert names(project["optional-dependencies"]["test"]) == needed | for_ptf
