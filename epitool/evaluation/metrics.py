"""Ranking metrics for labelled pairs. A metric that is undefined for the labels is None.

`label` (0 or 1), `score` and `weight` have shape (pairs,). A higher score predicts a positive.
"""

from typing import TypedDict

import numpy as np

from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray

# The recall at which the CRISPR benchmark compares precisions and sets its thresholds.
BENCHMARK_RECALL = 0.7
# The benchmark's area is omitted if this fraction of the positives tie at one score, and the area
# differs from the average precision by more than `_MAX_AREA_DIFFERENCE`.
_LARGE_TIE_FRACTION = 0.1
_MAX_AREA_DIFFERENCE = 0.05


class Metrics(TypedDict):
    pairs: int
    positives: int
    auroc: float | None
    auprc: float | None  # average precision
    benchmark_area: float | None
    precision_at_70_recall: float | None
    f1: float | None
    chance: float | None  # the fraction of positives


class PromoterMetrics(TypedDict):
    promoters: int
    auroc: float | None
    auprc: float | None
    top_hit: float | None
    top_hit_chance: float | None


class ScoreBins:
    """Each pair's bin among the positives' distinct scores, which determines both curves.

    With those scores in descending order, bin 2k holds the pairs strictly between scores k - 1 and
    k, and bin 2k + 1 those equal to score k. `slot_index` is a pair's bin, plus `bin_count` for a
    positive.
    """

    def __init__(self, label: IntArray, score: FloatArray) -> None:
        edges = np.unique(-score[label == 1])
        self.thresholds = -edges
        self.bin_count = 2 * len(edges) + 1
        # Binary search is several times faster on sorted queries.
        order = np.argsort(-score)
        queries = -score[order]
        bins = np.empty(len(score), np.int64)
        bins[order] = np.searchsorted(edges, queries) + np.searchsorted(edges, queries, "right")
        self.slot_index = bins + self.bin_count * label.astype(np.int64)

    def count_classes(self, weight: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
        """Count the negatives and the positives in each bin."""
        counts = np.bincount(self.slot_index, weight, 2 * self.bin_count).astype(float)
        return counts[: self.bin_count], counts[self.bin_count :]


def compute_areas(negatives: FloatArray, positives: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute AUROC and average precision from counts per bin (last axis). NaN with one class."""
    false_positives = negatives.cumsum(-1)
    true_positives = positives.cumsum(-1)
    negative_total = false_positives[..., -1]
    positive_total = true_positives[..., -1]
    positive_total = np.where((negative_total > 0) & (positive_total > 0), positive_total, np.nan)
    precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
    concordant = (negatives * (true_positives - positives / 2)).sum(-1)
    auroc = concordant / (negative_total * positive_total)
    return auroc, (positives * precision).sum(-1) / positive_total


def to_optional_float(value: float | FloatArray) -> float | None:
    return float(value) if np.isfinite(value) else None


def compute_auroc(
    label: IntArray, score: FloatArray, weight: FloatArray | None = None
) -> float | None:
    return to_optional_float(compute_areas(*ScoreBins(label, score).count_classes(weight))[0])


def compute_auprc(
    label: IntArray, score: FloatArray, weight: FloatArray | None = None
) -> float | None:
    return to_optional_float(compute_areas(*ScoreBins(label, score).count_classes(weight))[1])


def _compute_operating_points(
    label: IntArray, score: FloatArray, weight: FloatArray | None
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the distinct scores in descending order, with recall and precision at each."""
    weight = np.ones(len(label)) if weight is None else weight
    has_weight = weight > 0
    negated_scores, rank = np.unique(-score[has_weight], return_inverse=True)
    true_positives = np.bincount(rank, (weight * label)[has_weight]).cumsum()
    predicted_positives = np.bincount(rank, weight[has_weight]).cumsum()
    recall = true_positives / true_positives[-1]
    return -negated_scores, recall, true_positives / predicted_positives


def compute_benchmark_area(
    label: IntArray, score: FloatArray, weight: FloatArray | None = None
) -> float:
    """Compute the area under the precision-recall curve as the ENCODE CRISPR benchmark does.

    The curve has a point per distinct score and none at recall 0. The last two points are dropped
    and the rest are joined by trapezoids, so scores with at most three distinct values get 0.
    `label` must contain a positive.
    """
    _, recall, precision = _compute_operating_points(label, score, weight)
    return float(np.trapezoid(precision[:-2], recall[:-2]))


def _compute_reliable_benchmark_area(
    label: IntArray, score: FloatArray, weight: FloatArray | None, auprc: float
) -> float | None:
    """Return None if ties distort the benchmark's area, which interpolates or drops them."""
    area = compute_benchmark_area(label, score, weight)
    positives = ScoreBins(label, score).count_classes(weight)[1]
    has_large_tie = positives.max() >= _LARGE_TIE_FRACTION * positives.sum()
    return None if has_large_tie and abs(area - auprc) > _MAX_AREA_DIFFERENCE else area


def find_threshold_at_recall(
    label: IntArray,
    score: FloatArray,
    weight: FloatArray | None = None,
    recall: float = BENCHMARK_RECALL,
) -> tuple[float, float]:
    """Return the highest threshold that achieves `recall`, and the precision at that threshold."""
    thresholds, recalls, precisions = _compute_operating_points(label, score, weight)
    index = np.argmax(recalls >= recall - 1e-12)
    return float(thresholds[index]), float(precisions[index])


def compute_f1(
    label: IntArray, predicted: BoolArray, weight: FloatArray | None = None
) -> float | None:
    weight = np.ones(len(label)) if weight is None else weight
    positives = weight @ label
    if not positives:
        return None
    return float(2 * (weight @ (predicted & (label == 1))) / (weight @ predicted + positives))


def compute_metrics(
    label: IntArray,
    score: FloatArray,
    predicted: BoolArray | None = None,
    weight: FloatArray | None = None,
) -> Metrics:
    """Compute every metric. F1 requires `predicted`, the mask of pairs that pass a threshold."""
    counts = ScoreBins(label, score).count_classes(weight)
    auroc, auprc = map(to_optional_float, compute_areas(*counts))
    area = _compute_reliable_benchmark_area(label, score, weight, auprc) if auprc else None
    precision = None if auroc is None else find_threshold_at_recall(label, score, weight)[1]
    total_weight = len(label) if weight is None else weight.sum()
    return Metrics(
        pairs=len(label),
        positives=int(label.sum()),
        auroc=auroc,
        auprc=auprc,
        benchmark_area=area,
        precision_at_70_recall=precision,
        f1=None if predicted is None else compute_f1(label, predicted, weight),
        chance=float(np.average(label, weights=weight)) if total_weight else None,
    )


def compute_curves(
    label: IntArray, score: FloatArray, weight: FloatArray | None = None
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the false positive rate, recall and precision at each vertex of either curve."""
    counts = np.cumsum(ScoreBins(label, score).count_classes(weight), axis=1)
    false_positives, true_positives = counts[:, counts.sum(0) > 0]
    precision = true_positives / (true_positives + false_positives)
    return false_positives / false_positives[-1], true_positives / true_positives[-1], precision


def find_best_f1_threshold(label: IntArray, score: FloatArray, weight: FloatArray) -> float:
    """Find the threshold t at which `score >= t` has the highest F1."""
    bins = ScoreBins(label, score)
    false_positives, true_positives = np.cumsum(bins.count_classes(weight), axis=1)[:, 1::2]
    half_f1 = true_positives / (true_positives + false_positives + true_positives[-1])
    return float(bins.thresholds[np.argmax(half_f1)])


def compute_promoter_metrics(
    label: IntArray, score: FloatArray, promoter: IndexArray
) -> PromoterMetrics:
    """Average the metrics of each promoter's pairs, over the promoters that have both classes."""
    order = np.argsort(promoter, kind="stable")
    metrics = []
    for rows in np.split(order, np.flatnonzero(np.diff(promoter[order])) + 1):
        labels = label[rows]
        scores = score[rows]
        if 0 < labels.sum() < len(labels):
            areas = compute_areas(*ScoreBins(labels, scores).count_classes())
            metrics.append((*areas, labels[scores == scores.max()].mean(), labels.mean()))
    means = np.mean(metrics, axis=0).tolist() if metrics else [None] * 4
    return PromoterMetrics(
        promoters=len(metrics),
        auroc=means[0],
        auprc=means[1],
        top_hit=means[2],
        top_hit_chance=means[3],
    )


def align_fold_ties(score: FloatArray, fold: IntArray) -> FloatArray:
    """Shift each fold in which most scores tie, so that the tied values are equal across folds.

    A baseline scores an unseen pair with a constant, the mean of the training folds. That mean is
    lowest for the fold with the most positives, so unaligned pooled scores fall below chance.
    NaN stays NaN.
    """
    has_score = ~np.isnan(score)
    tied_values = {}
    for fold_number in np.unique(fold[has_score]):
        values, counts = np.unique(score[has_score & (fold == fold_number)], return_counts=True)
        if 2 * counts.max() > counts.sum():
            tied_values[fold_number] = values[counts.argmax()]
    if len(set(tied_values.values())) < 2:
        return score
    aligned = score.copy()
    median = np.median(list(tied_values.values()))
    for fold_number, tied_value in tied_values.items():
        in_fold = fold == fold_number
        aligned[in_fold] = (score[in_fold] - tied_value) + median
    return aligned
