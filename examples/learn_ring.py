"""Can maximum likelihood recover the orientation-tuning ring from its draws? (Eq. 14, Figure 4)"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
n, beta, eps, rows = (8, 10, 4, 500) if args.quick else (25, 50, 4, 10_000)
angle = 2 * np.pi * np.arange(n) / n
A = beta * (np.eye(n) + 1 / n - eps / n * np.cos(angle[:, None] - angle))
b = np.full(n, float(beta))
chains = nnbm.sample(A, b, draws=rows, random_seed=0, progressbar=False)
data = chains.posterior["x"].values[:, ::4].reshape(-1, n)
model = nnbm.NNBM(init="mean_field", random_state=0).fit(data)
for name, learned, true in ("A", model.A_, A), ("b", model.b_, b):
    print(f"Relative error in {name}: {np.linalg.norm(learned - true) / np.linalg.norm(true):.3f}")

with pm.Model():
    gain, tuning = pm.LogNormal("beta", 3, 1), pm.Uniform("eps", 0, 6)
    couplings = gain * (np.eye(n) + 1 / n - tuning / n * np.cos(angle[:, None] - angle))
    nnbm.RectifiedGaussian(
        "x", couplings, gain * np.ones(n), observed=data[:: len(data) // 300 + 1]
    )
    posterior = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False).posterior
for name in "beta", "eps":
    print(f"{name} is {posterior[name].mean():.4g} +- {posterior[name].std():.2g}")

figure, (left, middle, right, last) = plt.subplots(1, 4, figsize=(16, 3.6), layout="constrained")
nnbm.plot_couplings(A, ax=left).set_title("True A")
nnbm.plot_couplings(model, ax=middle).set_title("Learned A")
right.plot(model.sample(6).T)
right.set(title="Draws from the learned model", xlabel="unit", ylabel="x")
last.plot(posterior["beta"].values.ravel(), posterior["eps"].values.ravel(), ".", markersize=2)
last.plot(beta, eps, "k+", markersize=14)
last.set(title="The posterior, and the true values", xlabel="beta", ylabel="eps")
save(figure, args.out, "learn_ring")
