"""The table of `enrich`: every trait of a variant file against every sample of a set."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.fine_mapping import FineMapping
from epitool.formats.tables.table import format_count
from epitool.genome import FloatArray, IntArray
from epitool.genome.genes import Genes
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.linking.enrichment import (
    Background,
    Enrichment,
    build_background,
    compute_trait_enrichment,
)
from epitool.linking.gene_profiles import encode_contigs
from epitool.linking.scoring import round_scores
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample_set import SampleSet

_MIN_LOCUS_COUNT = 5  # the fewest at which the p-values' calibration was measured


def _get_linear_activity(sample_set: SampleSet, index: int) -> FloatArray:
    """Return a sample's non-negative signal: 0 without a peak, and NaN on an uncovered contig."""
    signal, is_called = sample_set.get_signal(index)
    is_measured = ~np.isnan(signal) & (is_called | (sample_set.members[index].signal is not None))
    values = signal[is_measured]
    if values.min() < 0 or not values.any():
        from scipy.stats import rankdata

        # The scale is unknown, as for a logarithm, so use exponential quantiles in the same order.
        values = -np.log1p(-rankdata(values) / (len(values) + 1))
    activity = np.where(np.isnan(signal), np.nan, 0).astype(np.float32)
    activity[is_measured] = values
    return activity


def _compute_tss_distances(elements: Intervals, genes: Genes) -> IntArray:
    """Return the bases to the nearest start site. A contig without genes gives a huge distance."""
    get_midpoints = GlobalCoordinates().get_midpoints
    sites = np.sort(get_midpoints(genes.start_sites))
    positions = get_midpoints(elements)
    following = np.searchsorted(sites, positions)
    neighbors = sites.take([following - 1, following], mode="clip")
    return np.abs(neighbors - positions).min(axis=0)


def build_sample_background(sample_set: SampleSet, coordinates: GlobalCoordinates) -> Background:
    """Stratify the shared elements of the contigs that every sample covers."""
    require(
        len(sample_set) > 1,
        f"Enrichment compares samples with each other, but there is only {sample_set.names[0]!r}. "
        "Provide at least two.",
        code="too_few_samples",
    )
    activities = np.column_stack(
        [_get_linear_activity(sample_set, index) for index in range(len(sample_set))]
    )
    is_covered = ~np.isnan(activities).any(axis=1)
    require(is_covered.any(), "No chromosome has peaks in all samples.", code="no_shared_contigs")
    elements = sample_set.elements.intervals
    if not is_covered.all():
        log = log_warning if is_covered.mean() < 0.99 else log_info
        contigs = elements[~is_covered].get_used_contigs()
        log(
            f"Left out {format_count(int((~is_covered).sum()), 'element')} on "
            f"{format_count(len(contigs), 'contig')} that some sample lacks, such as {contigs[0]}.",
            code="uncovered_contigs",
        )
    rows = np.argsort(coordinates.get_spans(elements)[0], kind="stable")
    rows = rows[is_covered[rows]]
    elements = elements[rows]
    assert sample_set.reference.genes is not None
    return build_background(
        encode_contigs(coordinates, elements),
        elements.start,
        elements.end,
        activities[rows],
        _compute_tss_distances(elements, sample_set.reference.genes),
    )


def _log_locus_counts(trait_names: pa.Array, results: Sequence[Enrichment]) -> None:
    log_info(
        f"Tested {format_count(len(results), 'trait')}. A sample's enrichment is relative to the "
        "other samples.",
        code="enrichment_counts",
    )
    small = [
        f"{name or 'the file'} ({result.locus_count})"
        for name, result in zip(trait_names.to_pylist(), results)
        if result.locus_count < _MIN_LOCUS_COUNT
    ]
    if small:
        log_warning(
            f"Fewer than {_MIN_LOCUS_COUNT} loci have a variant in an element, so the test has "
            f"little power, for {format_count(len(small), 'trait')}: {', '.join(small[:5])}.",
            code="few_loci",
        )


def build_enrichment_table(variants: FineMapping, sample_set: SampleSet, seed: int) -> pa.Table:
    """Return a row per trait and sample: traits in file order, and the highest z first."""
    from scipy.stats import false_discovery_control

    coordinates = GlobalCoordinates()
    background = build_sample_background(sample_set, coordinates)
    # A variant that is in several sets of a trait counts once, with its highest posterior.
    variants = variants[
        np.lexsort((-variants.posteriors, variants.variant_ids, variants.trait_indices))
    ]
    is_new_trait = np.diff(variants.trait_indices, prepend=-1) != 0
    variants = variants[is_new_trait | (np.diff(variants.variant_ids, prepend=-1) != 0)]
    contigs = encode_contigs(coordinates, variants.intervals)
    positions = variants.intervals.midpoint
    bounds = np.searchsorted(variants.trait_indices, np.arange(len(variants.trait_names) + 1))

    def test_trait(rows: slice) -> Enrichment:
        posteriors = variants.posteriors[rows]
        return compute_trait_enrichment(
            background, contigs[rows], positions[rows], posteriors, seed=seed
        )

    results = list(parallel.map_parallel(test_trait, list(map(slice, bounds, bounds[1:]))))
    _log_locus_counts(variants.trait_names, results)
    trait_indices, sample_indices = np.indices((len(results), len(sample_set))).reshape(2, -1)
    z_scores = np.concatenate([result.z_scores for result in results])
    p_values = np.concatenate([result.p_values for result in results])
    is_tested = ~np.isnan(p_values)
    fdr = np.full(len(p_values), np.nan)
    fdr[is_tested] = false_discovery_control(p_values[is_tested])
    statistics = {
        "enrichment": round_scores(np.concatenate([result.fold_changes for result in results])),
        "z": z_scores.round(3),
        "p_value": [float(f"{value:.4g}") for value in p_values],
        "fdr": [float(f"{value:.4g}") for value in fdr],
    }
    table = pa.table(
        {
            "trait": variants.trait_names.take(trait_indices),
            "sample": pa.array(sample_set.names, pa.string()).take(sample_indices),
            **{name: pa.array(values, mask=~is_tested) for name, values in statistics.items()},
            "variant_count": np.array([result.variant_count for result in results])[trait_indices],
        }
    )
    return table.take(np.lexsort((-z_scores, trait_indices)))
