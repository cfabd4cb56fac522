"""Distributions for thresholded or censored observations of a multivariate normal."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.transforms import Transform
from pymc.pytensorf import floatX, normalize_rng_param
from pytensor.graph.basic import Variable
from pytensor.tensor.random.utils import normalize_size_param

from pymc_nnbm.compat import (
    dispatch_default_transform,
    dispatch_vectorize_node,
    draw_standard_normals,
)
from pymc_nnbm.containers.columns import to_numeric
from pymc_nnbm.distributions import arguments
from pymc_nnbm.distributions.ops.batching import vectorize_random_variable
from pymc_nnbm.distributions.ops.box_probability import BoxProbability, check_interval_count
from pymc_nnbm.distributions.scale import fold_constants, get_fixed_value
from pymc_nnbm.kernels.runtime.jit import Array
from pymc_nnbm.normalizer.batched import ROW_ERROR
from pymc_nnbm.normalizer.conditioned import find_intervals
from pymc_nnbm.validation import inputs


class _CensoredRV(SymbolicRandomVariable):
    """A normal passed through `apply_censoring`. Its parameters are mu, cov and its thresholds."""

    # NUTS, which uses the gradient, samples its parameters more efficiently than `ReflectiveSlice`.
    estimates_logp = True

    @staticmethod
    def apply_censoring(x: Any, *bounds: Any) -> Any:
        """Return the observed values for latent normal draws `x` of shape (..., n)."""
        raise NotImplementedError

    @classmethod
    def rv_op(cls, *parameters: Any, size: Any = None, rng: Any = None) -> Any:
        outer = [
            normalize_rng_param(rng),
            normalize_size_param(size),
            *map(pt.as_tensor, parameters),
        ]
        inner = inner_rng, inner_size, mu, cov, *bounds = [v.type() for v in outer]
        template = cls.apply_censoring(mu + cov[..., 0], *bounds)
        shape, static_shape = template.shape, template.type.shape
        if not rv_size_is_none(outer[1]):
            shape = (*inner_size, mu.shape[-1])
            static_shape = pt.zeros((*outer[1], outer[2].shape[-1])).type.shape
        next_rng, noise = draw_standard_normals(inner_rng, shape)
        x = mu + (pt.linalg.cholesky(cov) * noise[..., None, :]).sum(-1)
        draws = pt.specify_shape(floatX(cls.apply_censoring(x, *bounds)), static_shape)
        return cls(inputs=inner, outputs=[next_rng, draws])(*outer)


class MvProbitRV(_CensoredRV):
    name = "MvProbit"
    extended_signature = "[rng],[size],(n),(n,n),(n,k)->[rng],(n)"
    _print_name = ("MvProbit", r"\operatorname{MvProbit}")

    @staticmethod
    def apply_censoring(x: Any, *bounds: Any) -> Any:
        return (x[..., None] > bounds[0]).sum(-1)


class CensoredMvNormalRV(_CensoredRV):
    name = "CensoredMvNormal"
    extended_signature = "[rng],[size],(n),(n,n),(n),(n)->[rng],(n)"
    _print_name = ("CensoredMvNormal", r"\operatorname{CensoredMvNormal}")

    @staticmethod
    def apply_censoring(x: Any, *bounds: Any) -> Any:
        return pt.clip(x, *bounds)


class _ObservedOnlyTransform(Transform):
    """Raises if a sampler would treat the point masses as a density. Unused by forward draws."""

    name = "unobserved"

    def forward(self, value: Any, *node_inputs: Any) -> Any:
        return value

    def backward(self, value: Any, *node_inputs: Any) -> Any:
        return value

    def log_jac_det(self, value: Any, *node_inputs: Any) -> Any:
        raise NotImplementedError(
            "MvProbit and CensoredMvNormal need observed=. For a latent variable, use pm.MvNormal "
            "and threshold or clip it."
        )


dispatch_default_transform.register(_CensoredRV, lambda op, rv: _ObservedOnlyTransform())
dispatch_vectorize_node.register(_CensoredRV, vectorize_random_variable)


def _parse_parameters(shape: Any, allow_pinned: bool = False, **keywords: Any) -> list[Any]:
    """Return mu, cov, lower and upper as tensors, after validating those with known values."""
    cov, mu, lower, upper = arguments.parse_tensors(arguments.to_covariance, shape, **keywords)
    if (lower_value := get_fixed_value(lower)) is not None and (
        upper_value := get_fixed_value(upper)
    ) is not None:
        inputs.validate_bounds(
            lower_value, upper_value, lower_value.shape[-1], allow_pinned=allow_pinned
        )
    return [mu, cov.dense, lower, upper]


def build_log_probability(tol: float, **keywords: Any) -> Any:
    """Return the graph of `log_probability(tol=tol, **keywords)`."""
    mu, cov, lower, upper = _parse_parameters(None, allow_pinned=True, **keywords)
    if (ends := get_fixed_value(pt.stack(pt.broadcast_arrays(lower, upper)))) is not None:
        check_interval_count(find_intervals(*ends))
    return BoxProbability(min(tol, ROW_ERROR))(cov, lower - mu, upper - mu)[0]


def _parse_cutpoints(cutpoints: Any, n: Any) -> Any:
    """Return `cutpoints` as a tensor (..., n, k), after validating them if they are known."""
    cutpoints = pt.atleast_1d(arguments.to_checked_tensor("cutpoints", cutpoints, infinite=True))
    known = get_fixed_value(cutpoints)
    if known is not None and not (known.size and _is_increasing(known).all()):
        raise ValueError(f"cutpoints must increase along their last axis, but they are {known}.")
    if cutpoints.ndim > 1:
        inputs.check_length(
            "The second-to-last axis of cutpoints",
            *map(arguments.get_known_length, (cutpoints.shape[-2], n)),
        )
        return cutpoints
    return fold_constants(pt.alloc(cutpoints, n, cutpoints.shape[0]))


def _is_increasing(cutpoints: Any) -> Any:
    """Return where each cutpoint exceeds the previous one, or is an infinite placeholder."""
    return (cutpoints[..., 1:] > cutpoints[..., :-1]) | (cutpoints[..., 1:] >= np.inf)


def _compute_box_logp(value: Any, mu: Any, cov: Any, lower: Any, upper: Any, is_valid: Any) -> Any:
    """Return log P(lower <= x <= upper) for x ~ N(mu, cov), for each row of `value` (..., n).

    A NaN entry of `value` is unbounded. A row is -inf if `is_valid` is false for any other entry.
    """
    if not value.ndim or len({value.type.shape[-1], mu.type.shape[-1]} - {None}) > 1:
        raise ValueError(f"The value has shape {value.type.shape}, but mu has {mu.type.shape}.")
    is_missing = pt.isnan(value)
    lower, upper = (
        pt.switch(is_missing, -np.inf, lower) - mu,
        pt.switch(is_missing, np.inf, upper) - mu,
    )
    return pt.switch(
        pt.all(is_valid | is_missing, axis=-1), BoxProbability()(cov, lower, upper)[0], -np.inf
    )


def _is_at_bound(value: Any, bound: Any) -> Any:
    """Return where `value` equals `bound` or its float32 rounding.

    Data that were stored as float32 do not represent a bound such as 0.1 exactly.
    """
    return pt.eq(value, bound) | pt.eq(value, bound.astype("float32"))


class _CensoredDistribution(Distribution):
    """Base class that keeps NaN in `observed`, which PyMC would otherwise impute."""

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> Any:
        kwargs = arguments.bind_call(cls.dist, args, kwargs, observed_first=True)
        observed = kwargs.pop("observed", None)
        if observed is not None and not isinstance(observed, Variable):
            observed = pt.constant(floatX(np.asarray(to_numeric(observed), dtype=float)))
        if observed is not None and (known := get_fixed_value(observed)) is not None:
            cls.check_observed(known, **kwargs)
        return super().__new__(cls, name, observed=observed, **kwargs)

    @staticmethod
    def check_observed(values: Array, **parameters: Any) -> None:
        """Raise `ValueError` if the observed `values` are outside the support."""
        raise NotImplementedError


def _raise_if_invalid(is_invalid: Array, values: Array, reason: str) -> None:
    """Raise `ValueError` with `reason` for the first entry of `values` where `is_invalid`."""
    if is_invalid.any():
        index = tuple(int(i) for i in np.argwhere(is_invalid)[0])
        value = np.broadcast_to(values, is_invalid.shape)[index]
        raise ValueError(
            f"observed{list(index)} is {value:.15g}, {reason}, or NaN if it is missing."
        )


class MvProbit(_CensoredDistribution):
    """Correlated binary or ordinal outcomes: y counts the cutpoints below x, for x ~ N(mu, cov).

    x is integrated out, with an error of about 0.005 in each row's logp. NaN in `observed` marks a
    missing value, which is integrated out too. The scale of x is not identifiable, so `cov` should
    be a correlation matrix.

    Parameters
    ----------
    mu : tensor_like of shape (..., n), default 0
        The mean of x. It may differ between rows.
    cov, tau, chol : tensor_like of shape (..., n, n)
        Exactly one, as for `pm.MvNormal`.
    cutpoints : tensor_like of shape (k,) or (..., n, k), default [0]
        Increasing thresholds, for y from 0 to k. By default y is 1 where x > 0, and 0 elsewhere.
        For an outcome with fewer categories, fill the end of its row with infinity.

    Examples
    --------
    >>> import pymc as pm
    >>> y = MvProbit.dist(mu=0, cov=[[1, 0.5], [0.5, 1]])
    >>> np.exp(pm.logp(y, [[1, 1], [1, 0], [1, np.nan]]).eval()).round(3)
    array([0.333, 0.167, 0.5  ])
    """

    rv_type = MvProbitRV
    rv_op = MvProbitRV.rv_op

    @classmethod
    def dist(
        cls,
        mu: Any = 0.0,
        cov: Any = None,
        *,
        tau: Any = None,
        chol: Any = None,
        cutpoints: Any = None,
        **kwargs: Any,
    ) -> Any:
        keywords = {"mu": mu, "cov": cov, "tau": tau, "chol": chol, "cutpoints": cutpoints}
        mu, cov, *_ = _parse_parameters(kwargs.get("shape"), **keywords)
        cutpoints = inputs.bind_arguments(keywords).values.get("cutpoints", 0.0)
        return super().dist([mu, cov, _parse_cutpoints(cutpoints, cov.shape[-1])], **kwargs)

    @staticmethod
    def check_observed(values: Array, **parameters: Any) -> None:
        cutpoints = 0.0 if parameters["cutpoints"] is None else parameters["cutpoints"]
        cutpoints = pt.atleast_1d(arguments.to_tensor("cutpoints", cutpoints, infinite=True))
        if count := arguments.get_known_length(cutpoints.shape[-1]):
            is_invalid = ~np.isin(values, np.arange(count + 1)) & ~np.isnan(values)
            expected = "0 or 1" if count == 1 else f"an integer from 0 to {count}"
            _raise_if_invalid(is_invalid, values, f"but must be {expected}")
        check_interval_count(~np.isnan(np.atleast_1d(values)))

    def support_point(rv: Any, size: Any, mu: Any, cov: Any, cutpoints: Any) -> Any:
        return pt.full_like(rv, MvProbitRV.apply_censoring(mu, cutpoints))

    def logp(value: Any, mu: Any, cov: Any, cutpoints: Any) -> Any:
        count = cutpoints.shape[-1]
        lower, upper = (
            pt.switch(pt.eq(value[..., None], pt.arange(count) + k), cutpoints, 0).sum(-1)
            for k in (1, 0)
        )
        lower = pt.switch(pt.eq(value, 0), -np.inf, lower)
        upper = pt.switch(pt.eq(value, count), np.inf, upper)
        is_valid = pt.eq(value[..., None], pt.arange(count + 1)).any(-1) & (lower < upper)
        # With one cutpoint the axis is empty, and PyTensor's rewrites can make `all` false there.
        is_valid &= pt.eq((~_is_increasing(cutpoints)).sum(-1), 0)
        return _compute_box_logp(value, mu, cov, lower, upper, is_valid)


class CensoredMvNormal(_CensoredDistribution):
    """y = clip(x, lower, upper) for x ~ N(mu, cov). By default that is max(0, x).

    A value on a bound is censored, as in `pm.Censored`: x is at or beyond the bound. Censored
    and missing (NaN) entries are integrated out, with an error of about 0.005 in each row's logp.

    Parameters
    ----------
    mu : tensor_like of shape (..., n), default 0
        The mean of x. It may differ between rows.
    cov, tau, chol : tensor_like of shape (..., n, n)
        Exactly one, as for `pm.MvNormal`.
    lower, upper : tensor_like of shape (..., n), or scalar
        By default 0 and infinity. None means unbounded.

    Examples
    --------
    >>> import pymc as pm
    >>> y = CensoredMvNormal.dist(mu=0, cov=[[1, 0.5], [0.5, 1]], lower=0)
    >>> pm.logp(y, [[0, 0], [0, 1.5]]).eval().round(2)
    array([-1.1 , -3.69])
    """

    rv_type = CensoredMvNormalRV
    rv_op = CensoredMvNormalRV.rv_op

    @classmethod
    def dist(
        cls,
        mu: Any = 0.0,
        cov: Any = None,
        *,
        tau: Any = None,
        chol: Any = None,
        lower: Any = 0.0,
        upper: Any = np.inf,
        **kwargs: Any,
    ) -> Any:
        parameters = _parse_parameters(
            kwargs.get("shape"), mu=mu, cov=cov, tau=tau, chol=chol, lower=lower, upper=upper
        )
        return super().dist(parameters, **kwargs)

    @staticmethod
    def check_observed(values: Array, **parameters: Any) -> None:
        _raise_if_invalid(np.isinf(values), values, "but must be finite")
        is_censored = np.zeros(values.shape or 1, bool)
        for bound_name, violates in ("lower", np.less), ("upper", np.greater):
            bound = get_fixed_value(
                arguments.to_tensor(bound_name, parameters[bound_name], infinite=True)
            )
            if bound is not None and bound.shape[-1:] in ((), values.shape[-1:]):
                is_invalid = violates(values, bound) & (values != bound.astype(np.float32))
                _raise_if_invalid(
                    is_invalid,
                    values,
                    f"which is beyond {bound_name}. Pass the bound if it is censored",
                )
                is_censored = is_censored | (values == bound) | (values == bound.astype(np.float32))
        check_interval_count(is_censored)

    def support_point(rv: Any, size: Any, mu: Any, cov: Any, lower: Any, upper: Any) -> Any:
        return pt.full_like(rv, pt.clip(mu, lower, upper))

    def logp(value: Any, mu: Any, cov: Any, lower: Any, upper: Any) -> Any:
        at_lower, at_upper = _is_at_bound(value, lower), _is_at_bound(value, upper)
        point = pt.switch(at_lower, lower, pt.switch(at_upper, upper, value))
        box_lower, box_upper = (
            pt.switch(at_lower, -np.inf, point),
            pt.switch(at_upper, np.inf, point),
        )
        is_valid = (point >= lower) & (point <= upper) & ~pt.isinf(value)
        return _compute_box_logp(value, mu, cov, box_lower, box_upper, is_valid)
