"""How do faces along a reflective slice chain compare with a Gaussian's? (Figure 5)"""

import matplotlib.pyplot as plt
import numpy as np
from faces import bundled_faces, factorise, with_mirrors
from output import parser, save, show_strip

import pymc_nnbm as nnbm

options = parser(__doc__)
options.add_argument(
    "images", nargs="?", help="a .npy, or a .npz with `images`: (faces, height, width)"
)
args = options.parse_args()
if args.images:
    loaded = np.load(args.images)
    images = np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["images"], dtype=float)
else:
    images = with_mirrors(bundled_faces())

# As in Lee and Seung's factorisation: dark is large, and each face has mean and deviation 0.25.
images = images - images.mean((1, 2), keepdims=True)
images = np.clip(0.25 - 0.25 * images / images.std((1, 2), keepdims=True), 0, 1)
codes, parts = factorise(images, 6 if args.quick else 49 if len(images) > 1000 else 16)
model = nnbm.NNBM(random_state=0).fit(codes)

chain = nnbm.sample(
    model.A_,
    model.b_,
    draws=4,
    tune=50,
    chains=1,
    moves="billiard",
    initvals=codes[0],
    random_seed=0,
    progressbar=False,
)
# A draw is many reflections from the last, so the frames between two draws are interpolated.
stops = chain.posterior["x"].values[0]
frames = np.transpose([np.interp(np.linspace(0, 3, 10), range(4), column) for column in stops.T])
gaussian = np.random.default_rng(0).multivariate_normal(codes.mean(0), np.cov(codes.T), 10)
print(f"{np.mean(gaussian < 0):.0%} of the Gaussian's coefficients are negative.")

rows = {"along a chain": frames, "independent draws": model.sample(10), "Gaussian draws": gaussian}
figure, axes = plt.subplots(len(rows), figsize=(10, 3.3))
for ax, (name, draws) in zip(axes, rows.items(), strict=True):
    show_strip(ax, (draws @ parts).reshape(-1, *images.shape[1:]), name, 1, "gray_r")
save(figure, args.out, "morph_faces")
