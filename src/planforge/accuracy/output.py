"""Judging one output over a stream of samples."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from planforge.accuracy.channels import candidate_axes, judge_channels
from planforge.accuracy.energy import Energy, cosine_db
from planforge.accuracy.function import Extras, Scorer
from planforge.accuracy.gates import Check, broken, check_energy, check_misses
from planforge.accuracy.settings import AccuracySettings, OutputSettings
from planforge.accuracy.verdict import Metrics
from planforge.runtime.errors import InputError

_PICTURE_LEVELS = 64  # an 8-bit output with more distinct values is an image, not a map of classes


@dataclass
class Agreement:
    """Counts how often the candidate picks the same class, or the same integer, as the reference."""

    total: int = 0
    misses: int = 0
    clear_misses: int = 0
    """The misses that were not near-ties in the reference."""

    def add_equal(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        self._add(reference != candidate, reference != candidate)

    def add_scores(self, reference: np.ndarray, candidate: np.ndarray, axis: int, tie: float) -> None:
        """A near-tie is a lead of less than `tie` standard deviations of the reference's scores."""
        picked = np.take_along_axis(reference, candidate.argmax(axis, keepdims=True), axis)
        lead = reference.max(axis, keepdims=True) - picked
        self._add(lead != 0, lead > tie * reference.std(axis, keepdims=True))

    def _add(self, missed: np.ndarray, clearly_missed: np.ndarray) -> None:
        self.total += missed.size
        self.misses += int(np.count_nonzero(missed))
        self.clear_misses += int(np.count_nonzero(clearly_missed))

    @property
    def share(self) -> float | None:
        return (self.total - self.misses) / self.total if self.total else None


