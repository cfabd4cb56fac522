"""Targets with very many modes, whose exact answers come from their structure."""

import numpy as np
from scipy.special import logsumexp


def glass_chain(n: int = 30, strength: float = 100.0, seed: int = 0) -> tuple[np.ndarray, ...]:
    """A chain with strong couplings of random sign, in the unit box (upper=1). Two dominant modes
    lie in opposite corners, among many minor ones."""
    rng = np.random.default_rng(seed)
    link = strength * rng.choice([-1, 1], n - 1) * rng.uniform(0.7, 1.3, n - 1)
    A = np.diag(link, 1) + np.diag(link, -1)
    return A, A.sum(1) / 2 + 0.5 * rng.normal(size=n)


def _compute_moments(marginals: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = marginals @ t
    return mean, np.sqrt(marginals @ t**2 - mean**2)


def compute_chain_reference(A: np.ndarray, b: np.ndarray, site=lambda t: 0) -> tuple:
    """Return log Z, the means and the standard deviations for a tridiagonal A in the unit box.

    Each coordinate has the extra factor exp(site(x)).
    """
    t, w = np.polynomial.legendre.leggauss(400)
    t, n = (t + 1) / 2, len(b)
    log_unary = np.log(w / 2) + np.outer(b, t) - np.outer(np.diag(A), t * t / 2) + site(t)
    forward, backward, pair = log_unary.copy(), np.zeros_like(log_unary), np.outer(t, t)
    for i in range(1, n):
        forward[i] += logsumexp(forward[i - 1] - A[i - 1, i] * pair, 1)
        j = n - 1 - i
        backward[j] = logsumexp(backward[j + 1] + log_unary[j + 1] - A[j, j + 1] * pair, 1)
    log_z = logsumexp(forward[-1])
    return log_z, *_compute_moments(np.exp(forward + backward - log_z), t)


def linked_pairs(pairs: int = 25, link: float = 0.2, beta: float = 300.0) -> tuple[np.ndarray, ...]:
    """Competing pairs on x >= 0, weakly coupled so that neighbors favor the same coordinate.
    By symmetry, P(x[2k] > x[2k + 1]) is 1/2."""
    swap, adjacency = 1 - np.eye(2), np.eye(pairs, k=1) + np.eye(pairs, k=-1)
    A = np.kron(np.eye(pairs), np.eye(2) + 3 * swap) + link * np.kron(adjacency, swap)
    return beta * A, np.full(2 * pairs, beta)


def permute_and_rescale(problem: tuple, rng: np.random.Generator) -> tuple:
    """Permute and rescale `problem` (A, b, upper, log Z, means, standard deviations).

    Return the arguments of `sample`, log Z, the means and the standard deviations.
    """
    A, b, upper, log_z, mean, sd = problem
    order, scale = rng.permutation(len(b)), 10 ** rng.uniform(-2, 2, len(b))
    A, b = A[order][:, order] / np.outer(scale, scale), b[order] / scale
    return (
        {"A": A, "b": b, "upper": upper * scale},
        log_z + np.log(scale).sum(),
        mean[order] * scale,
        sd[order] * scale,
    )


def glass(seed: int) -> tuple:
    rng = np.random.default_rng(seed)
    A, b = glass_chain(rng.integers(30, 61), rng.uniform(40, 150), seed)
    return A, b, 1.0, *compute_chain_reference(A, b)


def competing_tree(seed: int) -> tuple:
    """A random tree on x >= 0 whose neighbors exclude each other, solved by belief propagation.

    Each maximal independent set is a mode.
    """
    rng = np.random.default_rng(seed)
    n, depth = rng.integers(30, 81), rng.uniform(10, 120)
    parent = [rng.integers(max(i - 4, 0), i) if i else 0 for i in range(n)]
    A = np.eye(n) * rng.uniform(0.8, 1.2, n)
    for i in range(1, n):
        A[i, parent[i]] = A[parent[i], i] = rng.uniform(1.3, 3)
    A, b = depth * A, depth * np.sqrt(np.diag(A)) + rng.normal(size=n)
    t, w = np.polynomial.legendre.leggauss(300)
    t, pair = 1.75 * (t + 1), 1.75**2 * np.outer(t + 1, t + 1)
    belief = np.log(1.75 * w) + np.outer(b, t) - np.outer(np.diag(A), t * t / 2)
    upward = np.zeros_like(belief)
    for i in range(n - 1, 0, -1):
        upward[i] = logsumexp(belief[i] - A[i, parent[i]] * pair, 1)
        belief[parent[i]] += upward[i]
    log_z = logsumexp(belief[0])
    for i in range(1, n):
        belief[i] += logsumexp(belief[parent[i]] - upward[i] - A[i, parent[i]] * pair, 1)
    return A, b, np.inf, log_z, *_compute_moments(np.exp(belief - log_z), t)


def hopfield(seed: int) -> tuple:
    """A dense A in the unit box: a diagonal minus two random patterns, each with two modes.

    Given a Gaussian field along each pattern the coordinates are independent, so quadrature
    over the two fields gives the answers.
    """
    rng = np.random.default_rng(seed)
    n, depth = rng.integers(30, 101), rng.uniform(10, 100)
    V = rng.choice([-1, 1], (n, 2)) * rng.uniform(0.6, 1.4, (n, 2)) * np.sqrt(depth / n)
    diagonal, tilt = rng.uniform(-3, 6, n), rng.normal(size=n) * 3 / np.sqrt(n)
    t, w = np.polynomial.legendre.leggauss(120)
    half_width = np.abs(V).sum(0).max() / 2 + 7
    axis = np.arange(-half_width, half_width, 0.4)
    fields = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    log_weight, conditional_moments = -(fields**2).sum(1) / 2 + np.log(0.4**2 / (2 * np.pi)), []
    for i in range(n):
        # Measured from the middle of the box, as y = t / 2.
        terms = (
            np.exp(np.outer(fields @ V[i] + tilt[i], t / 2))
            * w
            / 2
            * np.exp(-diagonal[i] * t * t / 8)
        )
        log_weight += np.log(terms.sum(1))
        conditional_moments.append((terms @ np.c_[t / 2, t * t / 4]).T / terms.sum(1))
    A, log_z = np.diag(diagonal) - V @ V.T, logsumexp(log_weight)
    mean, square = (np.array(conditional_moments) @ np.exp(log_weight - log_z)).T
    log_z += tilt.sum() / 2 + A.sum() / 8
    return A, tilt + A.sum(1) / 2, 1.0, log_z, 0.5 + mean, np.sqrt(square - mean**2)
