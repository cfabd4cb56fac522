"""The thresholds of adaptation. Cost is in nominal nanoseconds, and is counted, never timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdaptationConfig:
    """One field for each threshold, with its reason."""

    # A pilot run has this many draws, and up to four times as many within `pilot_cost`.
    pilot_draws: int = 96
    pilot_cost: float = 2e7
    # A draw may cost this much, or else as much as 600 sweeps.
    max_draw_cost: float = 1e7
    # The cost of recording one draw in PyMC, which hides any gain far below it.
    recording_cost: float = 4e4
    # Draws are good up to the first lag-1 autocorrelation. A model's pilot run measures their cost
    # up to the second, and past the third they do not mix.
    good_correlation: float = 0.4
    resolved_correlation: float = 0.6
    max_correlation: float = 0.8
    # A pilot run is too short to see a fitted proposal stick in a tail, as exact moves and NUTS do
    # not. So the cost of such a candidate is divided by a discount.
    surrogate_discount: float = 0.4
    gaussian_discount: float = 0.6
    # The fraction of divergent draws that doubles a candidate's cost.
    divergence_rate: float = 0.02

    # Burn-in ends after the first of these windows in which the log density has not drifted.
    burn_in_windows: tuple[int, ...] = (8, 12, 20, 40, 80, 160, 320, 640)
    # Slices of every coordinate, or that factorize A, are affordable up to this many coordinates.
    max_sliced_coordinates: int = 32
    # The interval of a slice spans this many standard deviations.
    slice_span: float = 4.0
    # A funnel may hide from a pilot run, so every schedule interweaves at least this often.
    min_interweaving_rate: float = 0.2
    # Each color of a surrogate sweep costs one evaluation of the non-quadratic term.
    max_colors: int = 16

    # Split HMC keeps a dense Gaussian for each row, up to these sizes.
    max_dense_width: int = 400
    max_dense_entries: float = 1e7
    # Trajectories stick in some regions, so each coordinate-wise move gets this fraction of cost.
    backup_fraction: float = 0.04
    # The acceptance rate of NUTS.
    target_acceptance: float = 0.8
    # Where warm-up had to split steps, the step size of NUTS varies by this factor.
    wide_step_range: float = 4.0
    # The draws and the largest tree depth in each window of NUTS. The last fits the step size.
    nuts_windows: tuple[tuple[int, int], ...] = (
        (10, 5), (15, 6), (25, 7), (50, 8), (100, 10), (60, 10),
    )  # fmt: skip
    # NUTS transforms a bound away if it lies within this many standard deviations of the draws.
    max_bound_distance: float = 100.0
    # The mass matrix corrects up to this many directions, whose variance is off by this ratio.
    # The ratio doubles where the draws are few for their dimension.
    max_rank: int = 64
    min_variance_ratio: float = 1.5

    # Only round trips show that no mode is missed. A draw needs this many on average.
    min_round_trips: float = 0.005
    # A pilot run waits for this many round trips, and a chain scans at the full rate until as
    # many were due.
    evidence_round_trips: int = 6
    # Modes in the hyperparameters are crossed by round trips alone, so a draw needs this many.
    hyperparameter_round_trips: float = 0.4
    # A move carries the chain between modes, or serves at a temperature, from this acceptance on.
    min_acceptance: float = 0.3
    max_temperatures: int = 200
    # The scans between respacings of a ladder: first alone, then with independence proposals.
    blind_scans: tuple[int, ...] = (16, 24, 32)
    guided_scans: tuple[int, ...] = (48, 64, 96, 128)

    # Up to this many exploratory chains start from scattered hyperparameters.
    exploratory_chains: int = 48
    # A chain has reached the reference mode within this many of its standard deviations.
    mode_radius: float = 5.0
    # A point holds no mass this far below the reference mode, in log density plus log volume.
    negligible_log_mass: float = 12.0


CONFIG = AdaptationConfig()
