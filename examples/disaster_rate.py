"""How did the rate of British coal-mining disasters change, and over what time scale?

The counts are the explosions with ten or more deaths in each year from 1851 (Jarrett 1979).
"""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from output import parser, save

import pymc_nnbm as nnbm

# One digit for each year.
DISASTERS = (
    "45401434063340263354531441553425223421322111130010110031032201110101000210001102"
    "3311211112420014000100000100101"
)

args = parser(__doc__).parse_args()
period, draws = (11, 200) if args.quick else (3, 1000)
counts = np.array(list(DISASTERS), dtype=int)
years, index = 1851 + np.arange(len(counts)), np.arange(len(counts)) // period
centers = np.bincount(index, years) / np.bincount(index)
with pm.Model():
    length, size = pm.LogNormal("length", 3, 0.7), pm.LogNormal("size", 0.7, 0.5)
    kernel = pm.gp.cov.Matern32(1, ls=length)(centers[:, None]) + 1e-6 * np.eye(len(centers))
    rate = nnbm.RectifiedGaussian("rate", mu=0, cov=size**2 * kernel)
    pm.Poisson("y", rate[index], observed=counts)
    posterior = pm.sample(draws, chains=2, cores=1, random_seed=0, progressbar=False).posterior
lengths = posterior["length"].values.ravel()
print(
    "The length is {1:.0f} years ({0:.0f} to {2:.0f}).".format(
        *np.quantile(lengths, [0.05, 0.5, 0.95])
    )
)

figure, (left, right) = plt.subplots(
    1, 2, figsize=(11, 3.6), width_ratios=[3, 1], layout="constrained"
)
low, middle, high = np.quantile(posterior["rate"], [0.05, 0.5, 0.95], axis=(0, 1))
left.plot(years, counts, ".", color="0.5", label="disasters")
left.fill_between(centers, low, high, alpha=0.35, label="90% credible band")
left.plot(centers, middle, label="median rate")
left.set(xlabel="year", ylabel="disasters a year")
left.legend()
right.hist(lengths, 30)
right.set(xlabel="length (years)", yticks=[])
save(figure, args.out, "disaster_rate")
