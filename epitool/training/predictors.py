"""Stored runs as predictors: loading them, selecting their inputs, and explaining their scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from epitool import registry
from epitool.errors import UserError, require
from epitool.features.base import FeatureColumn, match_tracks
from epitool.formats.rows import Row, Rows
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import resolve_assembly
from epitool.genome.motifs import Motif
from epitool.ingest.cell_lines import require_sequence
from epitool.ingest.samples import inherit_genome, load_stored_sample, read_sample_for_features
from epitool.models.base import Examples
from epitool.models.user_model import ModelArgument, UserModel, resolve_user_model
from epitool.predictor import card as compatibility
from epitool.predictor.card import MemberRecord, ModelCard
from epitool.predictor.predictor import MODEL_SUFFIX, Predictor, list_shipped_models
from epitool.registry import format_input_names
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample import Sample
from epitool.store.cells import CellLine, read_pairs
from epitool.store.feature_sets import FeatureSet, get_feature_entry_name, get_feature_set
from epitool.store.records import CELLS, FEATURES, RUNS, FeatureRecord
from epitool.store.runs import Run, get_stored_fit
from epitool.store.store import Store, StorePath, get_named_store, has_entry, is_store
from epitool.training.splits import open_split

if TYPE_CHECKING:  # The readers are slow to import.
    from epitool.sample.inputs import SampleFiles

_MAX_EXPLAINED_PAIRS = 500  # exact contributions cost milliseconds per pair
_BASE_VALUE = FeatureColumn("base value", "all")


def get_run_card(run: Run) -> ModelCard:
    if not run.record.card:
        raise UserError(
            f"Run {run.name!r} holds imported scores, so it has no model to apply or explain.",
            code="imported_run",
        )
    return run.record.card


def _load_predictor(store: Store, run: Run, keys: Sequence[str], device: str) -> Predictor:
    card = get_run_card(run)
    fits = [get_stored_fit(store, run, key) for key in keys]
    members = tuple(
        MemberRecord(
            fit.record.chromosomes, fit.record.threshold, fit.record.state, fit.file_digests
        )
        for fit in fits
    )
    card = replace(card, members=members)
    return Predictor(
        run.name, card, lambda index: nullcontext(fits[index].get_verified_directory()), device
    )


def load_fold_predictor(store: Store, run: Run, device: str = "auto") -> Predictor:
    """Load a predictor whose Nth member is the fit that holds out the run's Nth fold."""
    return _load_predictor(store, run, run.record.fold_fit_keys, device)


def load_run_predictor(store: Store, run: Run, device: str = "auto") -> Predictor:
    """Load the run's fit on all the data if it has one, and otherwise its per-fold fits."""
    return _load_predictor(store, run, run.record.member_fit_keys, device)


def bind_user_model(predictor: Predictor, user_model: UserModel) -> None:
    """Supply the code of a user's module, which a run or a file never names."""
    name = predictor.name
    card = predictor.card
    compatibility.require_stored_model(name, card)
    require(
        card.spec is user_model.spec,
        f"Model {name!r} is of kind {card.config.model!r}, so `model` {user_model.name!r} does not "
        "apply to it.",
        code="factory_mismatch",
    )
    if user_model.digest != card.factory_digest:
        log_warning(
            f"The code of `model`, or a library version, differs from that which trained {name!r}. "
            "Its outputs may differ from the stored scores.",
            code="factory_changed",
        )
    model_class = registry.import_object(card.spec.class_path)
    predictor.load_model = partial(model_class.load, factory=user_model.factory)


def require_network(predictor: Predictor, purpose: str) -> None:
    spec = predictor.card.spec
    require(
        spec.reads_sequence,
        f"{purpose} requires a network that reads DNA, but {predictor.name!r} has the model "
        f"{spec.name!r}.",
        code="unsupported_model",
    )


def use_fp32_networks(predictor: Predictor, purpose: str, engine: str = "auto") -> None:
    """Load the members in fp32: bf16's rounding error can exceed the effect of one base."""
    require_network(predictor, purpose)
    config = predictor.card.config
    config = replace(config, settings=replace(config.network, precision="fp32"))
    predictor.card = replace(predictor.card, config=config)
    if not predictor.card.spec.is_user_defined:
        model_class = registry.import_object(predictor.card.spec.class_path)
        predictor.load_model = partial(model_class.load, engine=engine)


