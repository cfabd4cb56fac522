"""Does a learned prior restore the hidden half of a face better than least squares?"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from faces import bundled_faces, factorise, with_mirrors
from output import parser, save, show_strip
from scipy.optimize import nnls

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
faces = bundled_faces()
train, test = with_mirrors(faces[:90]), faces[90:]
codes, parts = factorise(train, 6 if args.quick else 16)
prior = nnbm.NNBM(random_state=0).fit(codes)

truth = test.reshape(len(test), -1)
seen = np.arange(truth.shape[1]) < 13 * 25
# Neighbouring pixels err together, so each is worth less than its own residual suggests.
noise = 2 * np.std(train.reshape(len(train), -1) - codes @ parts)
with pm.Model():
    x = nnbm.RectifiedGaussian("x", A=prior.A_, b=prior.b_, size=len(test))
    pm.Normal("y", x @ parts[:, seen], noise, observed=truth[:, seen])
    idata = pm.sample(
        200 if args.quick else 1000, step=nnbm.ReflectiveSlice(), chains=4, cores=1, random_seed=0
    )

restored = {
    "least squares": np.array([nnls(parts[:, seen].T, face[seen])[0] for face in truth]) @ parts,
    "learned prior": idata.posterior["x"].values.mean((0, 1)) @ parts,
}
print(f"Largest R-hat {az.rhat(idata)['x'].values.max():.3f}")
print(f"Smallest bulk ESS {az.ess(idata)['x'].values.min():.0f}")
for name, images in restored.items():
    print(
        f"RMSE on the hidden half, {name}: {np.sqrt(np.mean((images - truth)[:, ~seen] ** 2)):.3f}"
    )

rows = {"truth": truth, "seen": np.where(seen, truth, np.nan)}
rows |= {name: np.where(seen, truth, images) for name, images in restored.items()}
figure, axes = plt.subplots(len(rows), figsize=(9, 3.7))
for ax, (name, images) in zip(axes, rows.items(), strict=True):
    show_strip(ax, images.reshape(test.shape), name, 1)
save(figure, args.out, "restore_faces")
