"""The report's locus plot: one run's held-out pairs, with the stored tracks and genes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epitool import registry
from epitool.audit.run_audit import Audit
from epitool.errors import UserError
from epitool.evaluation.metrics import to_optional_float
from epitool.genome import IndexArray
from epitool.genome.genes import Genes
from epitool.genome.pairs import Pairs
from epitool.ingest.samples import load_stored_sample
from epitool.report.locus import Arcs, LocusView, is_in_view, plot_locus
from epitool.report.markup import CaptionedFigure, Section
from epitool.runtime.progress import log_info
from epitool.sample.sample import Sample
from epitool.sample.validation.pairs import PairValidator
from epitool.store.cells import CellLine, read_pairs
from epitool.store.entry import CorruptEntryError
from epitool.store.feature_sets import get_feature_set, has_feature_set
from epitool.store.records import CELLS
from epitool.store.store import Store
from epitool.training.held_out_scores import RunScores

# The width limits of the default region, in bases.
_MIN_REGION_WIDTH = 500_000
_MAX_REGION_WIDTH = 5_000_000
_MAX_ARC_COUNT = 400  # positive pairs are drawn regardless
_MAX_TRACK_COUNT = 6
_PREFERRED_TRACK_ROLES = ("DNase", "H3K27ac", "CTCF", "RAD21", "H3K4me3", "POLR2A")
_DEFAULT_REGION_CAPTION = (
    "This is a best case, not a typical locus: the region is centred on this run's "
    f"highest-scoring positive pair within {_MAX_REGION_WIDTH / 2e6:g} Mb."
)


class GenomicRegion(NamedTuple):
    chrom: str
    start: int
    end: int


def parse_region(text: str) -> GenomicRegion:
    match = re.fullmatch(r"(.+):(\d{1,10})-(\d{1,10})", text.replace(",", "").strip())
    if not match or int(match[2]) >= int(match[3]):
        raise UserError(
            f"`locus` must be a region such as chr1:1000000-2000000, not {text!r}.",
            code="invalid_region",
        )
    return GenomicRegion(match[1], int(match[2]), int(match[3]))


def _choose_default_region(scores: RunScores) -> GenomicRegion | None:
    """Choose the region around the held-out positive pair with the highest score."""
    pairs = scores.pairs
    distance = pairs.compute_distances()
    is_eligible = scores.held_out_mask & (pairs.labels == 1) & (distance < _MAX_REGION_WIDTH / 2)
    rows = np.flatnonzero(is_eligible)
    if not len(rows):
        return None
    best_row = rows[np.argmax(scores.score[rows])]
    enhancer, promoter = (anchor.pair_intervals for anchor in pairs[[best_row]].anchors)
    midpoint = int(enhancer.midpoint[0] + promoter.midpoint[0]) // 2
    radius = int(max(_MIN_REGION_WIDTH / 2, distance[best_row]))
    return GenomicRegion(promoter.chrom[0], max(midpoint - radius, 0), midpoint + radius)


def _find_rows_in_region(scores: RunScores, region: GenomicRegion) -> IndexArray:
    enhancer, promoter = (
        is_in_view(anchor.pair_intervals, *region) for anchor in scores.pairs.anchors
    )
    return np.flatnonzero(scores.held_out_mask & enhancer & promoter)


def _load_track_sample(store: Store, cell: CellLine, preferred_features: str | None) -> Sample:
    """Load the sample of the first feature set with tracks, trying `preferred_features` first."""
    for name in sorted(registry.FEATURE_SETS, key=lambda name: name != preferred_features):
        if not has_feature_set(store, cell, name):
            continue
        try:
            feature_set = get_feature_set(store, cell, name)
            if feature_set.record.tracks:
                return load_stored_sample(store, feature_set.entry)
        except CorruptEntryError:
            raise
        except UserError:
            log_info(f"The locus plot omits the tracks of {cell.name}/{name}: they have changed.")
    return Sample()


def _build_genes_from_promoters(pairs: Pairs) -> Genes | None:
    """Use the named promoters as genes, except those whose name is only a coordinate range."""
    names = pairs.get_text_column("promoter_name")
    rows = np.flatnonzero([bool(name) and not re.search(r":\d+-\d+", name) for name in names])
    if not len(rows):
        return None
    rows = rows[np.unique(names[rows], return_index=True)[1]]
    body = pairs.promoter.pair_intervals[rows]
    gene_ids = np.full(len(rows), "", object)
    strands = np.zeros(len(rows), np.int8)
    return Genes(body, names[rows], gene_ids, strands, np.arange(len(rows)), body.midpoint)


def _plot_run_locus(
    store: Store,
    scores: RunScores,
    region: GenomicRegion,
    rows: IndexArray,
    annotation: Sample,
    is_default_region: bool,
) -> CaptionedFigure:
    cell = store.get(CELLS, scores.cell)
    if annotation.reference.genes:
        validator = PairValidator(annotation, cell.name, cell.record.assembly)
        validator.add_pairs(scores.pairs)
        validator.finish()
    pairs = read_pairs(cell, names=True)[rows]
    score = scores.score[rows]
    is_drawn = pairs.labels == 1
    is_drawn[np.argsort(-score)[:_MAX_ARC_COUNT]] = True
    arcs = Arcs(
        pairs.enhancer.pair_intervals[is_drawn],
        pairs.promoter.pair_intervals.midpoint[is_drawn],
        score[is_drawn],
        label=pairs.labels[is_drawn],
    )
    sample = _load_track_sample(store, cell, scores.record.features)
    preferred_names = filter(None, map(sample.find_track_name, _PREFERRED_TRACK_ROLES))
    track_names = list(dict.fromkeys([*preferred_names, *sample.tracks]))[:_MAX_TRACK_COUNT]
    tracks = {name: sample.tracks[name] for name in track_names}
    genes = (
        annotation.reference.genes or sample.reference.genes or _build_genes_from_promoters(pairs)
    )
    sentences = [_DEFAULT_REGION_CAPTION] if is_default_region else []
    sentences.append("Each arc joins the elements of a held-out pair, and its height is the score.")
    if not is_drawn.all():
        sentences.append(f"Negative pairs are drawn only if they rank in the top {_MAX_ARC_COUNT}.")
    if not genes:
        sentences.append("To show gene names, write the report with a gene annotation.")
    figure = plot_locus(LocusView(*region, arcs, tracks, genes=genes))
    return CaptionedFigure(f"{scores.run} on {scores.cell}", " ".join(sentences), figure)


def _get_sort_key(audit: Audit) -> tuple[bool, float]:
    auprc = to_optional_float(audit.run.areas.auprc.value) if audit.run else None
    return audit.split.status != "clean", -(auprc or 0)


def build_locus_section(
    store: Store, audits: Sequence[Audit], region: GenomicRegion | None, annotation: Sample
) -> Section:
    """Plot the best trained model, preferring a clean split. `annotation` has the user's genes."""
    trainable_models = registry.list_trainable_models()
    for audit in sorted(audits, key=_get_sort_key):
        scores = audit.scores
        if scores.record.model not in trainable_models or not scores.pairs.has_coordinates:
            continue
        view = region or _choose_default_region(scores)
        if view and len(rows := _find_rows_in_region(scores, view)):
            figure = _plot_run_locus(store, scores, view, rows, annotation, region is None)
            return Section("Example locus", [figure])
    if region:
        log_info("Skipping the locus plot: no trained model has a held-out pair in `locus`.")
    return Section("Example locus", [])