@dataclass(frozen=True)
class ResolvedModel:
    predictor: Predictor
    run: Run | None  # None for a model file or a shipped model
    store: Store | None

    @property
    def cells(self) -> tuple[str, ...]:
        """The run's cell lines. A model file has none."""
        return self.run.record.cells if self.run else ()


@contextmanager
def open_model(
    name: str | Path,
    store: StorePath,
    device: str = "auto",
    *,
    uses_default_store: bool = True,
    user_model: ModelArgument | None = None,
    per_fold: bool = False,
) -> Iterator[ResolvedModel]:
    """Resolve `name` to a run, a shipped model or a model file, in this order.

    Without `uses_default_store`, a store that the user did not name is opened only if it has a run
    called `name`. `user_model` is the factory of a user's module. With `per_fold`, a run's members
    are its per-fold fits even if it has one on all the data.
    """
    name = str(name)
    shipped_names = list_shipped_models()
    is_store_used = uses_default_store or get_named_store(store) or has_entry(store, RUNS, name)
    with Store(store) if is_store_used and (store or is_store(None)) else nullcontext() as opened:
        if opened and (run := opened.find(RUNS, name)):
            if name in shipped_names:
                log_info(
                    f"Using run {name!r} in {opened.path}, not the shipped model of that name.",
                    code="shipped_model_shadowed",
                )
            if reason := opened.get_stale_reason(run):
                log_warning(
                    f"Run {name!r} is stale: {reason}. Its models are used as they were trained.",
                    code="stale_entry",
                )
            load_predictor = load_fold_predictor if per_fold else load_run_predictor
            resolved = ResolvedModel(load_predictor(opened, run, device), run, opened)
        elif name in shipped_names or Path(name).is_file() or name.endswith(MODEL_SUFFIX):
            resolved = ResolvedModel(Predictor.open(name, device), None, opened)
        else:
            runs = f"Runs: {opened.format_names(RUNS)}." if opened else "There is no store."
            if not opened and is_store(None):
                runs = "`info()` lists the runs of the default store."
            raise UserError(
                f"There is no run, shipped model or model file named {name!r}. {runs} "
                f"Shipped models: {', '.join(shipped_names) or 'none'}.",
                code="model_not_found",
            )
        if user_model is not None:
            bind_user_model(resolved.predictor, resolve_user_model(user_model))
        yield resolved


def _has_different_inputs(card: ModelCard, record: FeatureRecord) -> bool:
    """Check whether the stored features used other inputs than the model would use."""
    if compatibility.list_unused_inputs(card, record.inputs):
        return True
    if not (card.feature_spec and card.feature_spec.combines_tracks):
        return False
    has_extra_tracks = len(match_tracks(card.tracks, record.tracks)) < len(record.tracks)
    has_unused_sites = record.has_ctcf_sites and card.oriented is False
    lacks_classes = record.ubiquitous_genes is None and card.ubiquitous_genes is not None
    return has_extra_tracks or has_unused_sites or lacks_classes


def check_window_lengths_match(predictor: Predictor, cell: CellLine) -> None:
    require_sequence(cell)
    expected = predictor.card.lengths
    lengths = cell.record.lengths
    require(
        lengths == expected,
        f"Model {predictor.name!r} reads windows of {expected[0]} and {expected[1]} bases, but "
        f"cell line {cell.name!r} has {lengths[0]} and {lengths[1]}. Convert it again with "
        "that `enhancer_length` and `promoter_length`, and `replace=True`.",
        code="window_length_mismatch",
    )


