"""The regulation features: an element's activity and contact, relative to its competitors.

docs/regulation.md defines each column. Shares are computed among the sample's candidates, never
among the requested pairs. Only the expression columns read several optional tracks, and the trees
read neither. So removing a track removes its columns and leaves the trees' other inputs unchanged.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from epitool.features.base import FeatureColumn, Features
from epitool.features.gene_lookup import CandidateFeatureBuilder, LocatedPairs
from epitool.features.range_queries import find_nearest
from epitool.features.regulation.expression import estimate_expression
from epitool.features.regulation.pair_index import (
    CONTACT_PLATEAU,
    CONTACT_RADIUS,
    PairIndexLookup,
    compute_contact,
    sum_nearby_contacts,
)
from epitool.features.regulation.sample_index import (
    HousekeepingGenes,
    RangeQueryArray,
    SampleActivityIndex,
    warn_if_few_genes,
)
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.sample.builtin import read_builtin_ctcf_sites
from epitool.sample.candidates import PROMOTER_MARGIN, Candidates
from epitool.sample.optional_inputs import GENE_CLASSES
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, H3K4ME3, H3K27AC, POLR2A, Sample

GENE_SOURCE = "gene"  # the source of the columns that come from no track
# The model's fixed rules read these measures; its trees do not.
SELF_PROMOTER = "own promoter"
EXPRESSION_PROBABILITY = "expression probability"
EXPRESSION_CALL = "expression call"
HAS_SIGNAL = "has signal"
RULE_MEASURES = (SELF_PROMOTER, EXPRESSION_PROBABILITY, EXPRESSION_CALL, HAS_SIGNAL)
# These measures are NaN where the package has no data, as for other species.
PRIOR_MEASURES = {"expression mean": "mean", "expression sd": "sd", "expression min": "min"}
MOTIF_MEASURES = ("motif", "motif sum", "strongest motif", "motifs in 10 kb")

# The widths of the windows around an element in which each optional track is measured.
_WINDOWS_KB = {
    H3K27AC: (1, 3, 10),
    H3K4ME3: (1, 3),
    POLR2A: (1, 3, 10),
    CTCF: (1,),
    COHESIN: (1, 3),
}
_ACTIVITY_PSEUDOCOUNT = 0.1  # defines a share where there is no signal
_MARK_PSEUDOCOUNT = 0.3  # leaves an open but unmarked element some activity
# Screens test expressed genes, so in training data a weaker promoter is a misannotated one.
_MIN_PROMOTER_ACTIVITY = 1.5
_MOTIF_RADIUS = 300  # from an enhancer's midpoint to its CTCF motif
# A gene that is not in the gene list is taken as expressed if its promoter is this active.
_UNLISTED_GENE_ACTIVITY_RAMP = (0.3, 0.9)

type MeasuredColumn = tuple[str, str, Array]  # region, measure, and a value per pair


class _ActivityMeasures:
    """One definition of element activity, and an element's share of it at a gene."""

    def __init__(self, sample_index: SampleActivityIndex, activity: FloatArray) -> None:
        self.elements = RangeQueryArray(activity)
        self.enhancers = RangeQueryArray(activity * sample_index.is_enhancer)

    def compute_shares(self, lookup: PairIndexLookup) -> tuple[FloatArray, FloatArray]:
        """Return the element's share of the gene's input, and that share per unit of activity."""
        gene_total = lookup.sum_gene_contacts(self.elements) + _ACTIVITY_PSEUDOCOUNT
        relative_contact = lookup.contact / gene_total
        activity = lookup.get_enhancer_values(self.elements) + _ACTIVITY_PSEUDOCOUNT
        return activity * relative_contact, relative_contact

    def iter_columns(
        self, lookup: PairIndexLookup, gene_share: FloatArray
    ) -> Iterator[MeasuredColumn]:
        neighbors = lookup.sum_enhancer_neighbors(self.enhancers, 25_000)
        yield "enhancer", "neighbours in 25 kb", neighbors
        yield "window", "sum", self.elements.sum_ranges(*lookup.window_ranges)
        share, relative_contact = self.compute_shares(lookup)
        cluster_activity = lookup.sum_near_enhancer(self.enhancers, 5000) + _ACTIVITY_PSEUDOCOUNT
        yield "pair", "share", share
        yield "pair", "mutual share", share * gene_share
        yield "pair", "cluster share", cluster_activity * relative_contact


