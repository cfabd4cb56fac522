"""The nonnegative Boltzmann machine for PyMC: exp(-x'Ax/2 + b'x) / Z on x >= 0."""

from importlib import import_module
from typing import Any

# Public name -> module. Imported lazily, so that `sample` imports neither PyMC nor scikit-learn.
_MODULES = {
    "CensoredMvNormal": "distributions.censored",
    "MvProbit": "distributions.censored",
    "NNBM": "estimator",
    "RectifiedGaussian": "distribution",
    "ReflectiveSlice": "step.reflective_slice",
    "diagnose": "diagnostics",
    "find_modes": "functions",
    "log_normalizer": "integrals",
    "log_probability": "integrals",
    "mean_field": "functions",
    "moments": "integrals",
    "plot_couplings": "plots",
    "plot_draws": "plots",
    "plot_mode_shares": "plots",
    "plot_moments": "plots",
    "sample": "functions",
    "use_reflective_slice": "step.reflective_slice",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
