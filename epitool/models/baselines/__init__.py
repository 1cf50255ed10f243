"""Baselines that use neither sequence nor features: distance, and memorized training labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import expit

from epitool import registry
from epitool.evaluation.metrics import align_fold_ties
from epitool.evaluation.splits import score_out_of_fold
from epitool.genome import Array, BoolArray, FloatArray, IntArray
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.intervals import CONTIG_BITS
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.models.base import (
    Examples,
    FitContext,
    Model,
    load_arrays,
    load_model_class,
    save_arrays,
)
from epitool.registry import ModelConfig, ModelSpec
from epitool.runtime import parallel

FAST_BASELINES = ("product", "nearest", "distance", "geometry")
GP_SAMPLE_SIZE = 1000  # training pairs, as in the propensity paper
_KERNEL_TOLERANCE = 1e-13
_LIKELIHOOD_TOLERANCE = 1e-10
_MAX_NEWTON_STEPS = 100
# Replaces an infinite distance. It exceeds every distance within a chromosome.
_MAX_DISTANCE = 2.0 ** (CONTIG_BITS - 2)

type GaussianProcess = dict[str, FloatArray]


def _compute_dual_weights(points: FloatArray, labels: IntArray) -> FloatArray:
    """Find the posterior mode, with the Newton steps of scikit-learn's GaussianProcessClassifier.

    A smooth kernel on few dimensions has a low numerical rank, so the steps use its factor.
    """
    from scipy.linalg import cho_factor, cho_solve, lapack
    from scipy.spatial.distance import cdist

    kernel = np.exp(-0.5 * cdist(points, points, "sqeuclidean"))
    triangle, pivots, rank, _ = lapack.dpstrf(kernel, lower=True, tol=_KERNEL_TOLERANCE)
    factor = np.tril(triangle[:, :rank])[np.argsort(pivots)]
    latent = np.zeros(len(points))
    previous_likelihood = -np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        probability = expit(latent)
        variance = probability * (1 - probability)
        scaled = factor * np.sqrt(variance)[:, None]
        cholesky = cho_factor(np.eye(rank) + scaled.T @ scaled)
        coefficients = cho_solve(cholesky, factor.T @ (variance * latent + labels - probability))
        latent = factor @ coefficients
        log_likelihood = (
            -0.5 * coefficients @ coefficients
            - np.logaddexp(0, np.where(labels == 1, -latent, latent)).sum()
            - np.log(np.diag(cholesky[0])).sum()
        )
        if log_likelihood - previous_likelihood < _LIKELIHOOD_TOLERANCE:
            break
        previous_likelihood = log_likelihood
    return labels - probability


def fit_gaussian_process(inputs: FloatArray, labels: IntArray, seed: int) -> GaussianProcess:
    """Fit the propensity paper's classifier: a default RBF kernel, on scaled (rows, n) `inputs`.

    The training sample is balanced, because a uniform one would have about 48 positives. The
    "shift" of the log-odds corrects for that.
    """
    rng = np.random.default_rng(seed)
    positives = rng.permutation(np.flatnonzero(labels == 1))[: GP_SAMPLE_SIZE // 2]
    negatives = rng.permutation(np.flatnonzero(labels == 0))[: GP_SAMPLE_SIZE - len(positives)]
    rows = np.concatenate([positives, negatives])
    # With two standard deviations as the unit, the default length scale gives a smooth surface.
    scale = 2 * np.maximum(inputs[rows].std(0), 1e-9)
    points = inputs[rows] / scale
    shift = np.log(labels.sum() / len(positives) * len(negatives) / (labels == 0).sum())
    return {
        "scale": scale,
        "points": points,
        "weights": _compute_dual_weights(points, labels[rows]),
        "shift": np.array([shift]),
    }


def predict_gaussian_process(process: GaussianProcess, inputs: FloatArray) -> FloatArray:
    """Return the logistic function of the latent mean at each row of `inputs`."""
    from scipy.spatial.distance import cdist

    queries, inverse = np.unique(inputs / process["scale"], axis=0, return_inverse=True)

    def compute_latent_means(rows: slice) -> FloatArray:
        terms = cdist(queries[rows], process["points"], "sqeuclidean")
        terms *= -0.5
        np.exp(terms, out=terms)
        terms *= process["weights"]
        return terms.sum(1)

    chunks = parallel.map_parallel(compute_latent_means, parallel.split_range(len(queries), 256))
    return expit(np.concatenate(chunks) + process["shift"])[inverse]


def compute_finite_distances(pairs: Pairs) -> FloatArray:
    return np.minimum(pairs.compute_distances(), _MAX_DISTANCE)


@dataclass(frozen=True)
class BaselineState:
    mean: float = 0.0  # of the training labels
    chromosomes: tuple[str, ...] = ()  # with at least one training positive


class _Baseline(Model):
    State = BaselineState

    def __init__(self, arrays: dict[str, Array], state: BaselineState) -> None:
        self.arrays = arrays
        self.state = state

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: BaselineState, device: str) -> Self:
        return cls(load_arrays(directory), state)

    def save(self, directory: Path) -> None:
        save_arrays(directory, self.arrays)


class DistanceBaseline(_Baseline):
    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        return cls({}, BaselineState())

    def score(self, examples: Examples) -> FloatArray:
        return -compute_finite_distances(examples.pairs)


class NearestBaseline(_Baseline):
    """Scores the negative L1 distance, over both midpoints, to the nearest training positive."""

    def _compute_points(self, pairs: Pairs) -> FloatArray:
        """Return (pairs, 2) midpoints, offset by chromosome."""
        index_by_name = {name: index for index, name in enumerate(self.state.chromosomes)}
        columns = []
        for elements in pairs.anchors:
            intervals = elements.required_intervals
            indices = [
                index_by_name.get(normalize_contig_name(name), -1) for name in intervals.contigs
            ]
            offsets = np.array(indices, np.int64) << CONTIG_BITS
            columns.append((offsets[intervals.contig] + intervals.midpoint)[elements.index])
        return np.column_stack(columns).astype(float)

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        positives = examples.pairs[examples.pairs.labels == 1]
        model = cls({}, BaselineState(chromosomes=tuple(sorted(positives.get_chromosomes()))))
        model.arrays["positives"] = model._compute_points(positives)
        return model

    def score(self, examples: Examples) -> FloatArray:
        # Held-out chromosomes have no neighbors, and scipy.spatial is slow to import.
        if examples.pairs.get_chromosomes().isdisjoint(self.state.chromosomes):
            return np.full(len(examples), -_MAX_DISTANCE)
        from scipy.spatial import KDTree

        tree = KDTree(np.unique(self.arrays["positives"], axis=0))
        points = self._compute_points(examples.pairs)
        distances, _ = tree.query(points, p=1, distance_upper_bound=_MAX_DISTANCE)
        return -np.minimum(distances, _MAX_DISTANCE)


class ProductBaseline(_Baseline):
    """Scores the product of the two elements' propensities.

    A propensity is the mean label of an element's training pairs or, if it has none, of all.
    """

    pseudo_count = 0

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        labels = examples.pairs.labels
        arrays = {}
        for name, elements in zip(ANCHOR_NAMES, examples.pairs.anchors):
            arrays[name], inverse = np.unique(
                elements.identity[elements.index], return_inverse=True
            )
            counts = [np.bincount(inverse, labels), np.bincount(inverse)]
            arrays[f"{name}_counts"] = np.array(counts, float)
        return cls(arrays, BaselineState(mean=float(labels.mean())))

    def compute_propensities(self, pairs: Pairs, *, leave_one_out: bool = False) -> FloatArray:
        """Return (pairs, 2) propensities. `leave_one_out` excludes each training pair's label."""
        mean = self.state.mean
        columns = []
        for name, elements in zip(ANCHOR_NAMES, pairs.anchors):
            training_ids = self.arrays[name]
            ids = elements.identity[elements.index]
            indices = np.minimum(np.searchsorted(training_ids, ids), len(training_ids) - 1)
            is_known = training_ids[indices] == ids
            positive_counts, pair_counts = self.arrays[f"{name}_counts"][:, indices] * is_known
            if leave_one_out:
                positive_counts = positive_counts - pairs.labels
                pair_counts = pair_counts - 1
            numerators = positive_counts + self.pseudo_count * mean
            denominators = np.maximum(pair_counts + self.pseudo_count, 1)
            columns.append(np.where(pair_counts > 0, numerators / denominators, mean))
        return np.column_stack(columns)

    def score(self, examples: Examples) -> FloatArray:
        return self.compute_propensities(examples.pairs).prod(1)