def check_stored_inputs(store: Store, predictor: Predictor, cell: CellLine) -> FeatureSet | None:
    """Check that the predictor can score `cell`, and return the feature set that it reads."""
    name = predictor.name
    card = predictor.card
    compatibility.require_stored_model(name, card)
    if card.spec.reads_sequence:
        check_window_lengths_match(predictor, cell)
    require(
        cell.record.has_coordinates or card.spec.input_type != "coordinates",
        f"Model {name!r} requires coordinates, but cell line {cell.name!r} has none.",
        code="missing_coordinates",
    )
    if not card.features:
        return None
    feature_set = get_feature_set(store, cell, card.features)
    record = feature_set.record
    compatibility.check_feature_version(name, card, record.version, cell.name)
    has_ctcf_sites = record.has_ctcf_sites and card.oriented is not False
    compatibility.check_inputs(name, card, record.tracks, has_ctcf_sites, cell.name)
    compatibility.check_optional_inputs(name, card, record.inputs, cell.name)
    compatibility.check_columns(name, card, record.columns, cell.name)
    return feature_set


def load_stored_examples(
    store: Store, predictor: Predictor, cell: CellLine, feature_set: FeatureSet | None
) -> Examples:
    """Load `cell` as the predictor's input. `feature_set` is from `check_stored_inputs`."""
    pairs = read_pairs(cell, sequence=predictor.card.spec.reads_sequence, names=True)
    if not feature_set:
        return Examples(pairs)
    if _has_different_inputs(predictor.card, feature_set.record):
        # The stored values depend on those inputs, so they are recomputed from the model's.
        return predictor.bind(load_stored_sample(store, feature_set.entry)).build_examples(pairs)
    return Examples(pairs, feature_set.read())


def _should_use_stored_sample(
    model: ResolvedModel, cells: Sequence[str], files: "SampleFiles"
) -> bool:
    """Check whether a stored sample applies, because `files` do not define one."""
    card = model.predictor.card
    spec = card.feature_spec
    cell_names = cells or model.cells
    if not spec or not cell_names or not model.store:
        return False
    input_names = files.get_input_names()
    if input_names != {"genome"} or spec.reads_dna:
        return not input_names - {"genome"}
    # A genome alone defines a sample, unless a cell line's tracks are requested or required.
    entry = model.store.find(FEATURES, get_feature_entry_name(cell_names[0], spec.name))
    return bool(entry and entry.record.tracks and (cells or card.required_tracks))


def _load_cell_sample(store: Store, features: str, cell: str, files: "SampleFiles") -> Sample:
    entry = store.find(FEATURES, get_feature_entry_name(cell, features))
    if not entry:
        raise UserError(
            f"Cell line {cell!r} has no {features!r} features to read tracks from. Pass `tracks`.",
            code="missing_features",
        )
    sample = load_stored_sample(store, entry, files.genome)
    assembly = resolve_assembly(
        {"`assembly`": files.assembly, entry.name: sample.reference.assembly}
    )
    return sample.replace_reference(assembly=assembly)


def _read_file_sample(model: ResolvedModel, cells: Sequence[str], files: "SampleFiles") -> Sample:
    card = model.predictor.card
    if card.feature_spec:
        card.feature_spec.check_options(files.get_input_names())
    else:
        used = {"genome"} if card.spec.reads_sequence else set()
        unused = sorted(files.get_input_names() - used)
        require(
            not unused,
            f"Model {model.predictor.name!r} does not use {format_input_names(unused)}.",
            code="unused_option",
        )
    if card.spec.reads_sequence and model.store and model.run and not files.genome:
        cell = model.store.get(CELLS, (cells or model.cells)[0])
        files = inherit_genome(model.store, cell, files)
    name = cells[0] if cells else None
    return read_sample_for_features(card.feature_spec, files, model.store, name=name)


def choose_sample(
    model: ResolvedModel, cells: Sequence[str], files: "SampleFiles"
) -> tuple[Sample, str | None]:
    """Return the sample to score with and, if it is a stored one, its cell line's name."""
    card = model.predictor.card
    if not (model.store and card.features and _should_use_stored_sample(model, cells, files)):
        return _read_file_sample(model, cells, files), None
    cell_names = cells or model.cells
    require(
        len(cell_names) == 1,
        f"Model {model.predictor.name!r} could use the tracks of any of {', '.join(cell_names)}. "
        "Select one with `cells`, or pass `tracks`.",
        code="ambiguous_cell",
    )
    [cell] = cell_names
    if not cells and card.tracks:
        log_warning(
            f"Scoring with the tracks of {cell!r}. For another sample, pass `tracks` or `cells`.",
            code="default_tracks",
        )
    if files.genome and card.feature_spec and not card.feature_spec.reads_dna:
        log_warning(
            f"`genome` is ignored, because the stored sample of {cell!r} is used.",
            code="unused_option",
        )
    return _load_cell_sample(model.store, card.features, cell, files), cell


