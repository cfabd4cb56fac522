"""The log density of a `State` and its gradient, in total or by term.

`workspace` is short for `state.workspace`.
"""

import numpy as np

from pymc_nnbm.kernels.linalg.inequalities import count_inequalities, is_inside
from pymc_nnbm.kernels.linalg.packed import (
    add_matrix_row,
    clear_array,
    copy_array,
    dot,
    dot_matrix_row,
    get_batch_row,
    is_different,
)
from pymc_nnbm.kernels.mcmc.state import (
    COST,
    UNRESOLVED,
    State,
    compute_weighted_field,
    evaluate_graph,
    get_conditional,
    get_row_position,
    is_quadratic,
    is_weighted,
    refresh_cache,
    set_fields,
)
from pymc_nnbm.kernels.runtime.jit import Array, internal, kernel, to_runtime_bool, to_runtime_int

# The step of a finite difference, relative to the coordinate's magnitude.
_FINITE_DIFFERENCE_STEP = 1e-6
EPSILON = 2.0**-52
# The maximum rounding error of a weighted sum of quadratic terms: absolute, and relative.
MAX_ERROR, _MAX_RELATIVE_ERROR = 1e-3, 1e-9
# If rounding the position changes the log density by this much, float64 cannot resolve it.
_MAX_RESOLUTION_ERROR = 0.01
# A draw is close to that limit if a scale would have to shrink by less than a factor of ten.
_RESOLUTION_MARGIN = 100.0


@internal
def evaluate_log_reference(state: State, row: int, x: Array) -> float:
    """Return the unnormalized log density of the Gaussian reference at `x`, for one `row`."""
    mean, precision, total = (
        get_batch_row(state.mean, row),
        get_batch_row(state.precision, row),
        0.0,
    )
    for i in range(x.size):
        total -= precision[i] * (x[i] - mean[i]) ** 2
    return total / 2


@internal
def set_sums(state: State, position: Array, field: Array) -> None:
    """Write each quadratic term's unweighted log density to `workspace.scales.arguments`.

    `field` holds the fields at `position`. Also sets `workspace.magnitudes`.
    """
    terms, sums, magnitudes = (
        state.density.terms,
        state.workspace.scales.arguments,
        state.workspace.magnitudes,
    )
    term_index, coordinate, linear, term_diagonal = (
        terms.term_index,
        terms.coordinate,
        terms.linear,
        terms.term_diagonal,
    )
    for p in range(magnitudes.size):
        sums[p], magnitudes[p] = terms.constant[p], abs(terms.constant[p])
    for i in range(state.rows * state.n):
        add_matrix_row(linear, i, position[i], sums)
    total, magnitude = 0.0, 0.0
    for s in range(field.size):
        total += field[s] * position[coordinate[s]]
        magnitude += abs(term_diagonal[s]) * position[coordinate[s]] ** 2
        if s + 1 == field.size or term_index[s + 1] != term_index[s]:
            sums[term_index[s]] += total / 2
            magnitudes[term_index[s]] += magnitude
            total, magnitude = 0.0, 0.0
    state.counts[COST] += field.size + 3 * linear.column.size


@internal
def estimate_rounding_error(state: State) -> float:
    """Return the rounding error of the weighted quadratic terms, at the last sums and weights."""
    weights, magnitudes, total = state.workspace.scales.results[1:], state.workspace.magnitudes, 0.0
    for p in range(magnitudes.size):
        total += abs(weights[p]) * magnitudes[p]
    return EPSILON * total


@internal
def is_accurate(value: float, error: float) -> bool:
    """Return whether the rounding `error` of a weighted sum is acceptable for its `value`."""
    return not error > MAX_ERROR + _MAX_RELATIVE_ERROR * abs(value)


@internal
def evaluate_unexpanded(state: State, position: Array) -> float:
    """Return the log density less the non-quadratic term, from residuals, not expanded squares.

    The result is -inf where float64 cannot resolve the residuals either, or where the terms without
    x cancel the others. `workspace.scales` must have been evaluated at `position`.
    """
    error = EPSILON * max(estimate_rounding_error(state), state.workspace.scales.results[0])
    if error > _MAX_RESOLUTION_ERROR:
        return -np.inf
    copy_array(position[: state.rows * state.n], state.workspace.unexpanded.arguments)
    evaluate_graph(state, state.workspace.unexpanded, position)
    return state.workspace.unexpanded.results[0]


