"""Faces as nonnegative parts, for the examples that use them."""

import warnings

import numpy as np
from skimage import data
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning


def bundled_faces() -> np.ndarray:
    """The 100 faces from Labeled Faces in the Wild that scikit-image ships: (100, 25, 25)."""
    return data.lfw_subset()[:100]


def with_mirrors(images: np.ndarray) -> np.ndarray:
    return np.concatenate([images, images[:, :, ::-1]])


def factorise(images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients (images, count) and parts (count, pixels)."""
    nmf = NMF(count, init="nndsvda", max_iter=500, random_state=0)
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        return nmf.fit_transform(images.reshape(len(images), -1)), nmf.components_
