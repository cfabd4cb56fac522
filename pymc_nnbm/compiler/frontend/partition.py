"""Selection of the variables that the step samples, and their partition into blocks.

The quadratic block is x, chosen so that the log density is as nearly quadratic in it as possible. A
factor is a large variable that multiplies x, and in which the log density is also quadratic. The
remaining sampled variables are hyperparameters. PyMC's other steps update the conditioning
variables. A group is collapsed if its hyperparameters are sampled with x integrated out.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import Competence
from pytensor.graph.traversal import ancestors

from pymc_nnbm.compat import get_competence
from pymc_nnbm.compiler.analysis.degree import compute_degrees
from pymc_nnbm.compiler.analysis.folding import ConstantFolder
from pymc_nnbm.compiler.frontend.block_selection import select_blocks
from pymc_nnbm.compiler.frontend.log_z_methods import (
    LogZMethod,
    Method,
    find_log_z_parents,
    select_log_z_methods,
)
from pymc_nnbm.compiler.frontend.regions import RegionVariable, create_variables, find_constraint
from pymc_nnbm.compiler.frontend.terms import Term, build_terms, find_parents, split_summands
from pymc_nnbm.compiler.frontend.variables import FreeVariable, Point, has_default_support
from pymc_nnbm.distributions.variable import is_rectified_gaussian
from pymc_nnbm.normalizer.exact import MAX_EXACT_DIMENSION

# Hyperparameters are updated singly or with one dense metric. Above this count, NUTS is faster.
MAX_HYPERPARAMETERS = 300
# Under a non-quadratic term, a shorter ordering is sampled more efficiently as a hyperparameter.
_MIN_ORDERING_LENGTH = 9
# Integrating x out needs dense linear algebra per row, and Metropolis scales to few parameters.
_MAX_COLLAPSED_SIZE, _MAX_COLLAPSED_ROWS, _MAX_COLLAPSED_HYPERPARAMETERS = 1000, 20, 12
# Particles ignore the inequalities, and few would satisfy more than this many.
_MAX_COLLAPSED_INEQUALITIES = 2


class VariablePartition(NamedTuple):
    """The variables and logp `terms` of one group.

    `blocks[0]` is the quadratic block, and each further block is a factor. A `joint` group is
    lowered as one row, even if its rows are independent given the hyperparameters.
    `log_z_methods` covers the variables whose log Z is approximated.
    """

    blocks: list[list[FreeVariable]]
    hyperparameters: list[FreeVariable]
    conditioning: list[FreeVariable]
    terms: list[Term]
    log_z_methods: dict[Any, LogZMethod]
    collapsed: bool = False
    joint: bool = False

    @property
    def sampled_variables(self) -> list[FreeVariable]:
        """The variables that the step samples: those of `blocks`, then the hyperparameters."""
        return [*(v for block in self.blocks for v in block), *self.hyperparameters]


def fold_terms(
    terms: list[Term], variables: list[FreeVariable], point: Point
) -> tuple[ConstantFolder, list[Term]]:
    """Fold the constants of `terms` at the current data, and split the terms into summands.

    Returns the `ConstantFolder`, which holds the values of `variables` at `point`, and the
    summands.
    """
    values = {v.sampler_input: v.read_value(point, False).reshape(v.shape) for v in variables}
    limits = {
        v.sampler_input: v.compute_bounds(point)
        for v in variables
        if v.is_boxed and not v.bound_parents
    }
    graph = ConstantFolder(values, limits)
    folded = graph([term.entries for term in terms])
    pairs = zip(folded, terms, strict=True)
    return graph, [
        Term(summand, term.owner) for v, term in pairs for summand in split_summands(v, graph)
    ]


def _find_connected_groups(
    dependency_sets: Iterable[set[Any]], free_rvs: list[Any]
) -> list[list[Any]]:
    """Partition `free_rvs` into the groups that `dependency_sets` connect, preserving order."""
    groups = [{rv} for rv in free_rvs]
    for involved in dependency_sets:
        if connected := [group for group in groups if group & involved]:
            groups = [group for group in groups if not group & involved] + [set().union(*connected)]
    ordered_groups = [[rv for rv in free_rvs if rv in group] for group in groups]
    return sorted(ordered_groups, key=lambda group: free_rvs.index(group[0]))


def is_third_party(step_class: type) -> bool:
    """Return whether a step method may target something other than the model's logp."""
    return step_class.__module__.partition(".")[0] not in ("pymc", "pymc_nnbm")


