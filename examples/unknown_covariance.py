"""What happens to the posterior of mu and cov when the normaliser Z is dropped?"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
n, rows, draws = (2, 100, 50) if args.quick else (5, 500, 400)
truth = {
    "mu": np.linspace(0, 1, n),
    "sd": np.linspace(1, 0.8, n),
    "rho": np.full(n * (n - 1) // 2, 0.5),
}
cov = (0.5 + 0.5 * np.eye(n)) * np.outer(truth["sd"], truth["sd"])
data = pm.draw(nnbm.RectifiedGaussian.dist(mu=truth["mu"], cov=cov, size=rows), random_seed=0)

figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained", width_ratios=[1, 1, 2])
for shift, (name, likelihood) in enumerate(
    {"with Z": nnbm.RectifiedGaussian, "without Z": pm.MvNormal}.items()
):
    with pm.Model():
        chol, corr, sd = pm.LKJCholeskyCov("chol", n=n, eta=2, sd_dist=pm.HalfNormal.dist(2))
        pm.Deterministic("sd", sd)
        pm.Deterministic("rho", corr[np.triu_indices(n, 1)])
        likelihood("x", mu=pm.Normal("mu", 0, 2, shape=n), chol=chol, observed=data)
        posterior = pm.sample(
            draws, tune=draws, chains=2, cores=1 if args.quick else 2, random_seed=0
        ).posterior
    covered = []
    for ax, (parameter, true) in zip(axes, truth.items(), strict=True):
        low, middle, high = np.quantile(posterior[parameter].values, [0.025, 0.5, 0.975], (0, 1))
        ax.errorbar(
            np.arange(len(true)) + 0.3 * shift - 0.15,
            middle,
            [middle - low, high - middle],
            fmt="o",
            label=name,
        )
        covered += list((low < true) & (true < high))
    print(f"{name}: the 95% intervals cover {sum(covered)} of {len(covered)} true values")
for ax, (parameter, true) in zip(axes, truth.items(), strict=True):
    ax.plot(true, "k_", markersize=22, label="truth")
    ax.set(title=parameter, xticks=range(len(true)))
axes[0].legend()
save(figure, args.out, "unknown_covariance")