def _load_explained_inputs(store: Store, run: Run, cell: CellLine) -> tuple[Predictor, Examples]:
    predictor = load_fold_predictor(store, run, "cpu")
    feature_set = check_stored_inputs(store, predictor, cell)
    return predictor, load_stored_examples(store, predictor, cell, feature_set)


def _sum_by_source(
    columns: Sequence[FeatureColumn], contributions: FloatArray
) -> dict[FeatureColumn, FloatArray]:
    """Sum (pairs, columns + 1) `contributions` by track and region. The last is the base value."""
    totals: dict[FeatureColumn, FloatArray] = {}
    for column, values in zip([*columns, _BASE_VALUE], contributions.T):
        group = FeatureColumn(column.source, column.region)
        totals[group] = totals.get(group, 0) + values
    return totals


def _select_explained_rows(
    run: Run, cell: CellLine, fold: IntArray, pair: int | None, seed: int
) -> IndexArray:
    """Select the 1-based row `pair` or, if it is None, a random sample of held-out rows."""
    held_out_rows = np.flatnonzero(np.isin(fold, run.record.folds))
    if pair is None:
        require(
            len(held_out_rows),
            f"Run {run.name!r} holds out no pair of cell line {cell.name!r}.",
            code="no_held_out_pairs",
        )
        return np.random.default_rng(seed).permutation(held_out_rows)[:_MAX_EXPLAINED_PAIRS]
    require(
        1 <= pair <= len(fold),
        f"`pair` must be a row number of {cell.name!r}, from 1 to {len(fold):,}, not {pair}.",
        code="out_of_range",
    )
    require(
        pair - 1 in held_out_rows,
        f"`pair` {pair} is not in a fold that run {run.name!r} holds out.",
        code="no_held_out_pairs",
    )
    return np.array([pair - 1])


def compute_contribution_rows(
    store: Store, run: Run, cell: CellLine, pair: int | None, seed: int
) -> Rows:
    """Compute log-odds contributions by track and region: mean absolute, or signed for `pair`."""
    predictor, examples = _load_explained_inputs(store, run, cell)
    fold = open_split(store, run.record.split, [cell]).folds[cell.name]
    rows = _select_explained_rows(run, cell, fold, pair, seed)
    fold_totals = []
    for member_index, fold_number in enumerate(run.record.folds):
        if len(fold_rows := rows[fold[rows] == fold_number]):
            model = predictor.load_member(member_index)
            values = model.compute_contributions(examples[fold_rows])
            fold_totals.append(_sum_by_source(model.columns, values))
    contributions = {
        group: np.concatenate([totals[group] for totals in fold_totals]) for group in fold_totals[0]
    }
    if pair is None:
        del contributions[_BASE_VALUE]
    magnitudes = {group: float(abs(values).mean()) for group, values in contributions.items()}
    total_magnitude = sum(magnitudes.values()) or 1
    result = []
    for group, magnitude in sorted(magnitudes.items(), key=lambda item: -item[1]):
        row: Row = {
            "run": run.name,
            "cell": cell.name,
            "track": group.source,
            "region": group.region,
        }
        if pair is None:
            row |= {"contribution": magnitude, "share": magnitude / total_magnitude}
        else:
            row["contribution"] = float(contributions[group][0])
        result.append(row)
    return result


def extract_learned_motifs(store: Store, run: Run, cell: CellLine, seed: int) -> list[Motif]:
    """Extract the motifs of the network that holds out the run's first fold."""
    predictor, examples = _load_explained_inputs(store, run, cell)
    return predictor.load_member(0).extract_motifs(examples.pairs, seed)
