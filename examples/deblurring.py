"""The posterior of a blurred, noisy, nonnegative image, with a sparse A."""

import numpy as np
from scipy import sparse
from skimage import data, transform


def telescope_image(size: int) -> np.ndarray:
    """Part of NASA's Hubble eXtreme Deep Field, as scikit-image ships it, with a black sky."""
    image = transform.resize(data.hubble_deep_field().mean(2)[:512, 200:712] / 255, (256, 256))
    return np.maximum(image - np.median(image), 0)[:size, :size]


def blurred_posterior(
    truth: np.ndarray, noise: float = 0.01
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """A and b under a smoothness prior, and the data: the image under a 5 x 5 blur, with noise."""
    size, identity = len(truth), sparse.eye_array(len(truth))
    line = sparse.diags_array(
        np.array([1, 4, 6, 4, 1]) / 16, offsets=range(-2, 3), shape=(size, size)
    )
    step = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))
    blur, rough = sparse.kron(line, line, "csr"), step.T @ step
    observed = blur @ truth.ravel() + noise * np.random.default_rng(0).normal(size=truth.size)
    prior = 60 * (sparse.kron(rough, identity) + sparse.kron(identity, rough)) + sparse.eye_array(
        truth.size
    )
    A = sparse.csr_array(prior + blur.T @ blur / noise**2)
    return A, blur.T @ observed / noise**2 - 20, observed.reshape(truth.shape)