def find_claimed_variables(model: Any) -> set[Any]:
    """Return the free variables for which a third-party step method is preferred or ideal.

    Their logp may be a placeholder, as that of a BART variable is.
    """
    return {
        rv
        for method in filter(is_third_party, STEP_METHODS)
        for rv in model.free_RVs
        if getattr(method, "name", None) != "reflective_slice"
        and get_competence(method, rv) >= Competence.PREFERRED
    }


def find_unsupported_transforms(model: Any) -> set[Any]:
    """Return each free `RectifiedGaussian` whose transform gives it an unknown support."""
    rectified = filter(is_rectified_gaussian, model.free_RVs)
    return {
        v for v in rectified if not (has_default_support(model, v) or find_constraint(model, v))
    }


def _find_excluded_variables(
    model: Any, variables: dict[Any, FreeVariable], estimate_parents: set[Any]
) -> set[Any]:
    """Return the free variables to leave to NUTS or to a third-party step method.

    These are the parents of a `RectifiedGaussian`'s bounds, the `estimate_parents` (which benefit
    from the gradient of log Z), variables whose transform changes the support, and claimed
    variables.
    """
    parents = estimate_parents.union(
        *(v.bound_parents for rv, v in variables.items() if is_rectified_gaussian(rv))
    )
    return (
        find_unsupported_transforms(model)
        | {rv for rv in parents if not is_rectified_gaussian(rv)}
        | find_claimed_variables(model)
    )


def _find_misplaced_regions(partition: VariablePartition, terms: list[Term]) -> list[Any]:
    """Return the random variables of `partition` that are better left in PyMC's transformed space.

    A region must be part of x. Unless it is a long ordering, the folded `terms` must also be
    quadratic in x, since NUTS suits other densities better and cannot reflect.
    """
    x, is_plain = partition.blocks[0], not (partition.blocks[1:] or partition.log_z_methods)
    graphs = [term.entries for term in terms]
    degrees = compute_degrees(
        [v.sampler_input for v in x], graphs, [v.sampler_input for v in partition.hyperparameters]
    )
    is_quadratic = is_plain and all(degrees.get(v, 0) <= 2 for v in graphs)

    def is_well_placed(v: FreeVariable) -> bool:
        if v.is_in_simplices:
            # `PairSlice` runs beside sweeps alone, so nothing may call for tempering.
            is_concave = all(_is_concave(w, False) for w in x if is_rectified_gaussian(w.rv))
            return v in x and is_quadratic and is_concave and not partition.conditioning
        is_long_ordering = v.concentration is None and v.shape[-1] >= _MIN_ORDERING_LENGTH
        return v in x and (is_quadratic or is_long_ordering or is_rectified_gaussian(v.rv))

    regions = (v for v in partition.sampled_variables if isinstance(v, RegionVariable))
    return [v.rv for v in regions if not is_well_placed(v)]


