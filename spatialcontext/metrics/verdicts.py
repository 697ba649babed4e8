"""Sensitivity, specificity and timing error of verdicts, with one observation for each case."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from spatialcontext.structures.boxes import Array


class Verdict(NamedTuple):
    """The raters' and the model's verdict on one label in one recording. Times are seconds from its start."""

    case_id: str
    is_reached: bool
    time: float | None  # None if it is not reached, or if the raters gave no time.
    predicted_time: float | None  # None if the model says that it is not reached.


@dataclass(frozen=True)
class VerdictEstimate:
    value: float  # NaN if it is undefined, like the interval.
    interval: tuple[float, float]  # 95%.
    count: int  # The number of cases behind it.


@dataclass(frozen=True)
class VerdictScores:
    sensitivity: VerdictEstimate
    specificity: VerdictEstimate
    timing_error: VerdictEstimate  # The mean absolute error in seconds, where both say that it is reached.
    timing_bias: VerdictEstimate  # The mean signed error. It is positive if the model is late.


def _estimate_proportion(outcomes: Sequence[bool]) -> VerdictEstimate:
    """Wilson's interval, which unlike a bootstrap does not collapse when a few cases are all correct."""
    if not outcomes:
        return VerdictEstimate(math.nan, (math.nan, math.nan), 0)
    result = stats.binomtest(sum(outcomes), len(outcomes))
    low, high = result.proportion_ci(method="wilson")
    return VerdictEstimate(float(result.statistic), (float(low), float(high)), len(outcomes))


def _estimate_mean(values: Array, lower_bound: float = -math.inf) -> VerdictEstimate:
    """Student's interval."""
    mean = float(values.mean()) if len(values) else math.nan
    if len(values) < 2:
        return VerdictEstimate(mean, (math.nan, math.nan), len(values))
    half_width = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values)))
    return VerdictEstimate(mean, (max(lower_bound, mean - half_width), mean + half_width), len(values))


def score_verdicts(verdicts: Sequence[Verdict]) -> VerdictScores:
    """Score one label. A case is positive if any of its recordings is; its first timed one gives the timing error."""
    verdicts_by_case = defaultdict(list)
    for verdict in verdicts:
        verdicts_by_case[verdict.case_id].append(verdict)
    is_correct_by_truth: dict[bool, list[bool]] = {True: [], False: []}
    errors = []
    for parts in verdicts_by_case.values():
        is_reached = any(part.is_reached for part in parts)
        is_correct_by_truth[is_reached].append(is_reached == any(part.predicted_time is not None for part in parts))
        times = [(part.time, part.predicted_time) for part in parts]
        errors += [predicted - time for time, predicted in times if time is not None and predicted is not None][:1]
    return VerdictScores(
        sensitivity=_estimate_proportion(is_correct_by_truth[True]),
        specificity=_estimate_proportion(is_correct_by_truth[False]),
        timing_error=_estimate_mean(np.abs(errors), lower_bound=0),
        timing_bias=_estimate_mean(np.array(errors)),
    )
