"""Tests for shortcuts: ways to predict a benchmark's labels without modelling interactions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epitool.evaluation.confidence_intervals import MIN_CLASS_SIZE
from epitool.evaluation.metrics import compute_auprc, compute_auroc
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.pairs import Elements, Pairs

# Exceeding 19 permutations has p = 0.05. Those of a large table hardly vary, so fewer suffice.
_PERMUTATION_COUNT = 19
_LARGE_TABLE_PERMUTATION_COUNT = 3
_LARGE_TABLE_PAIR_COUNT = 200_000
_MIN_PROPENSITY_AUROC = 0.95
_MIN_REVEALING_AUROC = 0.99
_MIN_ELEMENT_LABEL_AUROC = 0.95
_MIN_ADJUSTED_LABEL_AUROC = 0.85  # given the distance; ABC and ENCODE-rE2G stay under 0.75
_MAX_ELEMENTS_PER_CLASS = 500
_MIN_TIE_FRACTION = 0.01
# The lowest scores count as tied if their range is under this fraction of the gap above them.
_MAX_JITTER_FRACTION = 0.01
# At a cutoff, the density of positives in the ranking falls by this factor.
_MIN_CUTOFF_RATIO = 15
_DISTANCE_STRATUM_SIZE = 50  # negative pairs
# Where distance has this AUROC, it dominates a predictor's scores of negative pairs.
_MIN_DISTANCE_AUROC = 0.8
_MIN_DISTANCE_CORRELATION = 0.1
_MIN_CORRELATION_PAIRS = 900  # for a standard error of a third of that
# These apply to the normalized AUPRC, which is 0 at chance and 1 for a perfect ranking.
_MIN_LABEL_COPY_AUPRC = 0.95
_MIN_OVERFITTED_AUPRC = 0.5
_MIN_UNEVEN_FOLD_RATIO = 5


@dataclass(frozen=True)
class PropensityTest:
    """A permutation test of exact propensities, which use every label, including the pair's own.

    If elements have few pairs each, their AUROC is high for any labels, as the permutations show.
    """

    auroc: float
    mean_shuffled_auroc: float
    max_shuffled_auroc: float

    @property
    def is_significant(self) -> bool:
        """Whether the AUROC is high, exceeds every permutation's, and halves their mean error."""
        is_high = self.auroc >= _MIN_PROPENSITY_AUROC and self.auroc > self.max_shuffled_auroc
        return is_high and 1 - self.auroc < (1 - self.mean_shuffled_auroc) / 2


def has_min_class_size(label: IntArray, min_size: float = MIN_CLASS_SIZE) -> bool:
    return bool(min(label.sum(), (label == 0).sum()) >= min_size)


def compute_positive_fractions(elements: Elements, label: IntArray) -> FloatArray:
    """Compute the fraction of each element's pairs that are positive. NaN if it has no pairs."""
    with np.errstate(invalid="ignore"):
        return np.bincount(elements.index, label) / np.bincount(elements.index)


def compute_exact_propensities(pairs: Pairs, label: IntArray) -> FloatArray:
    enhancer, promoter = (
        compute_positive_fractions(anchor, label)[anchor.index] for anchor in pairs.anchors
    )
    return enhancer * promoter


def run_propensity_test(pairs: Pairs, seed: int) -> PropensityTest | None:
    """Test the exact propensities. Returns None if the labels have only one class."""
    # A canonical order makes the permutations independent of the row order.
    pairs = pairs[np.lexsort((pairs.labels, pairs.compute_hashes()))]
    rng = np.random.default_rng(seed)
    auroc = compute_auroc(pairs.labels, compute_exact_propensities(pairs, pairs.labels))
    if auroc is None:
        return None
    is_large = len(pairs) >= _LARGE_TABLE_PAIR_COUNT
    shuffled_aurocs = []
    for _ in range(_LARGE_TABLE_PERMUTATION_COUNT if is_large else _PERMUTATION_COUNT):
        label = rng.permutation(pairs.labels)
        propensities = compute_exact_propensities(pairs, label)
        shuffled_aurocs.append(compute_auroc(label, propensities) or 0.0)
    return PropensityTest(auroc, float(np.mean(shuffled_aurocs)), max(shuffled_aurocs))


