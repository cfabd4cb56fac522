"""Each private API and patch of PyMC and PyTensor. These fail when either library changes one."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.step_methods.compound import Competence
from pytensor.graph.replace import vectorize_graph
from scipy import sparse

from pymc_nnbm import compat


def test_pymc_and_pytensor_use_the_private_dispatchers():
    rv = pm.HalfNormal.dist(2.0)
    op, inputs = rv.owner.op, rv.owner.inputs
    assert compat.dispatch_default_transform(op, rv) is pm.distributions.transforms.log
    assert compat.dispatch_support_point(op, rv, *inputs).eval() == 2
    logp = compat.dispatch_logprob(op, (pt.constant(1.0),), *inputs)
    assert logp.eval() == pm.logp(rv, 1.0).eval()
    x, batch = pt.vector(), pt.matrix()
    result = compat.dispatch_vectorize_node(x.sum().owner.op, x.sum().owner, batch)
    (output,) = getattr(result, "outputs", result)
    assert output.type == vectorize_graph(x.sum(), {x: batch}).type


def test_competence_is_available_for_any_step_class():
    assert (
        compat.get_competence(pm.BinaryGibbsMetropolis, pm.Bernoulli.dist(0.5)) == Competence.IDEAL
    )


def test_a_scalar_times_a_sparse_matrix_needs_the_patch():
    scale = pt.scalar()
    product = (scale * sparse.eye(2, format="csr")).eval({scale: 3.0})
    np.testing.assert_array_equal(product.toarray(), 3 * np.eye(2))
    code = "import pytensor.tensor as pt, scipy.sparse as s; pt.scalar() * s.eye(2, format='csr')"
    assert b"Error" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


def test_no_other_module_imports_a_private_name():
    for path in set(Path(compat.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not any(alias.name.startswith("_") for alias in node.names), path
