"""Integrals over the support: log Z, normal probabilities and moments, each with its error."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_nnbm.approximations.reduction import Quadratic
from pymc_nnbm.density.constraints.rows import to_constraint_list
from pymc_nnbm.kernels.special.gaussian import LOG_SQRT_2PI
from pymc_nnbm.normalizer.constrained import (
    estimate_constrained_log_z,
    estimate_constrained_moments,
)
from pymc_nnbm.normalizer.estimate import ROUNDING, estimate_rows
from pymc_nnbm.normalizer.moments import MeanAndCovariance, estimate_moments
from pymc_nnbm.normalizer.probability import estimate_log_probability
from pymc_nnbm.normalizer.result import LogNormalizer
from pymc_nnbm.validation import inputs
from pymc_nnbm.validation.inputs import Seed


def _warn_if_unconverged(quantity: str, converged: Any, errors: Any, tol: float) -> None:
    """Warn with the largest of `errors` among the rows that have not `converged`."""
    if not converged.all():
        error, remedy = errors[~converged].max(), "Raise tol, or average over several seeds."
        if np.isinf(error):
            remedy = "Chains do not mix on this density. Check a long `sample` with `diagnose`."
        warnings.warn(
            f"{quantity} has a standard error of {error:.2g} at the cost limit, above tol={tol:g}. "
            + remedy,
            RuntimeWarning,
            stacklevel=3,
        )


def log_normalizer(
    A: Any = None,
    b: ArrayLike | None = None,
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    constraints: Any = None,
    tol: float = 0.01,
    random_seed: Seed = None,
) -> LogNormalizer:
    """Estimate log Z, where Z is the integral of exp(-x'Ax/2 + b'x) over the box (Eq. 4).

    Parameters
    ----------
    A, b, mu, cov, tau, chol, lower, upper, constraints, random_seed
        As for `sample`, so A = inv(cov) and b = A mu. A sparse A is made dense.
        An equality f'x = g puts the factor delta(f'x - g) into the integral.
    tol : float
        The required standard error. If the cost limit is reached first, the call warns and the
        result has `converged=False`.

    Returns
    -------
    LogNormalizer
        With `value`, `stderr`, `converged` and `method`. For a batch, each is an array.

    Examples
    --------
    >>> round(log_normalizer([[2, -1], [-1, 2]], [1, -1]).value, 6)
    0.387392
    """
    tol = inputs.validate_tolerance(tol)
    arguments = inputs.parse_arguments(
        A=A,
        b=b,
        lower=lower,
        upper=upper,
        mu=mu,
        cov=cov,
        tau=tau,
        chol=chol,
        dense=True,
        constraints=constraints,
    )
    rng = np.random.default_rng(random_seed)
    if arguments.region is None:
        target, _, log_density_offset = arguments.build_centered_target()
        value, stderr, converged, method = estimate_rows(target, tol, rng)
    else:
        quadratic = Quadratic(*arguments.build_quadratic())
        value, stderr, converged, method = estimate_constrained_log_z(
            quadratic, arguments.region, tol, rng
        )
        log_density_offset = quadratic.peak_log_density
    _warn_if_unconverged("log Z", converged, stderr, tol)
    fields = (
        value + log_density_offset,
        stderr + ROUNDING * np.abs(log_density_offset),
        converged,
        method,
    )
    return LogNormalizer(*map(arguments.restore_batch_shape, fields))


def log_probability(
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    constraints: Any = None,
    tol: float = 0.01,
    random_seed: Seed = None,
) -> LogNormalizer:
    """Estimate log P(lower <= x <= upper) for a normal x, however far in the tail the box lies.

    Parameters
    ----------
    mu : array_like of shape (..., n), default 0
    cov, tau, chol : array_like of shape (..., n, n)
        Exactly one, as for `pm.MvNormal`. `cov` and `chol` may be singular.
    lower, upper : float or array_like of shape (..., n)
        The box, by default x >= 0. None is no bound, so `lower=None` gives the log CDF at `upper`.
    constraints : scipy.optimize.LinearConstraint or a list of them, optional
        Additional constraints on x, which require a positive definite covariance. With equalities
        F x = g, or equal bounds, P is the density of F x at g times the conditional probability
        of the other constraints.
    tol : float
        The required standard error of log P, which is the relative error of P. If the cost limit
        is reached first, the call warns and the result has `converged=False`.
    random_seed : int or Generator, optional

    Returns
    -------
    LogNormalizer
        With `value`, `stderr`, `converged` and `method`. For a batch, each is an array. If any
        argument is a PyTensor variable, `value` is a differentiable tensor for use in a model, and
        `stderr` and `converged` are None. The covariance must then be positive definite.

    Examples
    --------
    >>> result = log_probability(cov=[[1, 0.5], [0.5, 1]], lower=[[0, 0], [5, 5]])
    >>> result.value.round(3)
    array([ -1.099, -20.916])
    """
    tol = inputs.validate_tolerance(tol)
    keywords = {"lower": lower, "upper": upper, "mu": mu, "cov": cov, "tau": tau, "chol": chol}
    if inputs.is_symbolic(list(keywords.values())):
        if to_constraint_list(constraints):
            raise ValueError(
                "With PyTensor variables, log_probability takes no constraints. For bounds on "
                "F x with independent rows of F, pass mu=F @ mu and cov=F @ cov @ F.T."
            )
        from pymc_nnbm.distributions.censored import build_log_probability

        return LogNormalizer(build_log_probability(tol, **keywords), None, None, "graph")
    arguments = inputs.parse_arguments(**keywords, dense=True, constraints=constraints)
    rng = np.random.default_rng(random_seed)
    if arguments.region is None:
        box = arguments.support.shift_origin(
            arguments.vector + np.zeros((len(arguments.matrix), 1))
        )
        result = estimate_log_probability(
            arguments.compute_covariance(), box.lower, box.upper, tol, rng
        )
    else:
        normal, n = Quadratic(*arguments.build_quadratic()), arguments.vector.shape[1]
        result = estimate_constrained_log_z(normal, arguments.region, tol, rng)
        value = result.value + np.linalg.slogdet(normal.matrix.entries)[1] / 2 - n * LOG_SQRT_2PI
        result = result._replace(
            value=np.minimum(value, 0 if arguments.region.dimension == n else np.inf)
        )
    _warn_if_unconverged("log P", result.converged, result.stderr, tol)
    return LogNormalizer(*map(arguments.restore_batch_shape, result))


def moments(
    A: Any = None,
    b: ArrayLike | None = None,
    *,
    mu: ArrayLike | None = None,
    cov: Any = None,
    tau: Any = None,
    chol: Any = None,
    lower: ArrayLike | None = 0.0,
    upper: ArrayLike | None = np.inf,
    constraints: Any = None,
    tol: float = 0.01,
    random_seed: Seed = None,
) -> MeanAndCovariance:
    """Estimate the mean and covariance of exp(-x'Ax/2 + b'x) / Z in the box.

    They are computed without sampling if A is diagonal or n <= 3.

    Parameters
    ----------
    A, b, mu, cov, tau, chol, lower, upper, constraints, random_seed
        As for `sample`. A sparse A is made dense.
    tol : float
        The required standard error of each mean, as a fraction of that coordinate's standard
        deviation. If the cost limit is reached first, the call warns and `converged` is False.

    Returns
    -------
    MeanAndCovariance
        With `mean`, `covariance`, `mean_stderr`, `covariance_stderr` and `converged`.

    Examples
    --------
    >>> moments(mu=[0, 0], cov=[[1, 0.5], [0.5, 1]]).mean.round(4)
    array([0.8976, 0.8976])
    """
    tol = inputs.validate_tolerance(tol)
    arguments = inputs.parse_arguments(
        A=A,
        b=b,
        lower=lower,
        upper=upper,
        mu=mu,
        cov=cov,
        tau=tau,
        chol=chol,
        dense=True,
        constraints=constraints,
    )
    rng, origin = np.random.default_rng(random_seed), np.zeros(1)
    if arguments.region is None:
        target, origin, _ = arguments.build_centered_target()
        result = estimate_moments(target, tol, rng)
    else:
        result = estimate_constrained_moments(
            Quadratic(*arguments.build_quadratic()), arguments.region, tol, rng
        )
    sd = np.sqrt(np.maximum(np.einsum("rii->ri", result.covariance), 1e-300))
    _warn_if_unconverged("A standardized mean", result.converged, result.mean_stderr / sd, tol)
    mean = result.mean + origin
    result = result._replace(mean=mean, mean_stderr=result.mean_stderr + ROUNDING * np.abs(mean))
    return MeanAndCovariance(*map(arguments.restore_batch_shape, result))
