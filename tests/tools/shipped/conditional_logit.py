"""Fitting of the conditional logit model in `epitool.linking.gene_model`."""

import numpy as np
from scipy import optimize, special

from epitool.linking.gene_model import (
    SoftmaxCalibration,
    compute_probabilities,
    compute_softmax,
    find_maxima,
)

L2_PENALTY = 1.0
MAX_ITERATION_COUNT = 50
LOSS_TOLERANCE = 1e-7


def fit_coefficients(features, variant_indices, labels, base_logits=None):
    """Fit by Newton's method. A variant with several genes divides its weight of 1 among them.

    Parameters:
        features: (pairs,) values by name.
        variant_indices: (pairs,) sorted. Variants without a positive label are ignored.
        labels: (pairs,) whether the variant is an eQTL of the gene.
        base_logits: (pairs,) fixed term, for fitting sample features on top of gene features.

    Raises:
        ValueError: If `labels` has no positive.
        RuntimeError: If the fit does not converge.
    """
    if not labels.any():
        raise ValueError("labels has no positive pair")
    label_counts = np.bincount(variant_indices, labels)[variant_indices]
    is_used = label_counts > 0
    matrix = np.array([values[is_used] for values in features.values()], np.float64)
    targets = labels[is_used] / label_counts[is_used]
    groups = variant_indices[is_used]
    offsets = 0.0 if base_logits is None else base_logits[is_used]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    positives = np.flatnonzero(targets)

    coefficients = np.zeros(len(matrix))
    step = np.zeros(len(matrix))
    best_loss = np.inf
    for _ in range(MAX_ITERATION_COUNT):
        trial = coefficients - step
        probabilities = compute_softmax(trial @ matrix + offsets, groups)
        loss = L2_PENALTY * trial @ trial / 2 - targets[positives] @ np.log(
            probabilities[positives]
        )
        if loss > best_loss:
            step /= 2
            continue
        coefficients = trial
        best_loss = float(loss)
        weighted = matrix * probabilities
        means = np.add.reduceat(weighted, starts, axis=1)
        gradient = matrix @ (probabilities - targets) + L2_PENALTY * coefficients
        hessian = weighted @ matrix.T - means @ means.T + L2_PENALTY * np.eye(len(matrix))
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < LOSS_TOLERANCE * len(starts):
            return dict(zip(features, (coefficients - step).tolist(), strict=True))
    raise RuntimeError(f"the fit did not converge in {MAX_ITERATION_COUNT} iterations")


def fit_calibration(logits, variant_indices, success_counts, trial_counts):
    """Maximize the binomial likelihood that a variant's top gene is its eQTL gene in a tissue.

    Parameters:
        logits: (pairs,) from `compute_logits`.
        variant_indices: (pairs,) sorted.
        success_counts: (pairs,) tissues in which the variant is an eQTL of the gene.
        trial_counts: (variants,) tissues in which the variant is an eQTL of any gene.
    """
    top_pairs = find_maxima(logits, np.flatnonzero(np.diff(variant_indices, prepend=-1)))
    successes = success_counts[top_pairs]
    failures = trial_counts[variant_indices[top_pairs]] - successes

    def compute_loss(parameters):
        top = compute_probabilities(logits, variant_indices, SoftmaxCalibration(*parameters))[
            top_pairs
        ]
        top = np.minimum(top, 1 - np.finfo(np.float32).eps)
        return -float(np.mean(special.xlogy(successes, top) + special.xlog1py(failures, -top)))

    result = optimize.minimize(compute_loss, [1.2, 0.05], bounds=[(0.25, 4), (0, 0.5)], tol=1e-6)
    return SoftmaxCalibration(*result.x.tolist())
