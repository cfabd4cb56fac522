"""Standard normal draws by the ziggurat method (Marsaglia and Tsang 2000).

The NumPy and numba implementations branch on the sign, and the misprediction doubles their cost.
This one stores the sign in the table.
"""

import math

import numpy as np

from pymc_nnbm.kernels.runtime.jit import Array, Rng, inlined, kernel

_LAYER_COUNT = 256
_TAIL_START = 3.6541528853610088


def _compute_layer_edges() -> Array:
    """Return the half-widths of equal-area layers, from the base (including the tail) up to 0."""
    density = math.exp(-(_TAIL_START**2) / 2)
    area = _TAIL_START * density + math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    edges = [area / density, _TAIL_START]
    while len(edges) < _LAYER_COUNT:
        density += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(density)))
    return np.array([*edges, 0.0])


_EDGE = _compute_layer_edges()
_EDGE_DENSITY = np.exp(-(_EDGE**2) / 2)
_SIGNED_EDGE = np.concatenate([_EDGE[:-1], -_EDGE[:-1]])
_CORE_FRACTION = np.tile(_EDGE[1:] / _EDGE[:-1], 2)


@kernel
def _draw_outside_core(layer: int, x: float, rng: Rng) -> float:
    """Return a draw for a candidate `x` outside the core rectangle of `layer`, or NaN to reject."""
    if layer:
        density = _EDGE_DENSITY[layer] + rng.random() * (
            _EDGE_DENSITY[layer + 1] - _EDGE_DENSITY[layer]
        )
        return x if density < math.exp(-x * x / 2) else np.nan
    while True:
        excess = rng.standard_exponential() / _TAIL_START
        if 2 * rng.standard_exponential() > excess * excess:
            return math.copysign(_TAIL_START + excess, x)


@inlined
def draw_normal(rng: Rng) -> float:
    while True:
        position = 2 * _LAYER_COUNT * rng.random()
        index = int(position)
        fraction = position - index
        x = fraction * _SIGNED_EDGE[index]
        if fraction < _CORE_FRACTION[index]:
            break
        x = _draw_outside_core(index % _LAYER_COUNT, x, rng)
        if not math.isnan(x):
            break
    return x


@kernel
def fill_normal(out: Array, rng: Rng) -> None:
    for i in range(out.size):
        out[i] = draw_normal(rng)
