"""How `link` calls ABC's scores: with the published threshold, and for active genes only."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.models.abc import DEFAULT_ASSAY, get_abc_threshold
from epitool.predictor.predictor import PairScores
from epitool.runtime.progress import log_info
from epitool.sample.candidates import Candidates
from epitool.sample.optional_inputs import CONTACTS
from epitool.sample.sample import H3K27AC, Sample

_SILENT_GENE_LIMIT = 0.97  # the highest score of a silent gene, relative to the threshold


@dataclass(frozen=True)
class AbcCallRules:
    """One row per gene."""

    threshold: FloatArray
    factor: FloatArray  # 1 if the gene is active, or if ABC's scores are reproduced as given

    @classmethod
    def from_sample(
        cls, sample: Sample, candidates: Candidates, is_active: BoolArray, has_input_activity: bool
    ) -> Self:
        assay = sample.accessibility_assay or DEFAULT_ASSAY
        has_contacts = sample.get_input(CONTACTS) is not None
        track = sample.find_track(H3K27AC)
        has_h3k27ac = np.zeros(len(is_active), bool)
        if track is not None:
            has_h3k27ac = track.is_measured(candidates.start_sites)
        threshold = np.where(
            has_h3k27ac,
            get_abc_threshold(assay, True, has_contacts),
            get_abc_threshold(assay, False, has_contacts),
        )
        is_unscaled = is_active | has_input_activity
        return cls(threshold, np.where(is_unscaled, 1, _SILENT_GENE_LIMIT * threshold))

    def apply(self, scores: PairScores, gene_indices: IndexArray) -> PairScores:
        score = scores.score * self.factor[gene_indices]
        return replace(scores, score=score, threshold=self.threshold[gene_indices])


def log_abc_setup(sample: Sample, candidates: Candidates) -> None:
    """Log how activity is derived, and the assay that decides the threshold."""
    if candidates.are_input_peaks:
        message = "The peaks are elements already, so their signal is the activity as given."
        log_info(message, code="abc_activity_as_given")
    else:
        message = "Activity is the peaks' signal, quantile-normalized to ABC's reference."
        log_info(message, code="abc_activity_normalized")
    if sample.accessibility_assay:
        log_info(f"Using ABC's threshold for {sample.accessibility_assay}.", code="abc_assay")
    else:
        log_info(
            f"Using ABC's threshold for {DEFAULT_ASSAY}. For DNase's, list the peaks in `tracks` "
            "under the name 'DNase'.",
            code="abc_assay_assumed",
        )