class _PromoterCompetition:
    """The open promoters that compete with a gene for an element."""

    def __init__(self, sample_index: SampleActivityIndex) -> None:
        self._midpoints = sample_index.locator.midpoint
        self._competitors = sample_index.competitors
        is_promoter = self._competitors.values > 0
        self._positions = self._midpoints[is_promoter]
        self._weights = self._competitors.values[is_promoter]
        self._open_positions = self._positions[self._weights > 0.5]

    def _sum_competitor_contacts(
        self, lookup: PairIndexLookup, positions: IntArray, indices: IndexArray
    ) -> FloatArray:
        """Sum, per pair, the contact of `positions[indices]` with all promoters but the gene's."""
        total = sum_nearby_contacts(self._positions, self._weights, positions)[indices]
        promoter_positions = self._midpoints[lookup.promoters.element_indices]
        distance = abs(positions[indices] - promoter_positions[lookup.target_indices])
        target_weight = lookup.get_promoter_values(self._competitors)
        target_contact = target_weight * compute_contact(distance) * (distance < CONTACT_RADIUS)
        missing_contact = lookup.extrapolate_contacts(self._competitors, positions)[indices]
        return np.maximum(total - target_contact, 0) + missing_contact

    def compute_gene_share(self, lookup: PairIndexLookup) -> FloatArray:
        competitor_contact = self._sum_competitor_contacts(
            lookup, lookup.enhancer_positions, lookup.enhancer_indices
        )
        return lookup.contact / (lookup.contact + competitor_contact)

    def compute_crowding(self, lookup: PairIndexLookup) -> FloatArray:
        return self._sum_competitor_contacts(lookup, lookup.gene_sites, lookup.target_indices)

    def compute_contact_ratio(self, lookup: PairIndexLookup) -> FloatArray:
        """Divide the contact with the nearest open promoter by that with the gene. At least 1."""
        if not len(self._open_positions):
            return np.ones(len(lookup.distance))
        _, offsets = find_nearest(self._open_positions, lookup.enhancer_positions)
        nearest_distance = abs(offsets)[lookup.enhancer_indices]
        return compute_contact(np.minimum(nearest_distance, lookup.distance)) / lookup.contact


class _MotifMeasures:
    """The packaged CTCF motif sites, which mark insulators without a CTCF track."""

    def __init__(self, sample_index: SampleActivityIndex) -> None:
        locator = sample_index.locator
        sites = read_builtin_ctcf_sites(sample_index.sample.reference.assembly)
        self._sites = None if sites is None else np.sort(locator.coordinates.get_midpoints(sites))
        has_site = self._has_site(locator.start, locator.end)
        self._activity = RangeQueryArray(np.sqrt(sample_index.accessibility.values) * has_site)

    def _has_site(self, start: IntArray, end: IntArray) -> BoolArray:
        if self._sites is None:
            return np.zeros(len(start), bool)
        return np.searchsorted(self._sites, end) > np.searchsorted(self._sites, start)

    def iter_columns(self, lookup: PairIndexLookup) -> Iterator[MeasuredColumn]:
        positions = lookup.enhancer_positions
        has_site = self._has_site(positions - _MOTIF_RADIUS, positions + _MOTIF_RADIUS)
        columns = [
            ("enhancer", has_site[lookup.enhancer_indices]),
            ("window", self._activity.sum_ranges(*lookup.window_ranges)),
            ("window", self._activity.max_ranges(*lookup.window_ranges)),
            ("promoter", lookup.sum_near_promoter(self._activity, 10_000)),
        ]
        for measure, (region, values) in zip(MOTIF_MEASURES, columns):
            yield region, measure, np.full(len(values), np.nan) if self._sites is None else values


