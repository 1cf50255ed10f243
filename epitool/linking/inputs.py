"""Reconciliation of the inputs of `link` with the model and with each other."""

from dataclasses import replace

from epitool.errors import require
from epitool.features.gene_lookup import CandidateFeatureBuilder
from epitool.genome.assemblies import get_assembly
from epitool.ingest.samples import read_sample_for_features
from epitool.linking.abc_calls import log_abc_setup
from epitool.linking.pair_filter import PairFilter
from epitool.linking.scoring import Linker
from epitool.predictor.predictor import BoundPredictor, Predictor, list_shipped_models
from epitool.registry import IMPORTED
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.candidates import Candidates
from epitool.sample.inputs import SampleFiles
from epitool.sample.reference_genes import resolve_sample_genes
from epitool.sample.sample import ACCESSIBILITY, Sample, get_track_role
from epitool.sample.validation.pairs import validate_track_coverage
from epitool.training.predictors import ResolvedModel

NO_SIGNAL_SUFFIX = "-no-signal"  # of a training sample that is another one without its signal
# The optional inputs that give an output column, even if the model does not read them.
_ANNOTATING_INPUTS = frozenset({"expression", "contacts"})


def drop_unused_inputs(files: SampleFiles, predictor: Predictor) -> SampleFiles:
    """Reject a model that cannot score peaks. Drop, with a warning, inputs that it ignores."""
    card = predictor.card
    spec = card.feature_spec
    model = f"Model {predictor.name!r}"
    require(
        card.features != IMPORTED,
        f"{model} reads the feature columns of a table, so it cannot score peaks. Use `predict()`.",
        code="unsupported_model",
    )
    # The papers' features are means over a promoter's width, and link's promoters are one base.
    require(
        not spec or spec.supports_link,
        f"{model} reads the {card.features} features, which depend on the width of the promoters, "
        "so it cannot score start sites. Use `pairs()` and `predict()`.",
        code="unsupported_model",
    )
    used_inputs = spec.input_names if spec else set()
    if files.genome and "genome" not in used_inputs and not card.spec.reads_sequence:
        log_warning(f"{model} does not use `genome`.", code="unused_option")
        files = replace(files, genome=None)
    if files.ctcf_sites and "ctcf_sites" not in used_inputs:
        log_warning(f"{model} does not use `ctcf_sites`.", code="unused_option")
        files = replace(files, ctcf_sites=None)
    optional_files = dict(files.optional_files)
    for name in sorted(optional_files.keys() - used_inputs - _ANNOTATING_INPUTS):
        log_warning(f"{model} does not use `{name}`.", code="unused_option")
        del optional_files[name]
    files = replace(files, optional_files=optional_files)
    return files


def bind_predictor(predictor: Predictor, sample: Sample, candidates: Candidates) -> BoundPredictor:
    """Bind `predictor` without reporting accessibility as unused: it defined the candidates."""
    tracks = dict(sample.tracks)
    if ACCESSIBILITY not in map(get_track_role, predictor.card.tracks):
        tracks = {name: tracks[name] for name in tracks if get_track_role(name) != ACCESSIBILITY}
    if tracks and not predictor.card.feature_spec:
        log_warning(
            f"Model {predictor.name!r} does not use {', '.join(tracks)}.", code="unused_tracks"
        )
        tracks = {}
    return predictor.bind(replace(sample, tracks=tracks), candidates)


def build_linker(
    model: ResolvedModel, files: SampleFiles, pair_filter: PairFilter, name: str | None = None
) -> tuple[Sample, Linker]:
    """Read the sample `name` from `files`, and bind the model to its candidates."""
    predictor = model.predictor
    files = drop_unused_inputs(files, predictor)
    sample = read_sample_for_features(predictor.card.feature_spec, files, model.store, name=name)
    sample = resolve_sample_genes(sample)
    validate_track_coverage(sample)
    candidates = Candidates.from_sample(sample)
    linker = Linker(candidates, bind_predictor(predictor, sample, candidates), pair_filter)
    pair_filter.validate_regions(candidates, sample.reference.assembly)
    predictor.preload()
    return sample, linker


def _log_species(predictor: Predictor, sample: Sample) -> None:
    is_shipped = predictor.name in list_shipped_models()
    if not is_shipped and not get_assembly(predictor.card.assembly or "").is_human:
        return
    caveat = f"Model {predictor.name!r} was validated on human cells only"
    has_human_ids = sample.reference.genes is not None and "ENSG0" in "".join(
        sample.reference.genes.gene_id
    )
    if not sample.reference.is_human:
        log_warning(
            f"{caveat}, and the inputs appear to be from another species. Its accuracy is unknown.",
            code="unvalidated_species",
        )
    elif not sample.reference.assembly and not has_human_ids:
        log_info(f"{caveat}. The inputs do not identify their species.", code="unknown_species")


def _log_missing_signal(predictor: Predictor) -> None:
    """State what the lack of signal costs, if the model's card measures a sample both ways."""
    areas = {row["cell"]: row.get("benchmark_area") for row in predictor.card.held_out_metrics}
    message = "The peaks have no signal, or a constant one, so their width and density rank them."
    for cell, area in areas.items():
        if area and (area_without_signal := areas.get(cell + NO_SIGNAL_SUFFIX)):
            message += (
                f" Model {predictor.name!r} has trees and a threshold for such peaks. Its held-out "
                f"CRISPR benchmark area in {cell} is {area_without_signal:.3f}, against "
                f"{area:.3f} with signal."
            )
    log_info(message, code="signal_imputed")


def _format_distance(bases: int) -> str:
    return f"{bases / 10**6:.3g} Mb" if bases >= 999_500 else f"{bases / 1000:.3g} kb"


def log_link_setup(linker: Linker, style: str, cell: str | None) -> None:
    """Log the candidates, the model and its inputs, and the meaning of a score."""
    predictor = linker.scorer.predictor
    sample = linker.scorer.sample
    gene_count = int(linker.is_gene_covered.sum())
    require(
        gene_count,
        "No gene in `genes` is on a chromosome that has peaks. Check the chromosome names.",
        code="no_shared_contigs",
    )

    min_distance, max_distance = linker.distance_range
    if max_distance < (linker.pair_filter.max_distance or 0):
        log_warning(
            f"`max_distance` is reduced to {max_distance:,}, the largest distance that model "
            f"{predictor.name!r} was trained on.",
            code="max_distance_reduced",
        )
    lower_bound = _format_distance(min_distance) if min_distance else "up"
    assembly = f" ({sample.reference.assembly})" if sample.reference.assembly else ""
    inputs = [*sample.tracks] + (["CTCF sites"] if sample.reference.ctcf_sites is not None else [])
    log_info(
        f"Linking {len(linker.candidates.elements.intervals):,} elements to {gene_count:,} genes"
        f"{assembly}, {lower_bound} to {_format_distance(max_distance)} apart, with model "
        f"{predictor.name!r}" + (f" on {', '.join(inputs)}." if inputs else "."),
        code="link_setup",
    )
    log_info(f"A score is {predictor.card.score_description}.", code="score_description")
    if (
        isinstance(linker.scorer.builder, CandidateFeatureBuilder)
        and not linker.candidates.elements.has_signal
    ):
        _log_missing_signal(predictor)
    if linker.is_abc and linker.scorer.builder:
        log_abc_setup(sample, linker.candidates)
    _log_species(predictor, sample)
    if style in ("e2g", "igvf") and not cell:
        log_warning(
            "The CRISPR benchmark joins on the cell type, which is empty. Set it with `cell`.",
            code="missing_cell_name",
        )
