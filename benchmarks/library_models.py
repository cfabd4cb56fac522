"""One standard model of each library that is built on PyMC, fitted by that library.

CausalPy needs PyMC 5, and the other two need PyMC 6. The synthetic control uses the simulated table
that CausalPy ships, and the other data are simulated here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

SETTINGS = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}


class Fit(NamedTuple):
    """The trace, the `names` to judge, and a call of the library's own summaries and plots."""

    idata: Any
    names: list[str]
    run_analyses: Callable[[], Any]


def fit_synthetic_control(**settings) -> Fit:
    import causalpy

    result = causalpy.SyntheticControl(
        causalpy.load_data("sc"),
        70,
        control_units=list("abcdefg"),
        treated_units=["actual"],
        model=causalpy.pymc_models.WeightedSumFitter(SETTINGS | settings | {"target_accept": 0.95}),
    )
    return Fit(
        result.idata,
        ["beta", "y_hat_sigma"],
        lambda: (result.summary(), result.plot(), result.effect_summary()),
    )


def fit_multilevel_regression(nuts_sampler="pymc") -> Fit:
    import bambi

    rng, subject, day = np.random.default_rng(0), *np.indices((18, 10)).reshape(2, -1)
    mean = rng.normal(250, 25, 18)[subject] + rng.normal(10, 6, 18)[subject] * day
    data = pd.DataFrame({"time": rng.normal(mean, 26), "day": day, "subject": subject.astype(str)})
    model = bambi.Model("time ~ day + (day | subject)", data)
    idata = model.fit(inference_method=nuts_sampler, **SETTINGS)
    names = ["Intercept", "day", "sigma", "1|subject_sigma", "day|subject_sigma", "day|subject"]
    return Fit(
        idata,
        names,
        lambda: (
            model.predict(idata, kind="response"),
            model.r2_score(idata),
            bambi.interpret.plot_predictions(model, idata, "day"),
        ),
    )


def fit_marketing_mix(**settings) -> Fit:
    from pymc_marketing import mmm

    rng, channels = np.random.default_rng(0), ["search", "television"]
    data = pd.DataFrame(rng.random((150, 2)) ** [1, 4], columns=channels)
    data["date"] = pd.date_range("2020-01-06", periods=150, freq="W-MON")
    effects = np.tanh(data[channels].ewm(alpha=0.6).mean() * [2, 1.5]) @ [3, 2]
    sales = 4 + effects + np.sin(2 * np.pi * np.arange(150) / 52) + rng.normal(0, 0.25, 150)
    model = mmm.MMM(
        date_column="date",
        channel_columns=channels,
        adstock=mmm.GeometricAdstock(l_max=8),
        saturation=mmm.LogisticSaturation(),
        yearly_seasonality=2,
    )
    idata = model.fit(data, sales.rename("y"), **SETTINGS, **settings)
    return Fit(
        idata,
        [v.name for v in model.model.free_RVs],
        lambda: (
            model.sample_posterior_predictive(data, progressbar=False),
            model.summary.contributions(),
            model.plot.posterior_predictive(),
        ),
    )


MODELS = {
    "causalpy": fit_synthetic_control,
    "bambi": fit_multilevel_regression,
    "pymc_marketing": fit_marketing_mix,
}
