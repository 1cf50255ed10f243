"""The output of a feature set or a model may change only with its version in the registry.

Otherwise outdated results would be cache hits, and old models would read redefined features.
When a test fails, increment the version and record the new values under it.
"""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from epitool import registry
from epitool.genome.motifs import Motif
from epitool.genome.sequence import NullGenome
from epitool.models.base import Examples, FitContext, load_model_class
from tests import screens

# By name and version.
FEATURE_FINGERPRINTS = {
    ("ep", 1): (4.344157, 1.086851),
    ("eep", 1): (4.342134, 1.076471),
    ("epw", 1): (2.027518, 0.5158932),
    ("pep-motif", 1): (9.938206e-06, 0.0008852269),
}
MODEL_FINGERPRINTS = {
    ("targetfinder", 1): (0.2944997, 0.5299916),
    ("pep", 2): (0.3200048, 0.5480312),
    ("product", 1): (0.08201808, 0.2016828),
    ("smoothed", 1): (0.08005187, 0.2550297),
    ("gp", 1): (0.2699094, 0.5068832),
    ("nearest", 1): (-47227.32, 188.5557),
    ("distance", 1): (-91852.85, 278.5426),
    ("geometry", 1): (-0.181237, 1.038493),
    ("learned", 1): (0.3004669, 0.4601631),
    ("enhancer", 1): (0.2898098, 0.5313622),
    ("promoter", 1): (0.2790596, 0.5279997),
    ("window", 1): (0.2810963, 0.5233934),
}


def compute_fingerprint(values):
    """Compute two weighted means, which change if values move between pairs or columns."""
    values = np.nan_to_num(np.asarray(values, float), nan=-1).reshape(len(values), -1)
    row_weights = 1 + np.arange(values.shape[0]) % 7
    column_weights = 1 + np.arange(values.shape[1])
    weight = np.outer(row_weights, column_weights)
    return np.average(values, weights=weight), np.average(np.sqrt(abs(values)), weights=weight)


@pytest.fixture(scope="module")
def sample():
    simulated = screens.simulate_sample().select_tracks(["DNase", "H3K27ac", "CTCF"])
    matrix = np.eye(4)[[1, 1, 0, 1, 1, 0, 2, 2]] * 0.88 + 0.03
    motifs = (Motif("m", "m", matrix),)
    reference = replace(simulated.reference, genome=NullGenome(0), motifs=motifs)
    return replace(simulated, reference=reference)


@pytest.fixture(scope="module")
def pairs(sample):
    candidates = screens.build_all_pairs(sample, 200_000)
    noise = np.random.RandomState(0).lognormal(0, 0.5, len(candidates))
    activity = 1 + sample.tracks["H3K27ac"].sum_signal(candidates.enhancer.pair_intervals)
    return replace(
        candidates,
        label=(activity * noise * 20_000 > candidates.compute_distances()).astype(np.int8),
    )


def build_features(name, sample, pairs):
    return registry.import_object(registry.FEATURE_SETS[name].builder_path)(sample)(pairs)


@pytest.mark.parametrize("name", ["ep", "eep", "epw", "pep-motif"])
def test_feature_set_matches_recorded_version(name, sample, pairs):
    fingerprint = compute_fingerprint(build_features(name, sample, pairs).values)
    assert fingerprint == pytest.approx(
        FEATURE_FINGERPRINTS[name, registry.FEATURE_SETS[name].version], rel=1e-5
    )


@pytest.mark.parametrize("name", ["targetfinder", "pep", *registry.list_baselines()])
def test_model_matches_recorded_version(name, sample, pairs):
    spec = registry.MODELS[name]
    settings = spec.defaults and structs.replace(spec.defaults, trees=5)
    examples = Examples(pairs, build_features("epw", sample, pairs), fold=np.arange(len(pairs)) % 3)
    model = load_model_class(name).fit(
        spec.create_config(settings), examples[examples.fold > 0], FitContext()
    )
    fingerprint = compute_fingerprint(model.score(examples[examples.fold == 0]))
    assert fingerprint == pytest.approx(MODEL_FINGERPRINTS[name, spec.version], rel=1e-4)