def _is_revealing(label: IntArray, values: FloatArray) -> bool:
    """Test whether `values` nearly separate the classes, in either direction or by being NaN."""
    if not has_min_class_size(label, MIN_CLASS_SIZE / 2):
        return False
    aurocs = [
        compute_auroc(label, np.nan_to_num(signed, nan=-np.inf)) or 0.0
        for signed in (values, -values)
    ]
    return max(*aurocs, 1 - min(aurocs)) >= _MIN_REVEALING_AUROC


def _sample_element_labels(pairs: Pairs) -> list[tuple[Elements, IndexArray, IntArray]]:
    """Per anchor, select one negative pair per element, labelled 1 if the element has a positive.

    Only a value that derives from the labels can separate these two classes of negative pairs.
    """
    negatives = np.flatnonzero(pairs.labels == 0)
    negatives = negatives[np.argsort(pairs.compute_hashes()[negatives])]
    samples: list[tuple[Elements, IndexArray, IntArray]] = []
    for anchor in pairs.anchors:
        rows = negatives[np.sort(np.unique(anchor.index[negatives], return_index=True)[1])]
        has_positive = (np.bincount(anchor.index, pairs.labels) > 0)[anchor.index]
        classes = rows[~has_positive[rows]], rows[has_positive[rows]]
        if min(map(len, classes)) >= MIN_CLASS_SIZE:
            rows = np.concatenate([members[:_MAX_ELEMENTS_PER_CLASS] for members in classes])
            samples.append((anchor, rows, has_positive[rows].astype(np.int8)))
    return samples


def find_revealing_columns(
    pairs: Pairs, names: Sequence[str], values: FloatArray
) -> tuple[str, ...]:
    """Find the columns of `values`, (pairs, columns), that encode pair or element labels."""
    samples = _sample_element_labels(pairs)
    return tuple(
        name
        for name, column in zip(names, values.T)
        if _is_revealing(pairs.labels, column)
        or any(_is_revealing(element_label, column[rows]) for _, rows, element_label in samples)
    )


def is_label_copy(label: IntArray, score: FloatArray) -> bool:
    """Test whether scores agree with the labels as closely as a copy or the measurement would."""
    chance = float(label.mean())
    return _is_revealing(label, score) or (
        (compute_auprc(label, score) or 0) - chance >= _MIN_LABEL_COPY_AUPRC * (1 - chance)
    )


def _compute_ranks(values: FloatArray) -> FloatArray:
    """Compute ranks in (0, 1), with ties averaged."""
    sorted_values = np.sort(values)
    bounds = [np.searchsorted(sorted_values, values, side) for side in ("left", "right")]
    return np.mean(bounds, axis=0) / len(values)


def _is_distance_predictive(pairs: Pairs) -> bool:
    if not pairs.has_coordinates:
        return False
    auroc = compute_auroc(pairs.labels, -_compute_ranks(pairs.compute_distances()))
    return (auroc or 0) >= _MIN_DISTANCE_AUROC


