"""The private APIs, patches and version differences of PyMC 5 (PyTensor 2) and 6 (PyTensor 3)."""

import inspect
import traceback
from functools import wraps
from typing import Any

import pymc as pm
import pytensor.sparse as pts
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.step_methods.compound import CompoundStep, flatten_steps
from pytensor.compile import optdb
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node, clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from scipy import sparse

PYMC_5 = pm.__version__.startswith("5.")

# Private single-dispatch functions, on which an Op registers its rules.
dispatch_default_transform, dispatch_logprob = _default_transform, _logprob
dispatch_support_point, dispatch_vectorize_node = _support_point, _vectorize_node

if PYMC_5:
    # PyMC applies the "canonicalize" rewrites before it takes gradients, and PyTensor 2 then loops
    # forever on 0 / x, which any b = 0 can produce. The rewrite keeps its compilation-time tags.
    optdb["canonicalize"].remove_tags("local_zero_div", "canonicalize")


def to_sparse_constant(matrix: Any) -> Any:
    """Convert any SciPy sparse `matrix` to a constant. PyTensor accepts only some formats."""
    return pts.as_sparse(sparse.csr_matrix(matrix, copy=True))


def _wrap_multiply(multiply: Any) -> Any:
    """Extend the operator method `multiply` to a scalar tensor times a SciPy sparse matrix."""

    @wraps(multiply)
    def multiply_operands(self: Any, other: Any) -> Any:
        if sparse.issparse(other) and not self.ndim:
            return to_sparse_constant(other) * self
        return multiply(self, other)

    return multiply_operands


# `tau * Q` is evaluated before the distribution receives it, and PyTensor raises for a SciPy Q. It
# has no hook that keeps the product sparse. The patch affects only that case.
TensorVariable.__mul__ = _wrap_multiply(TensorVariable.__mul__)
TensorVariable.__rmul__ = _wrap_multiply(TensorVariable.__rmul__)


class PortableOp(Op):
    """An Op for both PyTensor versions. Subclasses define `pullback`, `compute_output_shapes`."""

    def compute_output_shapes(self, node: Any, shapes: Any) -> list[Any]:
        """Return the symbolic shape of each output of `node`, given the input `shapes`."""
        raise NotImplementedError

    if PYMC_5:

        def L_op(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
            return self.pullback(inputs, outputs, cotangents)

        def infer_shape(self, fgraph: Any, node: Any, shapes: Any) -> list[Any]:
            return self.compute_output_shapes(node, shapes)

    else:

        def infer_shape(self, node: Any, shapes: Any) -> list[Any]:  # type: ignore[misc]
            return self.compute_output_shapes(node, shapes)


def infer_output_shapes(node: Any, input_shapes: list[Any]) -> list[Any]:
    """Return the Op's symbolic output shapes. Raises `NotImplementedError` if it has no rule."""
    if not hasattr(node.op, "infer_shape"):
        raise NotImplementedError
    # Before PyTensor 3, and in Ops that were written for it, the first argument is a graph.
    extra_count = len(inspect.signature(node.op.infer_shape).parameters) - 2
    return node.op.infer_shape(*[None] * extra_count, node, input_shapes)


def draw_seed(rng: Any) -> tuple[Any, Any]:
    """Return the next state of the symbolic generator `rng`, and a seed of two integers."""
    if PYMC_5:
        return tuple(pt.random.integers(0, 2**31 - 1, size=2, rng=rng).owner.outputs)
    return pt.random.integers(0, 2**31 - 1, size=2, rng=rng, return_next_rng=True)


def draw_standard_normals(rng: Any, shape: Any) -> tuple[Any, Any]:
    """Return the next state of the symbolic generator `rng`, and N(0, 1) draws of this `shape`."""
    if PYMC_5:
        return tuple(pt.random.normal(size=shape, rng=rng).owner.outputs)
    return pt.random.normal(size=shape, rng=rng, return_next_rng=True)


class ChainHooks:
    """Calls `begin_chain` once per chain: from `set_rng` in PyMC 5, `setup_chain` in PyMC 6."""

    def begin_chain(self) -> None:
        raise NotImplementedError

    def set_rng(self, rng: Any) -> None:
        super().set_rng(rng)  # type: ignore[misc]
        self.begin_chain()

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)  # type: ignore[misc]
        self.begin_chain()


def lower_xtensors(outputs: list[Any]) -> list[Any]:
    """Return `outputs` with the labeled tensors of `pymc.dims` rewritten as unlabeled tensors."""
    if not any(hasattr(v.type, "dims") for v in ancestors(outputs)):
        return outputs
    outputs = [v.values if hasattr(v.type, "dims") else v for v in outputs]
    return rewrite_graph(clone_replace(outputs), include=("lower_xtensor",))


def copy_dims(variable: Any, tensor: Any) -> Any:
    """Return `tensor` with the dims of `variable`, or unchanged if `variable` has no dims."""
    if not hasattr(variable.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=variable.type.dims)


def _find_caller_locals(function_name: str, name: str) -> list[Any]:
    """Return the local `name` of each stack frame of `function_name`, innermost first."""
    frames = (v for v, _ in traceback.walk_stack(None) if v.f_code.co_name == function_name)
    return [frame.f_locals[name] for frame in frames if name in frame.f_locals]


def find_calling_model(rv: Any) -> Any:
    """Return the model for which PyMC is assigning a step method to `rv`, or None.

    PyMC does not pass it to `competence`, and the context model may be different or absent.
    """
    if models := _find_caller_locals("assign_step_methods", "model"):
        return models[0]
    model = pm.Model.get_context(error_if_none=False)
    return model if model is not None and rv in model.free_RVs else None


def is_external_nuts_requested() -> bool:
    """Return whether the calling `pm.sample` has a `nuts_sampler` of nutpie or JAX."""
    return not {None, "pymc"}.issuperset(_find_caller_locals("sample", "nuts_sampler")[:1])


def accept_nuts_options() -> None:
    """Keep the calling `pm.sample` from rejecting options for NUTS if it has no NUTS step."""
    for used_keys in _find_caller_locals("instantiate_steppers", "used_keys")[:1]:
        used_keys.add("nuts")


def find_sibling_steps() -> list[Any]:
    """Return the steps of the calling `CompoundStep`, which PyMC does not pass to chain setup."""
    callers = _find_caller_locals("set_rng", "self") + _find_caller_locals("setup_chain", "self")
    return [step for v in callers if isinstance(v, CompoundStep) for step in flatten_steps(v)]


def get_competence(step_class: Any, rv: Any) -> int:
    """Return the `Competence` of `step_class` for `rv`, whichever signature its method has."""
    return max(step_class._competence(rv, True))
