"""The samples' evidence for the genes of variants: link scores and predicted expression."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from epitool.formats.files import get_display_name
from epitool.formats.fine_mapping import FineMapping
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.genome.intervals import Intervals, concatenate_index_pairs, iter_range_indices
from epitool.linking.inputs import build_linker
from epitool.linking.pair_filter import PairFilter
from epitool.linking.prioritization import SampleEvidence, encode_pairs
from epitool.linking.quality import check_sample
from epitool.linking.sample_scores import SampleLinker, open_sample_scorer
from epitool.linking.scoring import Linker, ScoredCandidates
from epitool.linking.variants import VariantOverlaps
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.inputs import SampleFiles
from epitool.sample.sample import Reference
from epitool.sample.sample_set_inputs import SampleSetInputs
from epitool.settings import LINK_MODEL
from epitool.training.predictors import open_model

_SUFFIX_PATTERN = r"(?<=.)(\.\w+)?(\.(gz|bgz|bz2|xz|zst))?$"


class _ScoredPairs(NamedTuple):
    """Pairs of a variant and a gene. The fields are those of `SampleEvidence`."""

    keys: IntArray
    scores: FloatArray
    expression: FloatArray  # of the gene in the sample; it breaks ties, such as at promoters
    sample_indices: IndexArray
    link_counts: IntArray

    def select_best(self) -> "_ScoredPairs":
        """Keep the row with the highest score of each key, and sort by key."""
        order = np.lexsort((-self.expression, -self.scores, self.keys))
        rows = order[np.diff(self.keys[order], prepend=-1) != 0]
        return _ScoredPairs(*(values[rows] for values in self))

    def merge(self, other: "_ScoredPairs") -> "_ScoredPairs":
        """Keep the best row of each key of both, with the sum of their link counts."""
        both = _ScoredPairs._make(map(np.concatenate, zip(self, other)))
        best = both.select_best()
        counts = np.bincount(np.searchsorted(best.keys, both.keys), both.link_counts)
        return best._replace(link_counts=counts.astype(int))


def _score_variants(linker: Linker, overlaps: VariantOverlaps, sample_index: int) -> _ScoredPairs:
    """Score each variant and gene in one sample. `overlaps` has the variants' ids."""
    expression = linker.expression.probability
    candidates = linker.candidates
    # A gene that only competes needs its scores too, or the listed ones would have an advantage.
    genes = replace(candidates.genes, listed=np.ones(len(candidates.genes), bool))
    linker = replace(linker, candidates=replace(candidates, genes=genes))
    elements = np.zeros(len(candidates.elements.intervals), bool)
    elements[overlaps.element_indices] = True
    if isinstance(linker, SampleLinker):
        elements &= linker.is_called
    scored = ScoredCandidates.concatenate(list(linker.iter_scored(elements=elements)))
    scored = scored[~np.isnan(scored.score)]
    scored = scored[np.argsort(scored.element_indices, kind="stable")]
    first = np.searchsorted(scored.element_indices, overlaps.element_indices)
    last = np.searchsorted(scored.element_indices, overlaps.element_indices, "right")
    overlap_rows, link_rows = concatenate_index_pairs(iter_range_indices(first, last))
    links = scored[link_rows]
    return _ScoredPairs(
        keys=encode_pairs(overlaps.variant_indices[overlap_rows], links.gene_indices),
        scores=links.score,
        expression=expression[links.gene_indices],
        sample_indices=np.full(len(links), sample_index),
        link_counts=(links.score >= links.threshold).astype(int),
    ).select_best()


@dataclass(frozen=True)
class EvidenceSource:
    """One sample, or many, under the shipped link model."""

    reference: Reference
    elements: Intervals
    names: Sequence[str]
    get_linker: Callable[[int], Linker]  # by the sample's index

    def collect_evidence(self, variants: FineMapping) -> SampleEvidence:
        """Take each pair's highest score, and each gene's highest expression, over the samples."""
        variants = variants[np.unique(variants.variant_ids, return_index=True)[1]]
        overlaps = VariantOverlaps.from_intervals(variants.intervals, self.elements)
        overlaps = replace(overlaps, variant_indices=variants.variant_ids[overlaps.variant_indices])
        best = _ScoredPairs(*(np.empty(0, dtype) for dtype in (np.int64, float, float, int, int)))
        expression = np.array(np.nan)
        for index in range(len(self.names)):
            linker = self.get_linker(index)
            best = best.merge(_score_variants(linker, overlaps, index))
            expression = np.fmax(expression, linker.expression.probability)
        keys, scores, _, sample_indices, link_counts = best
        scored_count = len(np.unique(keys >> 32))
        log = log_info if scored_count else log_warning
        log(
            f"{scored_count:,} of {len(variants):,} variants are in a scored element.",
            code="variant_counts",
        )
        names = pa.array(self.names, pa.string())
        expression = np.nan_to_num(expression, nan=1)
        return SampleEvidence(keys, scores, link_counts, sample_indices, names, expression)


def open_evidence_source(
    inputs: SampleSetInputs, files: SampleFiles, validate: bool = True
) -> EvidenceSource:
    """Read the many samples of `inputs`, or else the one of `files.peaks`."""
    if inputs:
        scorer = open_sample_scorer(
            inputs, validate=validate, peaks=files.peaks, genes=files.genes, assembly=files.assembly
        )
        samples = scorer.sample_set
        return EvidenceSource(
            samples.reference, samples.elements.intervals, samples.names, scorer.get_linker
        )
    assert files.peaks is not None
    with open_model(LINK_MODEL, None, uses_default_store=False) as model:
        sample, linker = build_linker(model, files, PairFilter())
    check_sample(linker, validate)
    name = re.sub(_SUFFIX_PATTERN, "", Path(get_display_name(files.peaks)).name)
    return EvidenceSource(
        sample.reference, linker.candidates.elements.intervals, [name], lambda _: linker
    )
