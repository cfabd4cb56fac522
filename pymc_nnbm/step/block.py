"""The update of one group of variables: converts PyMC points to and from sampler positions."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_not
from typing import Any

import numpy as np

from pymc_nnbm.collapsed.marginal import can_integrate
from pymc_nnbm.collapsed.sampler import CollapsedSampler, run_collapsed_pilot
from pymc_nnbm.compiler.backend.codegen import Compiler
from pymc_nnbm.compiler.backend.lowering import lower_partition
from pymc_nnbm.compiler.backend.verification import Verifier
from pymc_nnbm.compiler.frontend.partition import VariablePartition
from pymc_nnbm.compiler.frontend.variables import FreeVariable, Point
from pymc_nnbm.compiler.normalizers.substitution import approximate_log_z
from pymc_nnbm.density.copositivity import check_normalizable
from pymc_nnbm.density.linalg import limit_blas_threads
from pymc_nnbm.density.origin import choose_origin, measure_magnitude
from pymc_nnbm.density.support import Support
from pymc_nnbm.kernels.runtime.jit import Array, Rng
from pymc_nnbm.modes.search import NoValidStartError
from pymc_nnbm.sampling.adaptation.warm_up import warm_up
from pymc_nnbm.sampling.sampler import Sampler, SharedTuning, Snapshot
from pymc_nnbm.sampling.stats import Columns
from pymc_nnbm.step.log_z_fitting import LogZFitter
from pymc_nnbm.validation import inputs

Stats = dict[str, Any]

# The maximum number of times that the origin is moved toward the posterior.
_MAX_ORIGIN_SHIFTS = 3
# The density is verified whenever the draw count has grown by the first factor (the second if it
# depends on conditioning variables), and at least every _MAX_VERIFICATION_INTERVAL draws.
_VERIFICATION_GROWTHS, _MAX_VERIFICATION_INTERVAL = (16, 3), 5000


@dataclass
class Progress:
    """A batch of draws, of which the last `remaining_count` have not been returned yet.

    `returned_bytes` holds the values last returned to PyMC, to detect a change by another step.
    """

    values: Point = field(default_factory=dict)
    stats: Stats = field(default_factory=dict)
    remaining_count: int = 0
    returned_bytes: list[bytes] = field(default_factory=list)


@dataclass
class VerificationSchedule:
    """The `draw_count`, the count at the next verification, and the last verified `position`."""

    draw_count: int = 0
    next_draw_count: int = 4
    position: Array | None = None


class Block:
    """Updates the variables of one `VariablePartition`, conditional on the others."""

    def __init__(
        self, model: Any, partition: VariablePartition, point: Point, moves: str, compiler: Compiler
    ) -> None:
        self.moves, self.names = moves, [v.name for v in partition.sampled_variables]
        self._verifier, self._compiler = Verifier(model, partition), compiler
        self._model, self._exact_partition = model, partition
        self._approximate_log_z(partition)
        self._has_variable_bounds = any(v.bound_parents for v in partition.blocks[0])
        self._lower_model(point, {})
        position = self._read_start(point)
        if (shifted := self._shift_origin(point, position, True)) is not None:
            position = shifted
        self._verifier.verify_density(self.density, self.layout, point, position, None)
        self._pilot_start: Point | None = {k: np.array(v) for k, v in point.items()}
        self.reset_chain()

    def reset_chain(self) -> None:
        self.sampler: Any = None
        self.progress, self._schedule = Progress(), VerificationSchedule()

    @property
    def state(self) -> tuple[tuple[Snapshot, list[Any]] | None, Progress]:
        return self.sampler and (self.sampler.snapshot, self._log_z.fits), self.progress

    @state.setter
    def state(self, saved: tuple[tuple[Snapshot, list[Any]] | None, Progress]) -> None:
        (chain_state, self.progress), self.sampler = saved, None
        if chain_state is not None:
            self._prepare_sampling()
            self._create_sampler(chain_state[0].position)
            self.sampler.snapshot, self._log_z.fits = chain_state

    def _approximate_log_z(self, partition: VariablePartition) -> None:
        self.partition, approximations = approximate_log_z(self._model, partition)
        self._log_z = LogZFitter(approximations)
        self._pilot_fits = self._log_z.fits

    def _look_up_log_z(self, position: Array, tolerance: float) -> float:
        return self._log_z.look_up_terms(self.layout, position, tolerance)

    def _create_sampler(self, position: Array) -> None:
        """Start a chain at `position`, with the fits of log Z that the pilot run left."""
        self._log_z.fits = self._pilot_fits
        if self.partition.collapsed:
            snapshot = self._collapsed_pilot._replace(position=position)
            self.sampler = CollapsedSampler(self.density, snapshot, self._look_up_log_z)
        else:
            self.sampler = Sampler(self.shared, position)

    def __getstate__(self) -> dict[str, Any]:
        """Drop the sampler, whose memory addresses are invalid in another process."""
        return self.__dict__ | {"sampler": None, "progress": Progress()}

    def _lower_model(self, point: Point, origins: dict[FreeVariable, Array]) -> None:
        """Build the density and layout at `point`, with each variable shifted by `origins`."""
        self.density, self.layout = lower_partition(self.partition, point, origins, self._compiler)
        self.shared, self._origins = SharedTuning(self.density, self.moves), origins

    def _shift_origin(self, point: Point, position: Array, optimize: bool) -> Array | None:
        """Lower the model again with a new origin if the density loses precision at `position`.

        Return `position` relative to the new origin, or None if the origin is unchanged.
        """
        old_origin = self.layout.origin[self.layout.order]
        if (origin := choose_origin(self.density, position, old_origin, optimize)) is None:
            return None
        flat = self.layout.to_flat_values(position)
        origins = self.layout.split_positions((origin - old_origin)[None])
        # A bounded hyperparameter is nonlinear in the position, so a shift would cancel nothing.
        unshifted = [
            v
            for v in self.partition.hyperparameters
            if v.region or (v.is_boxed and v.bound_transform)
        ] + [v for v in self.partition.blocks[0] if v.is_in_simplices]
        self._lower_model(
            point, {v: x[0] for v, x in origins.items() if x.any() and v not in unshifted}
        )
        return self.layout.to_position(flat)

    def _prepare_sampling(self) -> None:
        """Run the pilot once, from the step's initial point, so that all processes agree."""
        if self._pilot_start is not None:
            # If that point has zero density, pm.sample(initvals=...) may still supply a valid one.
            with suppress(NoValidStartError):
                if self.partition.collapsed:
                    self._run_collapsed_pilot(self._pilot_start)
                if not self.partition.collapsed:
                    self._run_shared_pilot(self._pilot_start)
            self._pilot_start, self._pilot_fits = None, self._log_z.fits

    def _run_collapsed_pilot(self, point: Point) -> None:
        """Warm up once for all chains, or lower the model again if x cannot be integrated out."""
        position = self.layout.read_position(point)
        if can_integrate(self.density, position):
            self._collapsed_pilot = run_collapsed_pilot(self.density, position, self._look_up_log_z)
        else:
            self._approximate_log_z(self._exact_partition._replace(collapsed=False))
            self._lower_model(point, self._origins)

    def _run_shared_pilot(self, point: Point) -> None:
        """Tune once for all chains from `point`. Lower the model again if the pilot requires it."""
        start = self.layout.read_position(point)
        locations = self._log_z.approach_posterior(self.density, self.layout, start)
        position: Array | None = locations[-1]
        self.shared.mode_locations = locations if len(locations) > 1 else None
        for remaining_shifts in reversed(range(_MAX_ORIGIN_SHIFTS + 1)):
            assert position is not None
            if self._origins:
                # A pilot run that starts far from the posterior would mistake drift for modes.
                position = self._run_burn_in(point, position)
            # Where a scale varies widely, only some of the draws show that digits are lost.
            draws = self.shared.run_pilot(position)
            while self._log_z.refine_fits(self.layout, draws):
                draws = self.shared.run_pilot(draws[-1])
            position = max(draws[::-1], key=partial(measure_magnitude, self.density))
            if (
                not remaining_shifts
                or (position := self._shift_origin(point, position, False)) is None
            ):
                break
        density = self.density
        if self.shared.mode_locations is not None and density.rows > 1 and not density.factors:
            # Only a ladder over all rows at once can move hyperparameters between modes.
            self.partition = self.partition._replace(joint=True)
            self._lower_model(point, self._origins)
            self._run_shared_pilot(point)

    def _run_burn_in(self, point: Point, position: Array) -> Array:
        """Run burn-in from `position`, shifting the origin as needed. Return the final position."""
        rng = np.random.default_rng(0)
        for _ in range(0 if self.density.is_fixed_quadratic else _MAX_ORIGIN_SHIFTS):
            position = warm_up(self.density, position, rng, False)[1][-1]
            if (shifted := self._shift_origin(point, position, False)) is not None:
                position = shifted
        return position

    def _read_start(self, point: Point) -> Array:
        """Return `point` as a position. Raise `ValueError` if it is not a valid start."""
        density, layout = self.density, self.layout
        names = ", ".join(v.rv.name for v in self.partition.blocks[0])
        for v in self.partition.sampled_variables:
            is_hyperparameter = v in self.partition.hyperparameters
            if np.isnan(x := v.read_value(point, is_hyperparameter)).any():
                raise ValueError(
                    f"The start of {v.rv.name} is outside the support. "
                    "Change or remove its initval."
                )
            if not is_hyperparameter:
                lower, upper = map(np.ravel, v.compute_bounds(point))
                inputs.check_start(v.rv.name, x, *inputs.validate_bounds(lower, upper, v.size))
        position = layout.read_position(point)
        target = density.build_conditional(position)
        if not np.isfinite(target.b.sum() + target.matrix.runs.values.sum()):
            raise ValueError(
                f"The conditional of {names} is not finite at the start. Look for NaN or inf in "
                "the data, and for invalid parameters; model.debug() shows where."
            )
        if density.nonquadratic is None:
            check_normalizable(target)
        elif self.moves != "auto":
            raise ValueError(
                f"moves={self.moves!r} needs a conditional that is quadratic in {names}, and this "
                'one is not. Use moves="auto".'
            )
        return position

    def _draw_batch(
        self, tuning: bool, is_ahead: bool, support: Support, rng: Rng
    ) -> tuple[Array, Columns]:
        """Return a batch of draws and their statistics, at which every log Z was accurate."""
        sampler, must_repeat = self.sampler, True
        while must_repeat:
            start, fits = sampler.position.copy(), self._log_z.fits
            positions, columns = sampler.draw_batch(tuning, is_ahead, support, rng)
            if self.partition.collapsed:
                break
            must_repeat = self._log_z.refine_fits(self.layout, positions)
            if any(map(is_not, fits, self._log_z.fits)):
                sampler.restart_chain(start if must_repeat else sampler.position)
        return positions, columns

    def _refill_batch(self, point: Point, point_changed: bool, tuning: bool, rng: Rng) -> None:
        """Replace `progress` with a new batch of draws, starting at `point` if `point_changed`."""
        self._prepare_sampling()
        if self.sampler is None:
            self._create_sampler(self._read_start(point))
        density, layout, sampler = self.density, self.layout, self.sampler
        if point_changed or self._has_variable_bounds:
            sampler.position = layout.read_position(point)
        elif conditioning := self.partition.conditioning:
            conditioning_values = np.concatenate([v.read_value(point, False) for v in conditioning])
            sampler.position[len(sampler.position) - len(conditioning_values) :] = (
                conditioning_values
            )
        support = density.support
        if self._has_variable_bounds:
            support = layout.build_support(point, density.rows, density.size)
        is_ahead = not (point_changed or self.partition.conditioning)
        positions, columns = self._draw_batch(tuning, is_ahead, support, rng)
        verification = self._schedule
        verification.draw_count += len(positions)
        if verification.draw_count >= verification.next_draw_count:
            current_density = (
                density if support is density.support else density.replace_support(support)
            )
            self._verifier.verify_density(
                current_density, layout, point, positions[-1], verification.position
            )
            count, verification.position = verification.draw_count, positions[-1].copy()
            growth = _VERIFICATION_GROWTHS[density.has_external_updates]
            verification.next_draw_count = min(growth * count, count + _MAX_VERIFICATION_INTERVAL)
        values = {}
        for v, flat in layout.split_positions(positions).items():
            if v in self.partition.hyperparameters:
                values[v.name] = v.to_model_values(point, flat, True)
            elif v not in self.partition.conditioning:
                values[v.name] = v.to_model_values(point, v.clip_to_interior(point, flat), False)
        # PyMC would recompile the function that records a draw for a different memory layout.
        values = {name: np.ascontiguousarray(draws) for name, draws in values.items()}
        stats = {name: column.tolist() for name, column in columns.items()}
        self.progress = Progress(values, stats, len(positions))

    def get_next_draw(self, point: Point, tuning: bool, rng: Rng) -> tuple[Point, Stats]:
        """Return the next values of the block's variables given `point`, and their statistics."""
        point_changed = [
            point[name].tobytes() for name in self.names
        ] != self.progress.returned_bytes
        if point_changed or not self.progress.remaining_count:
            with limit_blas_threads():
                self._refill_batch(point, point_changed, tuning, rng)
        progress = self.progress
        index, progress.remaining_count = -progress.remaining_count, progress.remaining_count - 1
        values = {name: draws[index, ...] for name, draws in progress.values.items()}
        progress.returned_bytes = [values[name].tobytes() for name in self.names]
        return values, {name: column[index] for name, column in progress.stats.items()}
