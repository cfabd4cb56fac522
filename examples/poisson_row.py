"""How well can one row of a telescope image be restored from blurred photon counts?"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save
from skimage import data

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
n = 30 if args.quick else 200
# A row of NASA's Hubble eXtreme Deep Field, as scikit-image ships it, in photons for each pixel.
sky = data.hubble_deep_field().mean(2)[:, :400].reshape(-1, 200, 2).mean(2)
truth = sky[sky.std(1).argmax(), :n]
index = np.arange(n)
blur = np.exp(-0.5 * ((index[:, None] - index) / 2) ** 2)
blur /= blur.sum(1, keepdims=True)
counts = np.random.default_rng(0).poisson(blur @ truth)

difference = np.diff(np.eye(n), axis=0)
with pm.Model():
    x = nnbm.RectifiedGaussian("x", A=difference.T @ difference / 20**2 + np.eye(n) / 100**2)
    pm.Poisson("y", blur @ x, observed=counts)
    idata = pm.sample(
        100 if args.quick else 1000, step=nnbm.ReflectiveSlice(), chains=4, cores=1, random_seed=0
    )
print(nnbm.diagnose(idata))

draws = idata.posterior["x"].values.reshape(-1, n)
replicated = np.random.default_rng(1).poisson(draws @ blur.T)
figure, axes = plt.subplots(2, figsize=(10, 5.5), sharex=True, layout="constrained")
panels = (
    ("restored row", draws, "true row", truth),
    ("replicated counts", replicated, "counts", counts),
)
for ax, (name, samples, other, values) in zip(axes, panels, strict=True):
    low, middle, high = np.quantile(samples, [0.05, 0.5, 0.95], 0)
    ax.fill_between(index, low, high, alpha=0.3, label="90% band")
    ax.plot(middle, label=name)
    ax.plot(values, "k.", markersize=4, label=other)
    ax.legend()
    print(f"The 90% band covers {np.mean((low <= values) & (values <= high)):.0%} of the {other}.")
axes[1].set_xlabel("pixel")
save(figure, args.out, "poisson_row")
