"""The `RectifiedGaussian` PyMC distribution."""

import logging
from typing import Any

import numpy as np
from pymc.distributions.distribution import Continuous

import pymc_nnbm.step.reflective_slice  # noqa: F401  (registers the step with PyMC)
from pymc_nnbm.containers.columns import convert_table
from pymc_nnbm.distributions import arguments
from pymc_nnbm.distributions.log_density import Parameters
from pymc_nnbm.distributions.variable import RectifiedGaussianRV, select_box_transform


class _Variable(RectifiedGaussianRV):
    """Defined in this module so that unpickling a model imports it, which registers the step."""


class RectifiedGaussian(Continuous):
    r"""The nonnegative Boltzmann machine: exp(-x'Ax/2 + b'x) / Z in a box (Eq. 2 to 4).

    It is a truncated normal if A is positive definite, and can have many modes otherwise.
    It has no point mass at zero.

    Parameters
    ----------
    A : tensor_like of shape (..., n, n)
        Symmetric, and may be indefinite if Z is finite. It may be a SciPy or PyTensor sparse
        matrix, a scalar multiple such as ``tau * pytensor.sparse.as_sparse(Q)``, or a sum of those.
    b : tensor_like of shape (..., n), default 0
    mu, cov, tau, chol : tensor_like
        Instead of A and b: the parameters of the untruncated normal, as for `pm.MvNormal`.
    lower, upper : tensor_like of shape (..., n), or scalar
        The box, by default x >= 0. Bounds may be infinite, and equal bounds fix a coordinate.
    constraints : scipy.optimize.LinearConstraint or a list of them, optional
        Applied to every row, in addition to the bounds. Equal limits define an equality f'x = g.
        Z then integrates over delta(f'x - g), as the density of `pm.Dirichlet` does.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model():
    ...     x = RectifiedGaussian("x", A=[[1, 2], [2, 1]], b=[1, 1])
    >>> round(float(pm.logp(x, [0.0, 0.0]).eval()), 4)
    -1.0161
    """

    rv_type = RectifiedGaussianRV
    rv_op = _Variable.rv_op

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> Any:
        kwargs = arguments.bind_call(cls.dist, args, kwargs)
        is_observed = kwargs.get("observed") is not None
        if is_observed:
            kwargs["observed"] = convert_table(kwargs["observed"])
            # PyMC gives imputed entries no transform, and NUTS would diverge at the bounds.
            bounds = (
                arguments.to_checked_tensor(k, kwargs[k], infinite=True) for k in ("lower", "upper")
            )
            kwargs.setdefault("default_transform", select_box_transform(*bounds))
        rv = super().__new__(cls, name, named=True, **kwargs)
        if not is_observed and rv.owner.op.get_parameters(*rv.owner.inputs).has_costly_constant:
            logging.getLogger("pymc").info(
                f"The model's logp leaves out a constant, the fixed term of log Z of {name}, which "
                "is expensive to estimate at this size. Sampling does not need it."
            )
        return rv

    @classmethod
    def dist(
        cls,
        A: Any = None,
        b: Any = None,
        *,
        mu: Any = None,
        cov: Any = None,
        tau: Any = None,
        chol: Any = None,
        lower: Any = 0.0,
        upper: Any = np.inf,
        constraints: Any = None,
        **kwargs: Any,
    ) -> Any:
        matrix, location, lower, upper = arguments.parse_tensors(
            arguments.to_precision,
            kwargs.get("shape"),
            A=A,
            b=b,
            mu=mu,
            cov=cov,
            tau=tau,
            chol=chol,
            lower=lower,
            upper=upper,
        )
        parameters = Parameters(matrix, location, lower, upper, centered=A is None)
        if (region := arguments.build_region(constraints, lower, upper)) is None:
            arguments.check_fixed_parameters(parameters)
        else:
            kwargs["region"] = arguments.set_initial_point(
                parameters._replace(region=region), region
            )
        return super().dist(parameters.inputs, storage=type(matrix), centered=A is None, **kwargs)
