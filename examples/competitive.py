"""Why does mean field fail on a bimodal density where reflective slices do not? (Figures 1 to 3)"""

import matplotlib.pyplot as plt
import numpy as np
from output import parser, save
from scipy import stats

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
A, b = 10 * (2 - np.eye(2)), np.full(2, 10.0)


def energy_at(x):
    return np.vecdot(x @ A / 2 - b, x)


axis = np.linspace(0, 2, 300)
mesh = np.stack(np.meshgrid(axis, axis), -1)
energy = energy_at(mesh)
density = np.exp(-energy - nnbm.log_normalizer(A, b).value)

figure = plt.figure(figsize=(12, 7.5), layout="constrained")
surface = figure.add_subplot(2, 3, 1, projection="3d", title="1a. The density")
surface.plot_surface(*mesh.transpose(2, 0, 1), density, cmap="viridis")
surface.view_init(30, 45)
titles = (
    "1b. Its contours",
    "2a. A slice in one dimension",
    "2b. A billiard path in a slice",
    "3a. Mean field",
    "3b. 500 reflective slice draws",
)
shaded, line, table, field, cloud = (
    figure.add_subplot(2, 3, k, title=t) for k, t in enumerate(titles, 2)
)
shaded.contourf(axis, axis, density, 12)

share = np.linspace(0, 1, 300)
section = np.exp(-energy_at(1.6 * np.column_stack([share, 1 - share]) * 0.55))
line.plot(share, section / section.max(), color="0.3")
line.plot(share, np.where(section / section.max() > 0.3, 0.3, np.nan), linewidth=3)
line.set(xlabel="position between the modes", ylabel="relative density")

# The sampler keeps only the end of a path, so one is traced here in small steps.
x, v, level = np.array([0.9, 0.1]), np.array([-0.8, 0.6]), -2.6
path = [x]
for _ in range(6000):
    v = np.where(x + v / 1000 < 0, -v, v)
    if energy_at(x + v / 1000) > level:
        normal = A @ x - b
        v = v - 2 * (v @ normal) / (normal @ normal) * normal
    x = x + v / 1000
    path.append(x)
table.contourf(axis, axis, energy, [-np.inf, level], colors=["0.88"])
table.plot(*np.transpose(path), linewidth=1)
table.plot(*path[0], "o", *path[-1], "s")

mean = nnbm.mean_field(A, b, gamma=1).mean
field.contourf(axis, axis, stats.gamma(2, scale=mean / 2).pdf(mesh).prod(-1), 8, cmap="Oranges")
field.contour(axis, axis, energy - energy.min(), [0.5, 1, 2, 3, 4, 6], colors="0.3", linewidths=0.8)
draws = nnbm.sample(A, b, draws=500, chains=1, moves="billiard", random_seed=0, progressbar=False)
nnbm.plot_draws(draws, A, b, ax=cloud)
for ax in shaded, table, field, cloud:
    ax.set(xlim=(0, 2), ylim=(0, 2), aspect="equal", xlabel="x[0]", ylabel="x[1]")
save(figure, args.out, "competitive")
