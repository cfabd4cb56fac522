"""JAX dispatch of `CoreOp` as Python callbacks. Imported when a graph is compiled for JAX."""

from typing import Any

import jax
import numpy as np
from pytensor.link.jax.dispatch import jax_funcify

from pymc_nnbm.distributions.ops.box_probability import BoxProbability
from pymc_nnbm.distributions.ops.callbacks import CoreOp
from pymc_nnbm.distributions.ops.log_z import LogZ, LogZGradient


@jax_funcify.register(CoreOp)
def _funcify_core_op(op: CoreOp, **kwargs: Any) -> Any:
    def call_op(*inputs: Any) -> Any:
        shapes = op.infer_concrete_shapes([np.shape(v) for v in inputs])
        outputs = jax.pure_callback(
            lambda *values: op.compute_float_outputs(values),
            tuple(jax.ShapeDtypeStruct(shape, float) for shape in shapes),
            *jax.lax.stop_gradient(inputs),
            vmap_method="sequential",
        )
        return outputs if len(outputs) > 1 else outputs[0]

    return call_op


@jax_funcify.register(LogZ)
def _funcify_log_z(op: LogZ, **kwargs: Any) -> Any:
    """Return `op` with a custom JVP. NumPyro and BlackJAX cannot differentiate a callback."""
    log_z, gradient_op = jax.custom_jvp(_funcify_core_op(op)), LogZGradient(op.definite)

    @log_z.defjvp
    def _(inputs: Any, tangents: Any) -> Any:
        terms = zip(
            _funcify_core_op(gradient_op)(*inputs), tangents, gradient_op.core_ranks, strict=False
        )
        output_tangent = sum(
            (derivative * tangent).sum(tuple(range(-rank, 0)))
            for derivative, tangent, rank in terms
        )
        return log_z(*inputs), output_tangent

    return log_z


@jax_funcify.register(BoxProbability)
def _funcify_box_probability(op: BoxProbability, **kwargs: Any) -> Any:
    """Return `op` with a custom JVP, built from the gradients among its outputs."""
    probability = jax.custom_jvp(_funcify_core_op(op))

    @probability.defjvp
    def _(inputs: Any, tangents: Any) -> Any:
        outputs = _, cov_gradient, lower_gradient, upper_gradient = probability(*inputs)
        cov, lower, upper = tangents
        output_tangent = (
            (cov_gradient * cov).sum(-1) + lower_gradient * lower + upper_gradient * upper
        ).sum(-1)
        # The second derivatives are not implemented, so they are NaN rather than zero.
        return outputs, (output_tangent, *(derivative * np.nan for derivative in outputs[1:]))

    return probability
