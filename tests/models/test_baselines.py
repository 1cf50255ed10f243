import numpy as np
import pytest
from scipy.special import expit
from sklearn.gaussian_process import GaussianProcessClassifier

from epitool.genome.pairs import Pairs
from epitool.genome.simulation import simulate_dataset
from epitool.models.baselines import cross_validate, fit_gaussian_process, predict_gaussian_process


@pytest.mark.parametrize("method", ["product", "smoothed", "nearest", "distance"])
def test_cross_validate_matches_reference_definition(method):
    cell = simulate_dataset(["a"], 3, 12, seed=0).cells["a"]
    labels = cell.label
    pairs = Pairs.from_intervals(cell.enhancers, cell.promoters, labels)
    folds = np.arange(len(pairs)) % 3
    midpoints = np.array([cell.enhancers.midpoint, cell.promoters.midpoint])
    contigs = cell.enhancers.contig
    for row, score in enumerate(cross_validate(method, pairs, folds, np.ones(len(pairs), bool))):
        is_training = folds != folds[row]
        mean = labels[is_training].mean()
        labels_by_anchor = [
            labels[is_training & (elements.index == elements.index[row])]
            for elements in pairs.anchors
        ]
        is_neighbor = is_training & (labels == 1) & (contigs == contigs[row])
        distances = abs(midpoints[:, is_neighbor] - midpoints[:, [row]]).sum(0)
        expected = {
            "product": np.prod([y.mean() if len(y) else mean for y in labels_by_anchor]),
            "smoothed": np.prod([(y.sum() + mean) / (len(y) + 1) for y in labels_by_anchor]),
            "nearest": -distances.min(initial=2**34),
            "distance": -abs(midpoints[0, row] - midpoints[1, row]),
        }
        assert score == pytest.approx(expected[method])


def test_predict_gaussian_process_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    inputs = rng.normal(size=(200, 2)) + labels[:, None]
    queries = rng.normal(size=(300, 2))
    process = fit_gaussian_process(inputs, labels, 0)
    reference = GaussianProcessClassifier(optimizer=None).fit(inputs / process["scale"], labels)
    latent_means, _ = reference.latent_mean_and_variance(queries / process["scale"])
    assert predict_gaussian_process(process, queries) == pytest.approx(expit(latent_means))