class OutputJudge:
    def __init__(self, name: str, settings: AccuracySettings) -> None:
        self._name = name
        self._own = settings.outputs.get(name, OutputSettings())
        self._gates = self._own.over(settings)
        self._by_chance = settings.agrees_by_chance(self._own)
        self._scorer = Scorer(self._own.function) if self._own.function else None
        self._discrete: bool | None = None
        self._whole: Energy | None = None
        self._by_axis: dict[int, Energy | None] = {}  # None once the axis has changed its size
        self._agreement: dict[int | str, Agreement] = defaultdict(Agreement)
        self._new_non_finite = self._lost_infinities = self._rows = self._unmatched = 0
        self._has_number = False
        self._mismatch: str | None = None

    def inspect(self, reference: np.ndarray, candidate: np.ndarray, extras: Extras) -> None:
        """Runs the user's function and counts new inf and NaN values, before any rows are paired."""
        if self._scorer:
            self._scorer.add(reference, candidate, extras)
        if candidate.dtype.kind not in "biu" and not np.isfinite(candidate).all():
            bad, known = ~np.isfinite(candidate), ~np.isfinite(reference)
            new = (bad & ~known).sum() if bad.shape == known.shape else bad.sum() - known.sum()
            self._new_non_finite += max(int(new), 0)

    def mismatch(self, problem: str) -> None:
        self._mismatch = self._mismatch or problem

    def count_rows(self, rows: int, unmatched: int) -> None:
        self._rows += rows
        self._unmatched += unmatched

    def add(self, reference: np.ndarray, candidate: np.ndarray, paired_rows: bool = False) -> None:
        """Compares two arrays element by element."""
        if reference.shape != candidate.shape:
            self.mismatch(f"shape {list(candidate.shape)} is not the reference's {list(reference.shape)}")
        elif reference.size:
            self._accumulate(np.atleast_1d(reference), np.atleast_1d(candidate), paired_rows)

    def _accumulate(self, reference: np.ndarray, candidate: np.ndarray, paired_rows: bool) -> None:
        if self._discrete is None:
            picture = reference.dtype == np.uint8 and len(np.unique(reference)) > _PICTURE_LEVELS
            self._discrete = reference.dtype.kind in "biu" and not picture
        if self._discrete:
            self._agreement["equal"].add_equal(reference, candidate)
        self._has_number = self._has_number or not np.isnan(reference).all()
        self._lost_infinities += _lost_infinities(reference, candidate)
        expected, actual = _finite(reference, candidate)
        error = actual - expected
        # By default top-1 agreement applies to [batch, classes] alone. Other shapes may not hold scores.
        ranks = self._gates.min_top1_agreement is not None and not self._by_chance
        ranks = not self._discrete and (ranks or (expected.ndim == 2 and not paired_rows))
        for axis in (1,) if paired_rows else self._axes(expected.shape):
            energy = Energy.of(expected, error, axis)
            if axis not in self._by_axis:
                self._by_axis[axis] = energy
            elif (earlier := self._by_axis[axis]) is not None:
                self._by_axis[axis] = earlier + energy if len(earlier) == len(energy) else None
            if ranks and len(energy) > 1:
                self._agreement[axis].add_scores(expected, actual, axis, self._tie())
            self._rank_groups(expected, actual, axis)
        self._whole = energy.pooled() if self._whole is None else self._whole + energy.pooled()

    def _axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        axis = self._own.channel_axis
        if axis is not None and not -len(shape) <= axis < len(shape):
            raise InputError(
                f"Output {self._name!r} is {list(shape)}, with no axis {axis}. Correct `channel_axis`."
            )
        return candidate_axes(shape) if axis is None else (axis % len(shape),)

    def _rank_groups(self, expected: np.ndarray, actual: np.ndarray, axis: int) -> None:
        for name, group in self._own.groups.items():
            first, last = group.channels
            if group.min_top1_agreement is not None and last < expected.shape[axis]:
                a, b = (side.take(range(first, last + 1), axis) for side in (expected, actual))
                self._agreement[f"{axis}/{name}"].add_scores(a, b, axis, 0)

    def _tie(self) -> float:
        """The lead of the top score, in standard deviations, that noise within the gates could overturn."""
        limits = [self._gates.min_snr_db, self._gates.min_cosine and float(cosine_db(self._gates.min_cosine))]
        return max((3 * 10 ** (-limit / 20) for limit in limits if limit is not None), default=0.0)

    def judge(self, is_final: bool) -> tuple[Metrics, list[Check]]:
        """A search passes over a function that lacks its labels, since calibration data may have none."""
        metrics = Metrics(new_non_finite=self._new_non_finite)
        checks: list[Check] = []
        if self._whole is not None:
            metrics, checks = self._judge_values(metrics, self._whole)
        if self._rows:
            metrics = replace(metrics, matched_rows=1 - self._unmatched / self._rows)
            checks += self._check_share("share of rows with a partner", self._unmatched, self._rows)
        if self._mismatch:
            checks.append(broken(f"{self._name}: {self._mismatch}"))
        if self._scorer and (is_final or not self._scorer.lacks_labels):
            metrics = replace(metrics, score=self._scorer.score())
            checks = [*([] if self._own.function_only else checks), self._check_score(metrics.score)]
        if self._new_non_finite:
            checks.append(broken(f"{self._name}: {self._new_non_finite} new inf or NaN values"))
        if self._lost_infinities:
            checks.append(
                broken(f"{self._name}: {self._lost_infinities} of the reference's infinities are lost")
            )
        if self._whole is not None and not self._has_number:
            checks.append(broken(f"{self._name}: the reference is all NaN; check the model and its inputs"))
        return metrics, checks

    def _judge_values(self, metrics: Metrics, whole: Energy) -> tuple[Metrics, list[Check]]:
        axis, energy = self._channels()
        agreement = self._agreement["equal" if self._discrete else axis]
        metrics = replace(metrics, max_error=whole.max_error.item(), top1_agreement=agreement.share)
        what = "share of equal values" if self._discrete else "top-1 agreement"
        checks = self._check_share(what, agreement.misses, agreement.total, agreement.clear_misses)
        if self._discrete:  # how far off an index is means nothing, so only the output's own gates apply
            return metrics, checks + check_energy(self._name, self._own, whole)
        metrics = replace(metrics, cosine=whole.cosine().item(), snr_db=whole.snr_db().item())
        checks += check_energy(self._name, self._gates, whole)
        if energy is not None:
            metrics, found = judge_channels(self._name, metrics, energy, self._gates, self._own.groups)
            checks += found + self._check_group_ranks(axis)
        return metrics, checks

    def _channels(self) -> tuple[int, Energy | None]:
        needed = max((group.channels[1] + 1 for group in self._own.groups.values()), default=0)
        steady = {axis: energy for axis, energy in self._by_axis.items() if energy is not None}
        fitting = [axis for axis, energy in steady.items() if len(energy) >= needed]
        if needed and not fitting:
            have = max(map(len, steady.values()), default=0)
            raise InputError(
                f"Output {self._name!r} has {have} channels, but its groups go up to channel {needed - 1}. "
                "Count from 0, or set `channel_axis`."
            )
        axis = min(
            fitting, key=lambda axis: (len(steady[axis]) == 1, len(steady[axis])), default=max(self._by_axis)
        )
        return axis, steady.get(axis)

    def _check_group_ranks(self, axis: int) -> list[Check]:
        checks = []
        for name, group in self._own.groups.items():
            agreement, limit = self._agreement[f"{axis}/{name}"], group.min_top1_agreement
            if limit is not None and agreement.share is not None:
                failure = f"{self._name}, {name}: top-1 agreement {agreement.share:.1%} is below {limit:.1%}"
                checks.append(check_misses(failure, agreement.misses, agreement.total, 1 - limit, False))
        return checks

    def _check_share(
        self, what: str, misses: int, total: int, clear_misses: int | None = None
    ) -> list[Check]:
        limit = self._gates.min_top1_agreement
        if limit is None or not total:
            return []
        failure = f"{self._name}: {what} {1 - misses / total:.1%} is below {limit:.1%}"
        counted = clear_misses if self._by_chance and clear_misses is not None else misses
        return [check_misses(failure, counted, total, 1 - limit, self._by_chance)]

    def _check_score(self, score: float | None) -> Check:
        function, least = self._own.function, self._own.min_score
        if self._scorer and self._scorer.lacks_labels:
            return broken(f"{self._name}: {function} asks for `labels`, but no sample has any")
        if score is None:
            return broken(f"{self._name}: {function} gave no finite score")
        return Check(
            20 * (score - least) / (abs(least) or 1),
            f"{self._name}: {function} scored {score:.4g}, below {least:g}",
        )


def _lost_infinities(reference: np.ndarray, candidate: np.ndarray) -> int:
    """Counts infinities, as in masked scores, that became finite. FP16's maximum counts as infinite."""
    infinite = np.isinf(reference)
    kept = candidate[infinite] * np.where(reference[infinite] > 0, 1.0, -1.0) >= np.finfo(np.float16).max
    return int((~kept).sum())


def _finite(reference: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In FP64, with zeros on both sides where either is inf or NaN. `inspect` counts those."""
    expected, actual = reference.astype(np.float64), candidate.astype(np.float64)
    bad = ~(np.isfinite(reference) & np.isfinite(candidate))
    if bad.any():
        expected[bad] = actual[bad] = 0
    return expected, actual
