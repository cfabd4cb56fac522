"""What do a few noisy X-ray projections say about each pixel, with noise and smoothness unknown?"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.sparse as ps
from output import parser, save
from scipy import sparse
from skimage import data, transform

import pymc_nnbm as nnbm


def projection_matrix(side: int, degrees: np.ndarray) -> sparse.csr_matrix:
    """Rows are (angle, detector). Each pixel is shared between the two detectors nearest to it.

    The geometry is that of `skimage.transform.radon`, which turns about pixel `side // 2`.
    """
    row, column = np.indices((side, side)).reshape(2, -1) - side // 2
    angle = np.deg2rad(degrees)[:, None]
    position = column * np.cos(angle) - row * np.sin(angle) + side // 2
    view, pixel = np.indices(position.shape)
    matrix = sparse.csr_matrix((len(degrees) * side, side**2))
    for detector in np.floor(position), np.floor(position) + 1:
        hit = (detector >= 0) & (detector < side)
        places = (view * side + detector)[hit].astype(int), pixel[hit]
        matrix += sparse.csr_matrix((1 - abs(position - detector)[hit], places), matrix.shape)
    return matrix


args = parser(__doc__).parse_args()
side, views, draws, noise = (16, 5, 50, 0.1) if args.quick else (64, 13, 1000, 0.4)
truth = transform.resize(data.shepp_logan_phantom(), (side, side))
truth[np.hypot(*np.indices(truth.shape) - side // 2) > side // 2] = 0  # Outside the scanner.
degrees = np.linspace(0, 180, views, endpoint=False)
# scikit-image makes the data, so that the model is not tested on its own projection matrix.
sinogram = transform.radon(truth, degrees)
sinogram += noise * np.random.default_rng(0).normal(size=sinogram.shape)

# We know roughly where the head lies: a smooth brain, a rim that holds the skull, and then air.
height, width = np.meshgrid(*2 * [np.linspace(-1, 1, side)], indexing="ij")
radius = np.hypot(height / 0.97, width / 0.74).ravel()
brain, rim = radius < 0.83, (radius >= 0.83) & (radius < 1)

step, eye = sparse.diags([-1.0, 1.0], [0, 1], shape=(side - 1, side)), sparse.identity(side)
roughness = sparse.kron(step.T @ step, eye) + sparse.kron(eye, step.T @ step)
Q = ps.as_sparse(sparse.csr_matrix(roughness + 0.01 * sparse.identity(side**2))[brain][:, brain])
pixels = np.append(np.flatnonzero(brain), np.flatnonzero(rim))
projection = ps.as_sparse(projection_matrix(side, degrees)[:, pixels])
with pm.Model():
    inner = nnbm.RectifiedGaussian("brain", A=pm.LogNormal("smoothness", 3, 2) * Q)
    outer = pm.HalfNormal("rim", 0.5, shape=int(rim.sum()))
    rays = ps.structured_dot(projection, pm.math.concatenate([inner, outer])[:, None])[:, 0]
    pm.Normal("y", rays, pm.HalfNormal("noise", 1), observed=sinogram.T.ravel())
    idata = pm.sample(draws, step=nnbm.ReflectiveSlice(), chains=2, cores=1, random_seed=0)
print(nnbm.diagnose(idata))
print(f"Noise: {idata.posterior['noise'].mean():.2f} inferred, {noise} added")

images = np.zeros((2, draws, side**2))
images[..., brain], images[..., rim] = idata.posterior["brain"], idata.posterior["rim"]
images, head = images.reshape(2, draws, side, side), (brain | rim).reshape(side, side)
panels = {
    "truth": truth,
    # It is told the same outline, and that no pixel is negative.
    "filtered back projection": np.maximum(transform.iradon(sinogram, degrees), 0) * head,
    "posterior mean": images.mean((0, 1)),
}
for name in list(panels)[1:]:
    print(f"RMSE, {name}: {np.sqrt(np.mean((panels[name] - truth) ** 2)):.4f}")

figure, axes = plt.subplots(1, 4, figsize=(12, 3.1), layout="constrained")
for ax, (name, image) in zip(axes, panels.items(), strict=False):
    ax.imshow(image, cmap="gray", vmin=0, vmax=truth.max())
    ax.set_title(name)
figure.colorbar(axes[3].imshow(images.std((0, 1)), cmap="magma"))
axes[3].set_title("posterior standard deviation")
for ax in axes:
    ax.set_axis_off()
save(figure, args.out, "tomography")
