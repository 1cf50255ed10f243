"""The Activity-by-Contact score (Fulco et al. 2019)."""

import numpy as np

from epitool.features.base import FeatureColumn, Features
from epitool.features.contact_models import ContactModel, MapContacts, PowerLawContacts
from epitool.features.gene_lookup import CandidateFeatureBuilder, LocatedPairs
from epitool.features.regulation.activity import H3K27AC_CURVE
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.genome import FloatArray, IntArray
from epitool.genome.intervals import iter_range_indices
from epitool.sample.candidates import PROMOTER_MARGIN, Candidates
from epitool.sample.optional_inputs import CONTACTS
from epitool.sample.sample import ACCESSIBILITY, H3K27AC, Sample

ABC_RADIUS = 5_000_000


def _compute_activities(index: SampleActivityIndex) -> dict[str, FloatArray]:
    """Compute the elements' activity, keyed by the track that each definition adds.

    Signal is quantile-normalized, unless the input peaks are used as elements unchanged.
    """
    sample = index.sample
    candidates = index.locator.candidates
    elements = candidates.elements
    accessibility = elements.signal if candidates.are_input_peaks else index.accessibility.values
    activities = {sample.find_track_name(ACCESSIBILITY) or ACCESSIBILITY: accessibility}
    if name := sample.find_track_name(H3K27AC):
        acetylation = np.maximum(sample.tracks[name].sum_signal(elements.intervals), 0)
        if not candidates.are_input_peaks:
            acetylation = index.normalize_signal(acetylation, H3K27AC_CURVE)
        activities[name] = np.sqrt(accessibility * acetylation)
    return activities


class AbcFeatures(CandidateFeatureBuilder):
    """One score from accessibility and, if the sample has H3K27ac, a second from both."""

    def __init__(self, sample: Sample, candidates: Candidates | None = None) -> None:
        super().__init__(sample, candidates)
        candidates = self.locator.candidates
        self.element_activity = candidates.elements.signal
        self._midpoints = (self.locator.start + self.locator.end) / 2
        self._is_reverse = candidates.genes.strand < 0
        self.activity_index = SampleActivityIndex(sample, self.locator)
        self._activities = _compute_activities(self.activity_index)
        self.columns = tuple(FeatureColumn(name, "pair", "ABC score") for name in self._activities)
        contact_map = sample.get_input(CONTACTS)
        self._contacts: ContactModel = (
            MapContacts(contact_map, self.locator) if contact_map else PowerLawContacts()
        )

    def _sum_gene_inputs(self, sites: IntArray) -> FloatArray:
        """Return (activities, sites): activity times contact, summed within ABC_RADIUS."""
        sums = np.zeros((len(self._activities), len(sites)))
        first = np.searchsorted(self._midpoints, sites - ABC_RADIUS, "right")
        last = np.searchsorted(self._midpoints, sites + ABC_RADIUS)
        for rows, elements in iter_range_indices(first, last):
            contact = self._contacts.get_contacts(self._midpoints[elements], sites[rows])
            for row_sums, activity in zip(sums, self._activities.values()):
                row_sums += np.bincount(rows, activity[elements] * contact, len(sites))
        return sums

    def compute_features(self, pairs: LocatedPairs) -> Features:
        locator = self.locator
        gene_indices = pairs.targets.gene_indices
        # For a reverse-strand gene ABC uses the interval's end, which is one past its first base.
        is_reverse = self._is_reverse[gene_indices] & (gene_indices >= 0)
        gene_sites = locator.coordinates.get_midpoints(pairs.targets.start_sites) + is_reverse
        sites = gene_sites[pairs.target_indices]
        elements = pairs.element_indices[pairs.enhancer_indices]

        midpoints = self._midpoints[elements]
        is_in_range = (elements >= 0) & (abs(midpoints - sites) < ABC_RADIUS)
        contact = np.zeros(len(elements))
        contact[is_in_range] = self._contacts.get_contacts(
            midpoints[is_in_range], sites[is_in_range]
        )
        sums = self._sum_gene_inputs(gene_sites)
        sums[sums == 0] = 1
        gap = np.maximum(locator.start[elements] - sites, sites - locator.end[elements])
        is_self_promoter = (elements >= 0) & (gap < PROMOTER_MARGIN)

        values = np.empty((len(elements), len(self.columns)), np.float32)
        for index, (name, activity) in enumerate(self._activities.items()):
            shares = activity[elements] * contact / sums[index, pairs.target_indices]
            scores = np.where(is_self_promoter, 1, shares)
            values[:, index] = np.where(self.is_covered(name, pairs), scores, np.nan)
        return Features(self.columns, values)
