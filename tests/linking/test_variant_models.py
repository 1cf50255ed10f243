"""Compare the gene model with brute force, and test enrichment on simulated elements."""

import numpy as np
import pytest

from epitool.linking import enrichment, gene_model
from tests.tools.shipped.conditional_logit import fit_coefficients

CALIBRATION = gene_model.SoftmaxCalibration(logit_scale=1.0, uniform_weight=0.0)


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture
def genes(generator):
    starts = generator.integers(30_000_000, size=60)
    return gene_model.GeneProfiles(
        contigs=generator.integers(2, size=60),
        starts=starts,
        ends=starts + generator.integers(1, 1_000_000, size=60),
        is_reverse=generator.random(60) < 0.5,
        max_rpkm=np.full(60, np.nan),
        alternative_tss_genes=generator.integers(60, size=100),
        alternative_tss_offsets=generator.integers(-50_000, 50_000, size=100),
    )


@pytest.fixture
def pairs(genes, generator):
    positions = generator.integers(30_000_000, size=200)
    return gene_model.find_gene_pairs(genes, np.zeros(200, np.int64), positions)


@pytest.fixture
def background(generator):
    starts = np.arange(5_000) * 100_000
    activities = generator.exponential(size=(5_000, 3))
    activities[::50, 1] *= 100
    distances = generator.exponential(30_000, size=5_000)
    return enrichment.build_background(starts * 0, starts, starts + 500, activities, distances)


def test_find_gene_pairs_matches_brute_force(genes, generator):
    contigs = generator.integers(3, size=200)
    positions = generator.integers(40_000_000, size=200)
    gene_pairs = gene_model.find_gene_pairs(genes, contigs, positions)
    for index, (contig, position) in enumerate(zip(contigs, positions, strict=True)):
        distances = {
            gene: max(genes.starts[gene] - position, position - genes.ends[gene] + 1, 0)
            for gene in np.flatnonzero(genes.contigs == contig)
        }
        radius = max(min(distances.values(), default=0), gene_model.MAX_DISTANCE)
        expected = {gene: value for gene, value in distances.items() if value <= radius}
        rows = gene_pairs.variant_indices == index
        actual = dict(
            zip(gene_pairs.gene_indices[rows], gene_pairs.body_distances[rows], strict=True)
        )
        assert actual == expected


def test_compute_any_tss_distances_matches_brute_force(genes, pairs):
    expected = [
        min(abs(offset - site) for site in [0, *sites])
        for gene, offset in zip(pairs.gene_indices, pairs.tss_offsets, strict=True)
        for sites in [genes.alternative_tss_offsets[genes.alternative_tss_genes == gene]]
    ]
    assert gene_model.compute_any_tss_distances(genes, pairs).tolist() == expected


def test_rank_set_genes_matches_brute_force(pairs, generator):
    variants = pairs.variant_indices
    logits = generator.normal(size=len(variants))
    probabilities = gene_model.compute_probabilities(logits, variants, CALIBRATION)
    sets = generator.integers(10, size=200)
    posteriors = generator.random(200)
    expected = np.zeros((10, 60))
    masses = probabilities * posteriors[variants]
    np.add.at(expected, (sets[variants], pairs.gene_indices), masses)
    expected /= expected.sum(axis=1, keepdims=True)
    ranked = gene_model.rank_set_genes(pairs, probabilities, sets, posteriors)
    assert np.allclose(ranked.probabilities, expected[ranked.set_indices, ranked.gene_indices])
    assert (ranked.gene_indices[ranked.ranks == 1] == expected.argmax(axis=1)).all()


def test_rank_set_genes_returns_no_rows_for_unknown_contig(genes):
    gene_pairs = gene_model.find_gene_pairs(genes, np.array([-1]), np.array([5]))
    coefficients = {name: 1.0 for name, _ in gene_model.iter_gene_features(genes, gene_pairs)}
    logits = gene_model.compute_logits(
        gene_model.iter_gene_features(genes, gene_pairs), coefficients
    )
    probabilities = gene_model.compute_probabilities(
        logits, gene_pairs.variant_indices, CALIBRATION
    )
    assert (
        gene_model.rank_set_genes(gene_pairs, probabilities, np.array([0]), np.ones(1)).ranks.size
        == 0
    )


def test_fit_coefficients_recovers_simulated_coefficient(generator):
    values = generator.normal(size=(5_000, 4))
    utilities = 2 * values + generator.gumbel(size=values.shape)
    labels = utilities == utilities.max(axis=1, keepdims=True)
    variants = np.repeat(np.arange(5_000), 4)
    fitted = fit_coefficients({"value": values.ravel()}, variants, labels.ravel())
    assert fitted["value"] == pytest.approx(2, abs=0.1)


def test_compute_trait_enrichment_detects_specific_sample(background):
    positions = background.starts[::50]
    result = enrichment.compute_trait_enrichment(background, positions * 0, positions, np.ones(100))
    assert (result.p_values < 0.01).tolist() == [False, True, False]


def test_compute_trait_enrichment_ignores_variant_count_within_element(background):
    results = [
        enrichment.compute_trait_enrichment(background, x * 0, x, np.ones(len(x)))
        for x in (background.starts[::70], np.repeat(background.starts[::70], 5))
    ]
    assert np.allclose(results[0].z_scores, results[1].z_scores, atol=1e-4)


def test_compute_trait_enrichment_returns_nan_outside_elements(background):
    contigs = np.array([0, -1, 1])
    positions = np.array([500, 0, 0])
    result = enrichment.compute_trait_enrichment(background, contigs, positions, np.ones(3))
    assert np.isnan(result.p_values).all()