@internal
def set_predictor(state: State, position: Array) -> None:
    """Write the predictor Kx + c at `position` to `workspace.nonquadratic.arguments`."""
    K, predictor = state.density.K, state.workspace.nonquadratic.arguments
    copy_array(state.density.c, predictor)
    for i in range(state.rows * state.n):
        add_matrix_row(K, i, position[i], predictor)
    state.counts[COST] += 0.12 * K.values.size + 3 * K.column.size


@internal
def evaluate_nonquadratic(state: State, position: Array, values: Array) -> None:
    """Write the non-quadratic term to `values`: each row's sum, then that of entries in no row.

    The caller must have written the predictor, as `set_predictor` does.
    """
    evaluate_graph(state, state.workspace.nonquadratic, position)
    entries, entry_row = state.workspace.nonquadratic.results, state.density.entry_row
    clear_array(values[: state.rows + 1])
    if state.rows == 1:
        total = 0.0
        for k in range(entry_row.size):
            total += entries[k]
        values[0] = total
    else:
        for k in range(entry_row.size):
            values[entry_row[k]] += entries[k]


@internal
def _finalize_values(state: State, position: Array, with_gradient: bool) -> float:
    """Correct the quadratic `workspace.values` and add the non-quadratic term. Return the total.

    Non-finite values become -inf. If expanded squares lose precision in a batch of several rows,
    only the total is known, and each row gets NaN, which every Metropolis test rejects.
    """
    values, rows, total, is_expanded = state.workspace.values, state.rows, 0.0, True
    for value in values:
        total += value
    if is_weighted(state) and not is_accurate(total, estimate_rounding_error(state)):
        total, is_expanded = evaluate_unexpanded(state, position), False
        copy_array(state.workspace.unexpanded.results[1:], state.workspace.gradient)
    if not is_quadratic(state):
        set_predictor(state, position)
        evaluate_nonquadratic(state, position, state.workspace.nonquadratic_values)
        for row in range(rows + 1):
            values[row] += state.workspace.nonquadratic_values[row]
            total += state.workspace.nonquadratic_values[row]
    if with_gradient and not is_quadratic(state):
        K, term_gradient, size = (
            state.density.K,
            state.workspace.nonquadratic.results[state.density.entry_row.size :],
            rows * state.n,
        )
        for i in range(size):
            state.workspace.gradient[i] += dot_matrix_row(K, i, term_gradient)
        for k in range(state.hyperparameter_count):
            state.workspace.gradient[size + k] += term_gradient[state.density.c.size + k]
        state.counts[COST] += 0.12 * K.values.size + 3 * K.column.size
    total = total if abs(total) < np.inf else -np.inf
    for row in range(rows + 1):
        values[row] = values[row] if abs(values[row]) < np.inf else -np.inf
        values[row] = values[row] if is_expanded else np.nan
    if rows == 1:
        values[0], values[1] = total, 0.0
    return total


@internal
def _evaluate_in_support(state: State, position: Array, with_gradient: bool) -> float:
    """Implement `evaluate_log_density` without inequalities or finite differences."""
    n, rows, terms, problem = state.n, state.rows, state.density.terms, state.density.problem
    values, gradient, field = (
        state.workspace.values,
        state.workspace.gradient,
        state.workspace.field,
    )
    size, term_count = rows * n, terms.constant.size
    set_fields(state, position, field)
    if not is_weighted(state):
        for row in range(rows):
            x, row_field = position[row * n : (row + 1) * n], field[row * n :]
            values[row] = (dot(x, row_field) + dot(x, get_batch_row(problem.b, row))) / 2
        values[rows] = 0.0
        clear_array(gradient[size:])
        copy_array(field, gradient)
        return _finalize_values(state, position, with_gradient)
    set_sums(state, position, field)
    # Only the gradient in theta depends on the sums, and moves of several rows do not use that.
    if rows == 1 or is_different(position[size:], state.workspace.scales.arguments[term_count:]):
        evaluate_graph(state, state.workspace.scales, position)
    results, linear = state.workspace.scales.results, terms.linear
    weights = results[1 : 1 + term_count]
    values[rows] = results[0] + dot(weights, terms.constant)
    for row in range(rows):
        total = 0.0
        for i in range(row * n, (row + 1) * n):
            b, weighted_sum = (
                dot_matrix_row(linear, i, weights),
                compute_weighted_field(terms, weights, field, i),
            )
            total += position[i] * (b + weighted_sum / 2)
            gradient[i] = b + weighted_sum
        values[row] = total
    copy_array(results[1 + term_count :], gradient[size:])
    return _finalize_values(state, position, with_gradient)


