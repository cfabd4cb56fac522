"""The README, the manual, the docstrings and the examples all run."""

import doctest
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pymc_nnbm

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    pytest.param(path, marks=pytest.mark.slow, id=path.name)
    for path in sorted(ROOT.glob("docs/*.md"))
    if BLOCK.search(path.read_text())
]
RELEASED = sorted(ROOT.glob("tests/manual_0.1.0/*.md"))
EXAMPLES = sorted(path for path in ROOT.glob("examples/*.py") if "parse_args()" in path.read_text())


def run_page(page, directory):
    """Run the code of `page` from a file, because numba caches a kernel by its source file."""
    blocks, script = BLOCK.findall(page.read_text()), directory / "page.py"
    assert blocks
    script.write_text("".join(blocks))
    namespace = runpy.run_path(str(script))
    if "idata" in namespace:
        assert namespace["nnbm"].diagnose(namespace["idata"]).summary["r_hat"].max() < 1.05
    plt.close("all")


@pytest.mark.parametrize("page", [pytest.param(ROOT / "README.md", id="README.md"), *PAGES])
def test_pages_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", RELEASED, ids=lambda page: page.name)
def test_the_released_manual_still_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"auto\w+:: (\w+)", (ROOT / "docs/api.md").read_text())
    assert sorted(listed) == sorted(pymc_nnbm.__all__)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_are_in_the_gallery_and_use_public_names(path):
    gallery = (ROOT / "docs/gallery.md").read_text()
    assert f"examples/{path.name}" in gallery and f"figures/{path.stem}.png" in gallery
    assert not re.search(r"pymc_nnbm\.\w|from pymc_nnbm|\w\._[a-z]", path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        "functions",
        "integrals",
        "distributions.censored",
        "distribution",
        "step.reflective_slice",
        "estimator",
        "diagnostics",
    ],
)
def test_docstrings_run(module):
    failed, attempted = doctest.testmod(import_module(f"pymc_nnbm.{module}"))
    assert attempted and not failed


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(path), run_name="__main__")
    assert plt.imread(tmp_path / f"{path.stem}.png").std() > 0.05
    plt.close("all")
