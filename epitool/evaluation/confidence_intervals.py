"""Grouped jackknife confidence intervals for AUROC and AUPRC.

Nearby pairs are not independent, so whole chromosomes or loci are left out in turn. Unlike a
percentile bootstrap, this keeps its coverage when a few groups hold most of the positives. With too
few pairs or groups, the interval is omitted.
"""

from dataclasses import dataclass

import numpy as np

from epitool.evaluation.metrics import ScoreBins, compute_areas
from epitool.evaluation.splits import assign_loci
from epitool.genome import FloatArray, IntArray
from epitool.genome.intervals import GlobalCoordinates, hash_integers
from epitool.genome.pairs import Pairs

# An interval requires these effective numbers of pairs and of groups in each class.
MIN_CLASS_SIZE = 20
MIN_GROUP_COUNT = 5
_MIN_CHROMOSOME_COUNT = 10
_MAX_GROUP_COUNT = 100


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. The bounds are None if the data are insufficient."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class AreaEstimates:
    auroc: Estimate
    auprc: Estimate


def count_effective_groups(weight: FloatArray | IntArray, group: IntArray) -> float:
    """Compute Kish's effective number of groups from each pair's weight and group."""
    sizes = np.bincount(group, weight)
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if sizes.any() else 0.0


def assign_resampling_groups(pairs: Pairs, unit: str, seed: int = 0) -> tuple[IntArray, str]:
    """Return each pair's group, and the unit used. "auto" prefers chromosomes to loci."""
    if unit == "chromosome" or (unit == "auto" and pairs.has_coordinates):
        offsets = GlobalCoordinates().get_offsets(pairs.enhancer.pair_intervals)
        chromosome = np.unique(offsets, return_inverse=True)[1]
        is_sufficient = (
            chromosome.max() + 1 >= _MIN_CHROMOSOME_COUNT
            and count_effective_groups(pairs.labels, chromosome) >= MIN_GROUP_COUNT
        )
        if unit == "chromosome" or is_sufficient:
            return _merge_groups(chromosome, pairs, seed), "chromosome"
    return _merge_groups(assign_loci([pairs])[0], pairs, seed), "locus"


def _merge_groups(group: IntArray, pairs: Pairs, seed: int) -> IntArray:
    """Merge groups at random into at most `_MAX_GROUP_COUNT`, independently of the row order."""
    group_hash = np.zeros(group.max() + 1, np.uint64)
    np.maximum.at(group_hash, group, pairs.compute_hashes())
    rank = np.argsort(np.argsort(hash_integers(group_hash + np.uint64(seed))))
    return rank[group] % _MAX_GROUP_COUNT


class Jackknife:
    """Estimates intervals for any scores of one set of pairs, which must contain both classes."""

    def __init__(self, label: IntArray, group: IntArray, weight: FloatArray | None = None) -> None:
        self._label = label
        self._group_rows = np.split(np.argsort(group), np.bincount(group).cumsum()[:-1])
        self._weight = np.ones(len(label)) if weight is None else weight
        class_weights = [self._weight * label, self._weight * (1 - label)]
        singletons = np.arange(len(label))
        self.effective_class_size = min(
            count_effective_groups(weights, singletons) for weights in class_weights
        )
        self.effective_group_count = min(
            count_effective_groups(weights, group) for weights in class_weights
        )

    @property
    def has_sufficient_data(self) -> bool:
        return (
            self.effective_class_size >= MIN_CLASS_SIZE
            and self.effective_group_count >= MIN_GROUP_COUNT
        )

    def estimate_areas(self, score: FloatArray) -> AreaEstimates:
        return AreaEstimates(*map(self._to_proportion_estimate, self._compute_replicates(score)))

    def estimate_difference(self, score: FloatArray, reference: FloatArray) -> AreaEstimates:
        """Estimate the areas of `score` minus those of `reference`, with paired intervals."""
        differences = self._compute_replicates(score) - self._compute_replicates(reference)
        return AreaEstimates(*map(self._to_difference_estimate, differences))

    def _compute_replicates(self, score: FloatArray) -> FloatArray:
        """Compute AUROC and AUPRC, (2, 1 + groups): on all pairs, then without each group."""
        bins = ScoreBins(self._label, score)
        total_counts = np.array(bins.count_classes(self._weight))
        replicates = [compute_areas(*total_counts)]
        for rows in self._group_rows:
            group_counts = np.bincount(bins.slot_index[rows], self._weight[rows], total_counts.size)
            replicates.append(compute_areas(*(total_counts - group_counts.reshape(2, -1))))
        return np.transpose(replicates)

    def _compute_margin(self, replicates: FloatArray) -> float:
        from scipy.special import stdtrit

        variance = (len(replicates) - 2) * np.mean((replicates[1:] - replicates[0]) ** 2)
        return float(stdtrit(self.effective_group_count - 1, 0.975) * np.sqrt(variance))

    def _to_difference_estimate(self, replicates: FloatArray) -> Estimate:
        value = float(replicates[0])
        if not self.has_sufficient_data:
            return Estimate(value)
        margin = self._compute_margin(replicates)
        return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0))

    def _to_proportion_estimate(self, replicates: FloatArray) -> Estimate:
        """Use the arcsine transform, since a proportion's variance shrinks near 0 and 1."""
        value = float(replicates[0])
        if not self.has_sufficient_data:
            return Estimate(value)
        angles = np.arcsin(np.sqrt(replicates.clip(0, 1)))
        margin = self._compute_margin(angles)
        low, high = np.sin(np.clip(angles[0] + np.array([-margin, margin]), 0, np.pi / 2)) ** 2
        # A perfect score has no variance between groups, so the rule of three caps the lower bound.
        max_low = 1 - 3 / self.effective_class_size
        return Estimate(value, min(float(low), value, max_low), max(float(high), value))