class SmoothedBaseline(ProductBaseline):
    """Adds a pseudo-count of the mean, so that one negative pair does not zero a propensity."""

    pseudo_count = 1


class GaussianPropensity(SmoothedBaseline):
    """A Gaussian process on the logarithms of the two smoothed propensities.

    It is trained on leave-one-out propensities, which are distributed like those of held-out pairs.
    """

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        model = super().fit(config, examples, context)
        inputs = np.log(model.compute_propensities(examples.pairs, leave_one_out=True))
        model.arrays.update(fit_gaussian_process(inputs, examples.pairs.labels, config.seed))
        return model

    def score(self, examples: Examples) -> FloatArray:
        inputs = np.log(self.compute_propensities(examples.pairs))
        return predict_gaussian_process(self.arrays, inputs)


def is_propensity_baseline(spec: ModelSpec) -> bool:
    """Check whether the model scores a pair of unseen elements by the mean training label."""
    return spec.is_baseline and spec.input_type != "coordinates"


def cross_validate(method: str, pairs: Pairs, folds: IntArray, held_out: BoolArray) -> FloatArray:
    """Return the baseline's out-of-fold score for each `held_out` pair, and NaN for the others."""
    spec = registry.MODELS[method]

    def score_fold(training: BoolArray, test: BoolArray) -> FloatArray | float:
        if spec.uses_labels and not training.any():
            return 0.0
        examples = Examples(pairs[training])
        model = load_model_class(method).fit(spec.create_config(), examples, FitContext())
        return model.score(Examples(pairs[test]))

    scores = score_out_of_fold(folds, held_out, score_fold)
    return align_fold_ties(scores, folds) if is_propensity_baseline(spec) else scores
