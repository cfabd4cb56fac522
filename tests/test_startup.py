"""Compilation in a new process, and the location and keys of the kernel cache."""

import os
import pkgutil
import shutil
import subprocess
import sys
from importlib import import_module
from inspect import getfile
from pathlib import Path

import pytest
from numba.extending import is_jitted

import pymc_nnbm

SAMPLE = "import pymc_nnbm as nnbm; nnbm.sample([[1.0]], [0.0], draws=5, progressbar=False)"


def run_and_get_stderr(code, **environment):
    base_environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent.parent,
        env=base_environment | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_importing_compiles_nothing(tmp_path):
    code = "import pymc_nnbm as nnbm; [getattr(nnbm, name) for name in nnbm.__all__]"
    assert "compiling" not in run_and_get_stderr(code, NUMBA_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.glob("*/*.nbi"))


@pytest.mark.slow
def test_only_the_first_process_compiles_and_only_what_it_uses(tmp_path):
    assert "compiling" in run_and_get_stderr(SAMPLE, NUMBA_CACHE_DIR=str(tmp_path))
    compiled = {path.name.split(".")[0] for path in tmp_path.glob("*/*.nbi")}
    assert "sweep" in compiled and not compiled & {
        "exact_hmc",
        "billiard",
        "independence_metropolis",
        "quadrature",
    }
    assert "compiling" not in run_and_get_stderr(SAMPLE, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
def test_sampling_works_without_a_cache_directory():
    assert "compiling" in run_and_get_stderr(
        SAMPLE, NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator"
    )


def test_sampling_works_with_jit_disabled():
    code = "import pymc_nnbm as nnbm; [getattr(nnbm, name) for name in nnbm.__all__]; "
    code += (
        "x = nnbm.sample([[2, -1], [-1, 2]], [1, -1], draws=500, random_seed=0).posterior['x']; "
    )
    code += "assert abs(x[..., 0].mean() - 0.9718) < 0.08"
    assert "compiling" not in run_and_get_stderr(code, NUMBA_DISABLE_JIT="1")


@pytest.mark.slow
def test_an_edit_to_a_callee_invalidates_its_cached_callers(tmp_path):
    shutil.copytree(Path(pymc_nnbm.__file__).parent, tmp_path / "pymc_nnbm")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {SAMPLE}"
    run_and_get_stderr(code, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    with (tmp_path / "pymc_nnbm/kernels/special/univariate.py").open("a") as file:
        file.write("\n\n@inlined\ndef draw_univariate(a, h, lower, upper, rng):\n    return 7.0\n")
    code = (
        code.replace("nnbm.sample(", "x = nnbm.sample(") + "; assert x.posterior['x'].mean() == 7"
    )
    assert "compiling" in run_and_get_stderr(code, NUMBA_CACHE_DIR=str(tmp_path / "cache"))


def test_an_edit_to_a_move_changes_the_cache_key_of_its_callers(tmp_path):
    package = tmp_path / "pymc_nnbm"
    shutil.copytree(
        Path(pymc_nnbm.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "
        "from pymc_nnbm.sampling.moves.exact_hmc import _run_trajectory; "
        "print(_run_trajectory._cache._impl.filename_base, file=sys.stderr)"
    )
    original_key = run_and_get_stderr(code)
    with (package / "sampling/moves/trajectories.py").open("a") as file:
        file.write("# An edit.\n")
    assert run_and_get_stderr(code) != original_key


def test_the_cache_key_covers_every_callee():
    kernel_directory, call_count = Path(pymc_nnbm.__file__).parent / "kernels", 0
    for module in pkgutil.walk_packages(pymc_nnbm.__path__, "pymc_nnbm."):
        if module.name.endswith("jax_ops"):
            continue
        for caller in filter(is_jitted, vars(import_module(module.name)).values()):
            function = caller.py_func
            referenced = (function.__globals__.get(name) for name in function.__code__.co_names)
            for callee in filter(is_jitted, referenced):
                directory = Path(getfile(callee.py_func)).parent
                assert directory == Path(getfile(function)).parent or directory.is_relative_to(
                    kernel_directory
                )
                call_count += 1
    assert call_count > 100


def test_inlined_helpers_that_python_calls_are_cached(tmp_path):
    code = "from pymc_nnbm.kernels.mcmc import trajectory; trajectory.estimate_reflection_cost(3)"
    assert "compiling" in run_and_get_stderr(code, NUMBA_CACHE_DIR=str(tmp_path))
    assert "compiling" not in run_and_get_stderr(code, NUMBA_CACHE_DIR=str(tmp_path))
