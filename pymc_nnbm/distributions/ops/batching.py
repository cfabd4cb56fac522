"""A `vectorize_graph` rule for this package's symbolic random variables, which PyMC lacks."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none


def vectorize_random_variable(op: Any, node: Any, rng: Any, size: Any, *parameters: Any) -> Any:
    """Rebuild `node` with the new batch axes of `parameters` first. Draws are independent."""
    padded, batch_templates = [], []
    for new, old, core_ndim in zip(parameters, op.dist_params(node), op.ndims_params, strict=True):
        if added_ndim := new.ndim - old.ndim:
            if not core_ndim:
                raise NotImplementedError(
                    "Draws cannot be vectorized over the scalar that multiplies a sparse matrix. "
                    "Draw for each value of it in turn, or pass a dense matrix."
                )
            batch_templates.append(new[(..., *(0,) * old.ndim)])
            missing_ndim = op.batch_ndim(node) + core_ndim - old.ndim
            new = pt.expand_dims(new, tuple(range(added_ndim, added_ndim + missing_ndim)))
        padded.append(new)
    if not rv_size_is_none(size):
        if size.ndim > 1:
            # The size was read from the shape of a batched variable, so its entries are all equal.
            batch_templates.append(size.sum(-1))
            size = size[(0,) * (size.ndim - 1)]
        batch_shape = pt.broadcast_shape(*batch_templates) if batch_templates else ()
        size = (*batch_shape, *(size[axis] for axis in range(op.batch_ndim(node))))
    return op.rebuild_rv(*padded, size=size, rng=rng).owner
