"""How does diabetes progress with blood pressure, if more pressure can never help?

The 442 patients are those of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships
them. The curve is a random walk over knots, once free and once made to rise.
"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save
from scipy.optimize import LinearConstraint
from sklearn.datasets import load_diabetes

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
n, draws = (8, 200) if args.quick else (30, 1000)
table, progression = load_diabetes(return_X_y=True, scaled=False)
pressure = table[:, 3]
knots = np.linspace(pressure.min(), pressure.max(), n)
between = np.array([np.interp(pressure, knots, unit) for unit in np.eye(n)]).T
steps = np.diff(np.eye(n), axis=0)
# Independent steps, and a level that may lie 30 steps away from 150.
walk = steps.T @ steps + np.full((n, n), 1 / (30 * n) ** 2)

figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
fits = {"Unconstrained": None, "Never falling": LinearConstraint(steps, 0, np.inf)}
for ax, (title, constraints) in zip(axes, fits.items(), strict=True):
    with pm.Model():
        tau = walk / pm.HalfNormal("step", 30) ** 2
        curve = nnbm.RectifiedGaussian(
            "curve", mu=150, tau=tau, lower=None, constraints=constraints
        )
        pm.Normal("y", between @ curve, pm.HalfNormal("noise", 100), observed=progression)
        step = nnbm.ReflectiveSlice()
        idata = pm.sample(draws, step=step, chains=2, cores=1, random_seed=0, progressbar=False)
    curves = idata.posterior["curve"].values.reshape(-1, n)
    low, middle, high = np.quantile(curves, [0.025, 0.5, 0.975], axis=0)
    print(f"{title}: the 95% band is {np.mean(high - low):.1f} wide on average.")
    ax.plot(pressure, progression, ".", color="0.7", markersize=4)
    ax.fill_between(knots, low, high, alpha=0.35, label="95% credible band", zorder=2)
    ax.plot(knots, curves[:: len(curves) // 4].T, color="C1", linewidth=0.6)
    ax.plot(knots, middle, label="median")
    ax.set(title=f"{title}, with four draws", xlabel="mean blood pressure (mm Hg)")
axes[0].set_ylabel("progression after one year")
axes[0].legend(loc="upper left")
save(figure, args.out, "monotone_curve")