def _partition_groups(
    model: Any,
    requested: list[Any] | None,
    point: Point,
    estimate_parents: set[Any],
    methods: dict[Any, LogZMethod],
    unboxed: Collection[Any] = (),
) -> list[VariablePartition]:
    """Return a partition of each connected group of the `requested` variables (None for all).

    If `requested` is None, `estimate_parents` are excluded. The `unboxed` keep PyMC's transform.
    """
    variables = create_variables(model, point)
    excluded = (
        _find_excluded_variables(model, variables, estimate_parents) if requested is None else set()
    )
    free_rvs = [
        rv for rv, v in variables.items() if v.is_continuous and v.size and rv not in excluded
    ]
    free_rvs = free_rvs if requested is None else [rv for rv in variables if rv in requested]
    constrained = [rv for rv in free_rvs if find_constraint(model, rv)]
    if regions := [rv for rv in constrained if rv not in unboxed]:
        variables = create_variables(model, point, regions)
    for v in variables.values():
        # Bounds must be constant during the step. Otherwise the variable keeps PyMC's transform.
        v.is_boxed &= v.bound_parents.isdisjoint(free_rvs) and v.rv not in unboxed
    involved = {v: find_parents(model, v) for v in (*model.basic_RVs, *model.potentials)}
    requires_rectified_gaussian = requested is None and any(map(is_rectified_gaussian, free_rvs))
    partitions = []
    for group in _find_connected_groups(involved.values(), free_rvs):
        own_methods = {rv: v for rv, v in methods.items() if v.parents <= set(group)}
        if requires_rectified_gaussian and not (
            own_methods or any(map(is_rectified_gaussian, group))
        ):
            continue
        owners = [v for v, rvs in involved.items() if rvs.intersection(group)]
        neighbors = {
            rv: variables[rv] for rv in variables if any(rv in involved[v] for v in owners)
        }
        terms = build_terms(model, owners, variables)
        candidates = [variables[rv] for rv in group]
        # The prior of a Dirichlet region need not be quadratic.
        simplices = [v.rv for v in candidates if v.concentration is not None]
        folded = fold_terms(terms, list(neighbors.values()), point)[1]
        folded = [term for term in folded if term.owner not in simplices]
        # No other sampler has an approximate log Z, so any boxed variable has to serve as x. The
        # general kernel can also take a constrained variable as x, in PyMC's transformed space.
        fallbacks = [[v] for v in candidates if (own_methods and v.is_boxed) or v.rv in constrained]
        if not (blocks := select_blocks(candidates, folded, point) or fallbacks[:1]):
            continue
        hyperparameters = [v for v in candidates if not any(v in block for block in blocks)]
        partition = VariablePartition(blocks, hyperparameters, [], terms, own_methods)
        # Only the quadratic block supports bounds that depend on conditioning variables.
        misplaced = [v.rv for v in candidates if v not in blocks[0] and v.bound_parents]
        while requested is None and sum(v.size for v in hyperparameters) > MAX_HYPERPARAMETERS:
            hyperparameters.remove(largest := max(hyperparameters, key=lambda v: v.size))
            misplaced += [largest.rv] * isinstance(largest, RegionVariable)
        conditioning = [v for v in neighbors.values() if v not in partition.sampled_variables]
        partition = partition._replace(conditioning=conditioning)
        if misplaced := misplaced + _find_misplaced_regions(partition, folded):
            return _partition_groups(
                model, requested, point, estimate_parents, methods, [*unboxed, *misplaced]
            )
        partitions.append(partition._replace(joint=any(v.is_in_simplices for v in candidates)))
    return partitions


def _is_concave(variable: FreeVariable, is_estimated: bool) -> bool:
    """Return whether the log density of the `RectifiedGaussian` `variable` is certainly concave.

    If its log Z `is_estimated` at each evaluation, an indefinite A is rejected past a small n.
    """
    op = variable.rv.owner.op
    rejects_indefinite = is_estimated and variable.shape[-1] > MAX_EXACT_DIMENSION
    return rejects_indefinite or op.is_definite(variable.rv.owner)


def _has_unknown_shape(rv: Any) -> bool:
    """Return whether free variables change the A of `rv` by more than a scalar factor."""
    return rv.owner.op.get_parameters(*rv.owner.inputs).matrix.extract_scales() is None


