"""How sure can we be of each pixel of a deblurred image?"""

import matplotlib.pyplot as plt
import numpy as np
from deblurring import blurred_posterior, telescope_image
from output import parser, save

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
truth = telescope_image(16 if args.quick else 128)
A, b, observed = blurred_posterior(truth)
draws = nnbm.sample(A, b, draws=250, random_seed=0).posterior["x"].values.reshape(-1, *truth.shape)
panels = {"truth": truth, "blurred and noisy": observed, "posterior mean": draws.mean(0)}
for name in list(panels)[1:]:
    print(f"RMSE, {name}: {np.sqrt(np.mean((panels[name] - truth) ** 2)):.4f}")

figure, axes = plt.subplots(1, 4, figsize=(14, 3.6), layout="constrained")
for ax, (name, image) in zip(axes, panels.items(), strict=False):
    ax.imshow(image, cmap="gray", vmin=0, vmax=truth.max())
    ax.set_title(name)
figure.colorbar(axes[3].imshow(draws.std(0), cmap="magma"))
axes[3].set_title("posterior standard deviation")
for ax in axes:
    ax.set_axis_off()
save(figure, args.out, "deblur_image")