def _adjust_for_distance(pairs: Pairs, score: FloatArray) -> FloatArray:
    """Convert each negative's score to a z-score by its rank at that distance. Positives get 0."""
    from scipy.special import ndtri

    order = np.lexsort((pairs.compute_hashes(), pairs.compute_distances()))
    negatives = order[pairs.labels[order] == 0]
    z_scores = np.zeros(len(score))
    for stratum in np.array_split(negatives, max(1, len(negatives) // _DISTANCE_STRATUM_SIZE)):
        z_scores[stratum] = ndtri(_compute_ranks(score[stratum]))
    return z_scores


def has_element_labels(pairs: Pairs, score: FloatArray) -> bool:
    """Test whether scores identify the elements that have a positive pair, as mean labels do.

    A factor of distance would mask this, so each element's mean adjusted score is tested too.
    """
    samples = _sample_element_labels(pairs)
    tests = [(label, score[rows], _MIN_ELEMENT_LABEL_AUROC) for _, rows, label in samples]
    if pairs.has_coordinates:
        z_scores = _adjust_for_distance(pairs, score)
        is_predictive = _is_distance_predictive(pairs)
        min_auroc = _MIN_ADJUSTED_LABEL_AUROC if is_predictive else _MIN_ELEMENT_LABEL_AUROC
        for anchor, rows, label in samples:
            elements = anchor.index[rows]
            sums = np.bincount(anchor.index, z_scores)[elements]
            counts = np.bincount(anchor.index, pairs.labels == 0)[elements]
            tests.append((label, sums / counts, min_auroc))
    return any((compute_auroc(label, values) or 0) >= limit for label, values, limit in tests)


def is_independent_of_distance(pairs: Pairs, score: FloatArray) -> bool:
    """Test whether the scores of negative pairs ignore a distance that predicts the labels well.

    A measurement's noise does, whereas a model that outperforms distance makes use of it.
    """
    is_used = (pairs.labels == 0) & ~find_largest_tie(score)
    if is_used.sum() < _MIN_CORRELATION_PAIRS or not _is_distance_predictive(pairs):
        return False
    ranks = [_compute_ranks(values[is_used]) for values in (score, pairs.compute_distances())]
    return bool(abs(np.corrcoef(ranks[0], ranks[1])[0, 1]) < _MIN_DISTANCE_CORRELATION)


def find_largest_tie(score: FloatArray) -> BoolArray:
    """Mask the pairs with the most frequent score, such as a fill value, unless they are few.

    The lowest scores count as one if they differ only by jitter.
    """
    min_count = max(1, _MIN_TIE_FRACTION * len(score))
    values, counts = np.unique(score, return_counts=True)
    is_tied = score == values[counts.argmax()]
    is_gap = values[:-1] - values[0] < _MAX_JITTER_FRACTION * np.diff(values)
    is_gap &= counts.cumsum()[:-1] <= len(score) - MIN_CLASS_SIZE
    if is_gap.any():
        is_jitter = score <= values[:-1][is_gap].max()
        is_tied = max(is_tied, is_jitter, key=np.count_nonzero)
    return is_tied & (is_tied.sum() > min_count)


def find_pairs_above_cutoff(label: IntArray, score: FloatArray) -> BoolArray | None:
    """Mask the pairs above the score at which positives stop abruptly, if there is such a score.

    A predictor's precision declines gradually. That of a list selected by label does not, whatever
    low scores the other pairs have. This compares the ranks that 20 positives span with those that
    the next 4 span.
    """
    window_above = MIN_CLASS_SIZE
    window_below = 4
    positive_scores = np.sort(score[label == 1])[::-1]
    if len(positive_scores) <= window_above:
        return None
    ranks = 1 - _compute_ranks(score)[label == 1]
    ranks = np.append(np.sort(ranks), np.ones(window_below))
    index = np.arange(window_above, len(positive_scores))
    span_above = np.maximum(ranks[index] - ranks[index - window_above], window_above / len(score))
    span_below = ranks[index + window_below] - ranks[index]
    is_cutoff = span_below / window_below >= _MIN_CUTOFF_RATIO * span_above / window_above
    if not is_cutoff.any():
        return None
    # Several positives precede one cutoff. The last is followed by the largest gap.
    index = index[is_cutoff]
    return score >= positive_scores[index[np.argmax(ranks[index + 1] - ranks[index])]]


def has_uneven_folds(label: IntArray, score: FloatArray, fold: IntArray) -> bool:
    """Test whether one fold scores like training data and another like test data."""
    normalized_auprcs = []
    for fold_number in np.unique(fold):
        in_fold = fold == fold_number
        if has_min_class_size(label[in_fold]):
            chance = label[in_fold].mean()
            auprc = compute_auprc(label[in_fold], score[in_fold]) or 0.0
            normalized_auprcs.append((auprc - chance) / (1 - chance))
    if not normalized_auprcs:
        return False
    threshold = max(_MIN_OVERFITTED_AUPRC, _MIN_UNEVEN_FOLD_RATIO * min(normalized_auprcs))
    return max(normalized_auprcs) >= threshold
