"""The dependency lists in pyproject.toml."""

import ast
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import pymc_nnbm

PACKAGE = Path(pymc_nnbm.__file__).parent
PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(text) for text in PROJECT["dependencies"]]
DISTRIBUTION_NAMES = {"sklearn": "scikit-learn"}


def find_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_third_party_import_is_declared():
    for path in PACKAGE.rglob("*.py"):
        declared = {requirement.name for requirement in REQUIREMENTS}
        # A JAX module is imported only once the user has loaded JAX.
        if "jax" in path.stem:
            declared |= {Requirement(text).name for text in PROJECT["optional-dependencies"]["jax"]}
        modules = {name.partition(".")[0] for name in find_imports(path)}
        modules -= {*sys.stdlib_module_names, "pymc_nnbm"}
        assert {DISTRIBUTION_NAMES.get(name, name) for name in modules} <= declared, path


@pytest.mark.parametrize("name", ["pymc", "pytensor", "numba", "threadpoolctl"])
def test_private_apis_have_an_upper_bound_that_admits_the_installed_version(name):
    requirements = [requirement for requirement in REQUIREMENTS if requirement.name == name]
    assert all("<" in {clause.operator for clause in v.specifier} for v in requirements)
    (active,) = (v for v in requirements if v.marker is None or v.marker.evaluate())
    assert version(name) in active.specifier