class _OptionalTrackMeasures:
    def __init__(self, sample_index: SampleActivityIndex, name: str, role: str) -> None:
        self._role = role
        self._windows = {
            kb: sample_index.compute_track_activity(name, 1000 * kb) for kb in _WINDOWS_KB[role]
        }
        self._activity = None
        if role in (H3K27AC, POLR2A):
            # As in ABC, activity is the geometric mean of accessibility and an activating mark.
            mark = self._windows[1].values + _MARK_PSEUDOCOUNT
            activity = np.sqrt(sample_index.accessibility.values * mark)
            self._activity = _ActivityMeasures(sample_index, activity)

    def iter_columns(
        self, lookup: PairIndexLookup, gene_share: FloatArray
    ) -> Iterator[MeasuredColumn]:
        for kb, window in self._windows.items():
            yield "enhancer", f"in {kb} kb", lookup.get_enhancer_values(window)
        signal = self._windows[1]
        if self._role in (CTCF, COHESIN):
            yield "promoter", "sum in 10 kb", lookup.sum_near_promoter(signal, 10_000)
            yield "window", "strongest", signal.max_ranges(*lookup.window_ranges)
            total = signal.sum_ranges(*lookup.window_ranges)
            yield "window", "per 10 kb", total * 10_000 / (lookup.distance + CONTACT_PLATEAU)
        else:
            yield "promoter", "in 1 kb", lookup.get_promoter_values(signal)
        if self._activity:
            yield from self._activity.iter_columns(lookup, gene_share)