def _collapse_partition(
    model: Any, partition: VariablePartition, point: Point, estimated: set[Any]
) -> VariablePartition | None:
    """Return `partition` as collapsed, if it is small, unconditioned, and concave in its priors.

    `estimated` holds the random variables whose log Z depends on free variables.
    """
    (quadratic_block, *factors), methods = partition.blocks, partition.log_z_methods
    rectified = [v for v in quadratic_block if is_rectified_gaussian(v.rv)]
    untabulated = estimated.intersection(v.rv for v in rectified) - set(methods)
    regions = [(v.region, v.size // v.shape[-1]) for v in rectified if v.region]
    inequality_count = sum(v.support.inequality_count * rows for v, rows in regions)
    if (
        factors
        or partition.conditioning
        or any(isinstance(v, RegionVariable) for v in quadratic_block)
        or not (untabulated or any(_has_unknown_shape(v.rv) for v in rectified if v.rv in methods))
        or not all(_is_concave(v, v.rv in untabulated) for v in rectified)
        or any(v.method is not Method.TABLE for v in methods.values())
        or any(v.parents.intersection(w.rv for w in quadratic_block) for v in methods.values())
        or inequality_count > (0 if untabulated else _MAX_COLLAPSED_INEQUALITIES)
        or not 0 < sum(v.size for v in partition.hyperparameters) <= _MAX_COLLAPSED_HYPERPARAMETERS
        or sum(v.size for v in quadratic_block) > _MAX_COLLAPSED_SIZE
        or sum(v.size // v.shape[-1] for v in rectified) > _MAX_COLLAPSED_ROWS
    ):
        return None
    terms = fold_terms(partition.terms, partition.sampled_variables, point)[1]
    degrees = compute_degrees(
        [v.sampler_input for v in quadratic_block], [term.entries for term in terms]
    )
    is_quadratic = all(degrees.get(v, 0) <= 2 for v, _ in terms)
    # A quadratic potential may be convex. Only a table lets a group fall back on other moves.
    if any(degrees.get(v) == 2 for v, owner in terms if owner in model.potentials) or (
        untabulated and not is_quadratic
    ):
        return None
    return partition._replace(collapsed=True, joint=inequality_count > 0 or not is_quadratic)


def partition_variables(
    model: Any, requested: list[Any] | None, point: Point, *, collapse: bool = False
) -> list[VariablePartition]:
    """Return a partition of each connected group of variables that has a quadratic block.

    Groups consist of the `requested` variables or, if that is None, of all supported continuous
    variables. By default, the parents of a log Z that is estimated at each evaluation are sampled
    only if `collapse` is true and their group can be collapsed.
    """
    parents, methods = find_log_z_parents(model), {}
    # NUTS uses the gradient of a box probability, as in a probit, more efficiently than this step.
    graph = [v for v in ancestors([*model.basic_RVs, *model.potentials]) if v.owner]
    estimates = (v for v in graph if getattr(v.owner.op, "estimates_logp", False))
    estimate_parents = set().union(*(find_parents(model, v) for v in estimates))
    if parents:
        variables = create_variables(model, point)
        excluded = _find_excluded_variables(model, variables, estimate_parents)
        available = [variables[rv] for rv in requested or set(variables) - excluded]
        methods = select_log_z_methods(model, parents, [v for v in available if v.is_continuous])
    estimate_parents = estimate_parents.union(*(parents[v] for v in parents if v not in methods))
    # A log Z is approximated in its parents' transformed space.
    unboxed = [rv for v in parents.values() for rv in v if find_constraint(model, rv)]
    groups = (
        _partition_groups(model, requested, point, set(), methods, unboxed)
        if collapse and parents
        else []
    )
    collapsed = [v for w in groups if (v := _collapse_partition(model, w, point, set(parents)))]
    collapsed_rvs = {v.rv for partition in collapsed for v in partition.sampled_variables}
    others = _partition_groups(model, requested, point, estimate_parents, methods, unboxed)
    return collapsed + [
        partition
        for partition in others
        if collapsed_rvs.isdisjoint(v.rv for v in partition.sampled_variables)
    ]
