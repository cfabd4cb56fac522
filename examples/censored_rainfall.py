"""Simulated rain at four gauges is exactly zero on dry days. What does ignoring that cost?"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
n, days, draws = (2, 100, 50) if args.quick else (4, 400, 500)
correlation, pairs = 0.8 ** np.abs(np.arange(n)[:, None] - np.arange(n)), np.triu_indices(n, 1)
truth = {"mu": np.linspace(-2, 2, n), "sd": np.linspace(4, 6, n), "rho": correlation[pairs]}
cov = correlation * np.outer(truth["sd"], truth["sd"])
rain = pm.draw(nnbm.CensoredMvNormal.dist(truth["mu"], cov, lower=0, size=days), random_seed=0)
print(f"{np.mean(rain == 0):.0%} of the readings are zero")

figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
for shift, name, lower in (-0.1, "zeros are censored", 0), (0.1, "zeros are amounts", None):
    with pm.Model():
        chol, corr, sd = pm.LKJCholeskyCov("chol", n=n, eta=2, sd_dist=pm.HalfNormal.dist(10))
        pm.Deterministic("sd", sd)
        pm.Deterministic("rho", corr[pairs])
        mu = pm.Normal("mu", 0, 10, shape=n)
        nnbm.CensoredMvNormal("rain", mu=mu, chol=chol, lower=lower, observed=rain)
        posterior = pm.sample(draws, tune=draws, chains=2, cores=1, random_seed=0).posterior
    covered = []
    for ax, (parameter, true) in zip(axes, truth.items(), strict=True):
        low, high = np.quantile(posterior[parameter].values, [0.025, 0.975], (0, 1))
        color = "C0" if lower == 0 else "C1"
        ax.vlines(np.arange(len(true)) + shift, low, high, color, linewidth=4, label=name)
        covered += list((low < true) & (true < high))
    print(f"If {name}, the 95% intervals cover {sum(covered)} of {len(covered)} true values")
for ax, (parameter, true) in zip(axes, truth.items(), strict=True):
    ax.plot(true, "k_", markersize=22, label="truth")
    ax.set(title=parameter, xticks=range(len(true)))
axes[0].legend(loc="lower right")
save(figure, args.out, "censored_rainfall")