class RegulationFeatures(CandidateFeatureBuilder):
    def __init__(self, sample: Sample, candidates: Candidates | None = None) -> None:
        super().__init__(sample, candidates)
        self.activity_index = SampleActivityIndex(sample, self.locator)
        warn_if_few_genes(self.locator)
        self.element_activity = self.activity_index.accessibility.values
        self.expression = estimate_expression(self.activity_index)
        self._expression_calls = self.expression.call_weight
        self._motifs = _MotifMeasures(self.activity_index)
        self._accessibility_name = sample.find_track_name(ACCESSIBILITY) or ACCESSIBILITY
        self._housekeeping = HousekeepingGenes(sample.get_input(GENE_CLASSES))
        self._competition = _PromoterCompetition(self.activity_index)
        self._accessibility = _ActivityMeasures(self.activity_index, self.element_activity)
        self._optional_tracks = {
            name: _OptionalTrackMeasures(self.activity_index, name, role)
            for role in _WINDOWS_KB
            if (name := sample.find_track_name(role))
        }
        # The columns are declared where they are computed, so evaluate one arbitrary pair.
        first = np.zeros(1, int)
        self.columns = self.compute_features(self.locator.locate_indices(first, first)).columns

    def compute_features(self, pairs: LocatedPairs) -> Features:
        lookup = PairIndexLookup(self.activity_index, pairs)
        gene_share = self._competition.compute_gene_share(lookup)
        sources = {
            GENE_SOURCE: self._iter_gene_columns(lookup),
            self._accessibility_name: self._iter_accessibility_columns(lookup, gene_share),
        }
        for name, track in self._optional_tracks.items():
            sources[name] = track.iter_columns(lookup, gene_share)
        return self._stack_columns(sources, pairs)

    def compute_bound_features(self, pairs: LocatedPairs) -> Features:
        """Compute the inputs of the fixed rules, and the first column of each optional track."""
        lookup = PairIndexLookup(self.activity_index, pairs)
        share, _ = self._accessibility.compute_shares(lookup)
        sources: dict[str, Iterable[MeasuredColumn]] = {
            GENE_SOURCE: self._iter_rule_columns(lookup),
            self._accessibility_name: [
                *self._iter_element_columns(lookup),
                ("pair", "share", share),
            ],
        }
        for name, track in self._optional_tracks.items():
            sources[name] = [next(track.iter_columns(lookup, share))]
        return self._stack_columns(sources, pairs)

    def _stack_columns(
        self, sources: Mapping[str, Iterable[MeasuredColumn]], pairs: LocatedPairs
    ) -> Features:
        columns = []
        values = []
        for source, measured_columns in sources.items():
            uncovered_rows = np.flatnonzero(~self.is_covered(source, pairs))
            for region, measure, column_values in measured_columns:
                columns.append(FeatureColumn(source, region, measure))
                values.append(column_values.astype(np.float32))
                values[-1][uncovered_rows] = np.nan
        return Features(tuple(columns), np.array(values).T)

    def _iter_rule_columns(self, lookup: PairIndexLookup) -> Iterator[MeasuredColumn]:
        yield "pair", SELF_PROMOTER, lookup.gap < PROMOTER_MARGIN
        gene_indices = lookup.targets.gene_indices
        fallback = np.interp(lookup.promoters.activity, _UNLISTED_GENE_ACTIVITY_RAMP, (0, 1))
        for measure, values in (
            (EXPRESSION_PROBABILITY, self.expression.probability),
            (EXPRESSION_CALL, self._expression_calls),
        ):
            target_values = np.where(gene_indices >= 0, values[gene_indices], fallback)
            yield "promoter", measure, target_values[lookup.target_indices]

    def _iter_element_columns(self, lookup: PairIndexLookup) -> Iterator[MeasuredColumn]:
        has_signal = self.locator.candidates.elements.has_signal
        yield "enhancer", HAS_SIGNAL, np.full(len(lookup.distance), has_signal)
        yield "enhancer", "activity", lookup.get_enhancer_values(self.activity_index.accessibility)

    def _iter_gene_columns(self, lookup: PairIndexLookup) -> Iterator[MeasuredColumn]:
        genes = lookup.target_indices
        start, end, strand = self.activity_index.get_gene_bodies(lookup.targets)
        positions = lookup.enhancer_positions[lookup.enhancer_indices]
        # Screens exclude elements inside their target gene, where CRISPRi blocks transcription.
        # Such an element has no competing host gene, so it is encoded like an intergenic one.
        is_outside_target = (positions < start[genes]) | (positions >= end[genes])
        is_genic = self.activity_index.is_in_coding_gene(lookup.enhancer_positions)[
            lookup.enhancer_indices
        ]
        is_ubiquitous, is_housekeeping = self._housekeeping.classify_genes(lookup.targets)
        yield "pair", "distance", lookup.distance
        yield from self._iter_rule_columns(lookup)
        yield "pair", "downstream", lookup.offset * strand[genes] > 0
        yield "pair", "in another gene", is_outside_target & is_genic
        yield "promoter", "length", (end - start)[genes]
        yield "promoter", "ubiquitous", is_ubiquitous[genes]
        yield "promoter", "housekeeping class", is_housekeeping[genes]
        gene_indices = lookup.targets.gene_indices
        for measure, statistic in PRIOR_MEASURES.items():
            values = self.activity_index.gene_prior.get_statistic(statistic)[gene_indices]
            yield "promoter", measure, np.where(gene_indices >= 0, values, np.nan)[genes]

    def _iter_accessibility_columns(
        self, lookup: PairIndexLookup, gene_share: FloatArray
    ) -> Iterator[MeasuredColumn]:
        enhancers = self._accessibility.enhancers
        competitors = self.activity_index.competitors
        activity = lookup.get_enhancer_values(self.activity_index.accessibility)
        yield from self._iter_element_columns(lookup)
        for kb in (2, 5):
            local_activity = lookup.sum_overlapping_enhancer(
                self.activity_index.accessibility, 1000 * kb
            )
            yield "enhancer", f"activity in {kb} kb", local_activity
        yield "enhancer", "neighbours in 5 kb", lookup.sum_enhancer_neighbors(enhancers, 5000)

        promoter_activity = np.maximum(lookup.promoters.activity, _MIN_PROMOTER_ACTIVITY)
        yield "promoter", "activity", promoter_activity[lookup.target_indices]
        yield "promoter", "enhancers in 10 kb", lookup.sum_near_promoter(enhancers, 10_000)
        promoter_count = lookup.sum_near_promoter(competitors, 500_000)
        promoter_count += lookup.extrapolate_near_promoter(competitors, 500_000)
        yield "promoter", "promoters in 500 kb", promoter_count
        yield "promoter", "crowding", self._competition.compute_crowding(lookup)

        window = lookup.window_ranges
        yield "window", "strongest enhancer", enhancers.max_ranges(*window)
        yield "window", "promoters", competitors.sum_ranges(*window)
        yield "window", "promoter sum", self.activity_index.promoter_activity.sum_ranges(*window)

        contribution = (activity + _ACTIVITY_PSEUDOCOUNT) * lookup.contact
        enhancer_total = lookup.sum_gene_contacts(enhancers) + _ACTIVITY_PSEUDOCOUNT
        yield "pair", "share among enhancers", contribution / (contribution + enhancer_total)
        yield "pair", "gene share", gene_share
        yield "pair", "detour", self._competition.compute_contact_ratio(lookup)
        yield from self._accessibility.iter_columns(lookup, gene_share)
        yield from self._motifs.iter_columns(lookup)
