"""What might the hidden half of a handwritten digit look like?"""

import matplotlib.pyplot as plt
import numpy as np
from output import parser, save, show_strip
from sklearn.datasets import load_digits

import pymc_nnbm as nnbm

args = parser(__doc__).parse_args()
digits = load_digits().data
train, test = digits[10:], digits[:10]
used = train.std(0) > (6.2 if args.quick else 0)
model = nnbm.NNBM(upper=16, random_state=0).fit(train[:, used])

seen = np.where(np.arange(64) < 32, test, np.nan)
draws = np.repeat(np.nan_to_num(seen)[None], 4, 0)
draws[:, :, used] = model.impute(seen[:, used], draws=4)
mean = np.nan_to_num(seen)
mean[:, used] = model.impute(seen[:, used])
for name, guess in ("conditional mean", mean), ("column means", train.mean(0)):
    print(f"RMSE on the hidden half, {name}: {np.sqrt(np.mean((guess - test)[:, 32:] ** 2)):.2f}")

rows = {"truth": test, "seen": seen, "mean": mean} | {
    f"draw {k + 1}": v for k, v in enumerate(draws)
}
figure, axes = plt.subplots(len(rows), figsize=(8, 5.5))
for ax, (name, images) in zip(axes, rows.items(), strict=True):
    show_strip(ax, images.reshape(-1, 8, 8), name, 16, "gray_r")
save(figure, args.out, "complete_digits")
