"""The result of `diagnose`, and its printed form."""

from dataclasses import dataclass, field

import pandas as pd

from pymc_nnbm.kernels.runtime.jit import Array

_MAX_REPORT_ROWS = 8


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`. Its string form is the report.

    Attributes
    ----------
    summary : DataFrame
        R-hat, bulk and tail ESS and the mean's MCSE, for each scalar.
    mode_shares : DataFrame or None
        The fraction of each chain's draws in each mode, and the `expected` fraction. None if the
        modes are unknown.
    crossings, round_trips : ndarray or None
        For each chain, the number of mode changes and of replica round trips of the ladder.
    problems : list of str
        Each failed check, with a remedy. `ok` is true if there are none.
    mode_weight_stderr : Series or None
        The standard error of each `expected` fraction. None if the trace does not record it.
    mode_row : int or None
        For a variable with several rows, the flat index of the one that `mode_shares` describes.
    pinned : list of str
        Values that the model holds constant. They are left out of `summary`.
    """

    summary: pd.DataFrame
    mode_shares: pd.DataFrame | None
    crossings: Array | None
    round_trips: Array | None
    problems: list[str]
    mode_weight_stderr: pd.Series | None = None
    mode_row: int | None = None
    pinned: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        worst = self.summary.sort_values("ess_bulk", na_position="first").head(_MAX_REPORT_ROWS)
        formats = {
            "r_hat": "{:.3f}",
            "ess_bulk": "{:.0f}",
            "ess_tail": "{:.0f}",
            "mcse_mean": "{:.2g}",
        }
        table = worst.to_string(formatters={name: text.format for name, text in formats.items()})
        lines = [
            f"The {len(worst)} of {len(self.summary)} values with the smallest ESS:",
            table,
            "",
        ]
        if self.pinned:
            names = ", ".join(self.pinned[:_MAX_REPORT_ROWS]) + (
                ", ..." if self.pinned[_MAX_REPORT_ROWS:] else ""
            )
            lines.append(f"Constant in all chains, and taken as pinned or observed: {names}")
        fractions = self.mode_shares
        if fractions is not None and len(fractions) > 1:
            shown = fractions.head(_MAX_REPORT_ROWS).copy()
            stderr = self.mode_weight_stderr
            shown.insert(1, "stderr", "unknown" if stderr is None else stderr)
            lines += [
                f"Fractions of the {len(fractions)} modes visited{describe_row(self.mode_row)}, "
                "largest first:",
                shown.to_string(float_format="{:.3f}".format),
            ]
            lines.append(f"Crossings between modes, by chain: {self.crossings}")
        if self.round_trips is not None and self.round_trips.any():
            lines.append(f"Round trips of the ladder, by chain: {self.round_trips}")
        if fractions is None:
            lines.append("Modes were not checked. For fixed A and b, pass them to diagnose.")
        if self.ok:
            return "\n".join([*lines, "Verdict: no problem found."])
        return "\n".join(
            [*lines, "Verdict: do not trust these draws.", *(f"- {p}" for p in self.problems)]
        )


def describe_row(row: int | None) -> str:
    return "" if row is None else f" in row {row}"