@kernel
def evaluate_log_density(state: State, position: Array, with_gradient: bool) -> float:
    """Return the log density at `position`, which must be inside the bounds.

    Fills `workspace.values`, and `workspace.gradient` if `with_gradient`. A non-finite value or a
    violated inequality gives -inf. With one row, `workspace.values[0]` is the total. A graph
    without a gradient uses finite differences.
    """
    rows, n, values, total = state.rows, state.n, state.workspace.values, 0.0
    use_differences = with_gradient and not state.density.is_smooth
    derivatives, base_values = state.workspace.differences, state.workspace.base_values
    width = n + state.hyperparameter_count if rows == 1 else n
    # Evaluate at the position, with each coordinate perturbed in all rows, then at the position.
    for k in range(-1, width + 1 if use_differences else 0):
        for row in range(rows if 0 <= k < width else 0):
            derivatives[row * n + k] = x = position[row * n + k]
            step = _FINITE_DIFFERENCE_STEP * (abs(x) + _FINITE_DIFFERENCE_STEP)
            position[row * n + k] += (
                step if x + step < get_batch_row(state.density.problem.upper, row)[k] else -step
            )
        total = _evaluate_in_support(
            state, position, to_runtime_bool(with_gradient and not use_differences)
        )
        for row in range(rows if count_inequalities(state.density.inequalities) else 0):
            if not is_inside(state.density.inequalities, row, position[row * n :]):
                values[row] = total = -np.inf
        if k < 0:
            copy_array(values, base_values)
        for row in range(rows if 0 <= k < width else 0):
            i = row * n + k
            position[i], derivatives[i] = (
                derivatives[i],
                (values[row] - base_values[row]) / (position[i] - derivatives[i]),
            )
    for i in range(rows * width if with_gradient else 0):
        derivative = derivatives[i] if use_differences else state.workspace.gradient[i]
        state.workspace.gradient[i] = derivative if abs(derivative) < 1e150 else 0.0
    return total


@kernel
def evaluate_log_densities(state: State, points: Array, values: Array, gradients: Array) -> None:
    """Fill `values` (count, rows + 1) with each row's log density at `points`, then the total.

    Also fills `gradients`, unless it is empty.
    """
    for k in range(len(points)):
        total = evaluate_log_density(state, points[k], gradients.size > 0)
        copy_array(state.workspace.values, values[k])
        values[k, -1] = total
        if gradients.size:
            copy_array(state.workspace.gradient, gradients[k])


@internal
def evaluate_from_fields(state: State, replica: int) -> float:
    """Return the log density at the position of `replica`, from its cached fields.

    Fills `workspace.values` as `evaluate_log_density` does, and computes no gradient.
    """
    rows, values, terms, weights = (
        state.rows,
        state.workspace.values,
        state.density.terms,
        state.weights[replica],
    )
    refresh_cache(state, replica)
    values[rows] = 0.0
    if is_weighted(state):
        set_sums(state, state.position[replica], state.field[replica])
        evaluate_graph(state, state.workspace.scales, state.position[replica])
        values[rows] = state.workspace.scales.results[0] + dot(weights, terms.constant)
    for row in range(rows):
        x, (_, b, field) = (
            get_row_position(state, replica, row),
            get_conditional(state, replica, row),
        )
        if not is_weighted(state):
            values[row] = (dot(x, field) + dot(x, b)) / 2
            continue
        total = 0.0
        for i in range(x.size):
            total += x[i] * (
                b[i] + compute_weighted_field(terms, weights, field, row * x.size + i) / 2
            )
        values[row] = total
    return _finalize_values(state, state.position[replica], to_runtime_bool(False))


@internal
def evaluate_draw(state: State) -> float:
    """Return the log density of replica 0, and count it as `UNRESOLVED` near float64's limit.

    The result is NaN for a fixed quadratic target if it would require a product with A.
    """
    if state.stale[0] and is_quadratic(state) and not is_weighted(state):
        return np.nan
    total = evaluate_from_fields(state, to_runtime_int(0))
    error = estimate_rounding_error(state)
    if not is_accurate(total, error):
        state.counts[UNRESOLVED] += EPSILON * error * _RESOLUTION_MARGIN > _MAX_RESOLUTION_ERROR
    return total
