"""predict: score a table of pairs, or a stored cell line, with a run or a model file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epitool.errors import UserError, require, require_choice
from epitool.features.base import Features
from epitool.formats import pair_tables
from epitool.formats.alleles import read_alleles
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.links import LinkMetadata, ScoredLinks, build_link_table
from epitool.formats.pair_tables import parse_features
from epitool.formats.rows import create_untyped_field, wrap_table_stream
from epitool.formats.tables.known_schemas import COORDINATE_FIELDS
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.formats.tables.table import TextTable
from epitool.genome import StringArray
from epitool.genome.pairs import Pairs
from epitool.ingest.cell_lines import (
    build_negative_rate_column,
    build_pair_columns,
    select_comparable_cells,
)
from epitool.models.user_model import ModelArgument
from epitool.predictor.allele_effects import AlleleScorer, AlleleScores
from epitool.predictor.card import check_assembly
from epitool.predictor.predictor import BoundPredictor, PairScores, Predictor
from epitool.registry import IMPORTED
from epitool.runtime import parallel
from epitool.runtime.progress import Progress, log_info, log_warning
from epitool.sample.inputs import open_sample_files
from epitool.sample.validation.pairs import PairValidator
from epitool.settings import LINK_STYLES, check_device, to_tuple
from epitool.store.store import StorePath
from epitool.training.held_out_scores import log_model_skill
from epitool.training.predictors import (
    ResolvedModel,
    check_stored_inputs,
    choose_sample,
    load_stored_examples,
    open_model,
    use_fp32_networks,
)

_BATCH_ROWS = 100_000
_FEATURE_BATCH_ROWS = 40_000


class _ScoreSummary:
    """Tracks the progress of scoring, and logs a summary after the last batch."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._progress = Progress("Scoring", None, "pairs")
        self._unscored_count = 0
        self._threshold_sum = 0.0
        self._threshold_count = 0

    def add_scores(self, scores: PairScores) -> None:
        thresholds = scores.threshold[~np.isnan(scores.threshold)]
        self._threshold_sum += float(thresholds.sum())
        self._threshold_count += len(thresholds)
        self._unscored_count += int(np.isnan(scores.score).sum())
        self._progress.advance(len(scores.score))

    def log_summary(self) -> None:
        name = self._predictor.name
        log_info(f"A score is {self._predictor.card.score_description}.", code="score_description")
        if self._threshold_count:
            threshold = self._threshold_sum / self._threshold_count
            log_info(f"Model {name!r} uses threshold {threshold:.4g}.", code="model_threshold")
        if self._unscored_count:
            log_warning(
                f"{self._unscored_count:,} of {self._progress.completed:,} pairs have the score "
                f"NA: an input that model {name!r} requires does not cover their chromosomes.",
                code="unscored_pairs",
            )


def _build_score_columns(scores: PairScores) -> dict[str, Any]:
    return {"score": scores.score, "held_out": scores.held_out.astype(np.int8)}


def _build_styled_table(
    style: str, pairs: Pairs, scores: PairScores, metadata: LinkMetadata
) -> pa.Table:
    links = ScoredLinks.from_pairs(pairs, scores.score, held_out=scores.held_out.astype(np.int8))
    return build_link_table(style, links, metadata)


def _append_columns(table: TextTable, scores: dict[str, Any]) -> pa.Table:
    """Append the score columns to the input's. Starts and ends are int64, and the rest is text."""
    score_columns = {name: pa.array(values) for name, values in scores.items()}
    columns = dict(table.columns)
    typed_indices = set()
    for field in (*COORDINATE_FIELDS, *pair_tables.NAME_FIELDS, "cell"):
        if field in table:
            typed_indices.add(table.fields[field])
            if field.endswith(("_start", "_end")):
                columns[table.fields[field]] = pa.array(table.parse_integers(field))
    fields = []
    for index, column in columns.items():
        name = table.header[index]
        name = f"input_{name}" if name.lower() in score_columns else name
        is_typed = index in typed_indices
        fields.append(pa.field(name, column.type) if is_typed else create_untyped_field(name))
    fields += [pa.field(name, column.type) for name, column in score_columns.items()]
    return pa.table([*columns.values(), *score_columns.values()], schema=pa.schema(fields))


def _reject_other_cells(table: TextTable, cell: str) -> None:
    if "cell" in table:
        names, codes = table.factorize("cell")
        is_other = np.array([name.casefold() not in ("", cell.casefold()) for name in names], bool)
        problem = f"but the tracks are those of {cell}. Pass `cells` or `tracks` for that cell line"
        table.reject_rows(is_other[codes], "cell", problem)


def _parse_imported_features(table: TextTable, predictor: Predictor) -> Features | None:
    card = predictor.card
    if card.features != IMPORTED:
        return None
    names = [column.name for column in card.columns]
    return Features(card.columns, parse_features(table, names)[2])


def _iter_validated_blocks(path: FilePath, validator: PairValidator) -> Iterator[TextTable]:
    """Yield a file's blocks after validating all of them, and a pipe's one block behind."""
    is_file = str(path) != "-" and Path(path).is_file()
    pending_blocks: list[TextTable] = []
    block_count = 0
    for block in pair_tables.stream_pair_table(path):
        validator.add_pairs(Pairs.from_intervals(*pair_tables.parse_anchors(block)))
        if not is_file:
            yield from pending_blocks
        pending_blocks = [block]
        block_count += 1
    validator.finish()
    if is_file and block_count > 1:
        yield from pair_tables.stream_pair_table(path)
    else:
        yield from pending_blocks


def _score_table(
    path: FilePath,
    bound_predictor: BoundPredictor,
    validator: PairValidator,
    style: str,
    cell: str | None,
    tracks_cell: str | None,
) -> Iterator[pa.Table]:
    """Score a file's pairs. `tracks_cell` is the stored cell line that supplies the tracks."""
    predictor = bound_predictor.predictor
    card = predictor.card
    summary = _ScoreSummary(predictor)
    for block in _iter_validated_blocks(path, validator):
        if tracks_cell and card.tracks:
            _reject_other_cells(block, tracks_cell)
        batch_rows = _FEATURE_BATCH_ROWS if card.features else _BATCH_ROWS
        for batch in parallel.split_range(len(block), batch_rows) or [slice(0, 0)]:
            table = block[batch]
            name_fields = [field for field in pair_tables.NAME_FIELDS if field in table]
            pairs = replace(
                Pairs.from_intervals(*pair_tables.parse_anchors(table), None, card.lengths),
                names={field: table.parse_strings(field) for field in name_fields},
            )
            scores = bound_predictor(pairs, _parse_imported_features(table, predictor))
            summary.add_scores(scores)
            if style == "tsv":
                yield _append_columns(table, _build_score_columns(scores))
            else:
                row_cells = table.parse_strings("cell") if "cell" in table else None
                metadata = LinkMetadata(
                    predictor.name,
                    cell or row_cells,
                    validator.assembly,
                    model_digest=predictor.card.digest,
                )
                yield _build_styled_table(style, pairs, scores, metadata)
    summary.log_summary()


def _build_allele_columns(scores: AlleleScores, names: StringArray) -> dict[str, Any]:
    return _build_score_columns(scores.reference) | {
        "variant": pa.array(names[scores.allele_rows], pa.string()),
        "ref_score": scores.reference.score,
        "alt_score": scores.alt_score,
        "delta": scores.alt_score - scores.reference.score,
    }


def _score_alleles(
    path: FilePath, bound_predictor: BoundPredictor, validator: PairValidator, variants: FilePath
) -> Iterator[pa.Table]:
    predictor = bound_predictor.predictor
    genome = bound_predictor.sample.reference.genome
    assert genome is not None
    scorer = AlleleScorer(predictor, genome, read_alleles(variants))
    for block in _iter_validated_blocks(path, validator):
        pairs = Pairs.from_intervals(
            *pair_tables.parse_anchors(block), None, predictor.card.lengths
        )
        for scores in scorer.iter_scores(pairs):
            columns = _build_allele_columns(scores, scorer.alleles.name)
            yield _append_columns(block.take(scores.pair_rows), columns)
    scorer.log_summary()


def _score_stored_cells(
    model: ResolvedModel, names: Sequence[str], style: str
) -> Iterator[pa.Table]:
    predictor = model.predictor
    store = model.store
    names = names or model.cells
    if not store or not names:
        raise UserError(
            "There are no pairs to score. Pass `pairs` (a table, or - for standard input), or a "
            "stored cell line as `cells`.",
            code="missing_input",
        )
    cells = select_comparable_cells(store, names)
    for cell in cells:
        check_assembly(predictor.name, predictor.card, cell.record.assembly, cell.name)
    feature_sets = [check_stored_inputs(store, predictor, cell) for cell in cells]
    rates = [cell.record.negative_rate for cell in cells]
    summary = _ScoreSummary(predictor)
    for cell, feature_set in zip(cells, feature_sets):
        examples = load_stored_examples(store, predictor, cell, feature_set)
        for batch in parallel.split_range(len(examples), _BATCH_ROWS):
            scores = predictor.score(examples[batch])
            summary.add_scores(scores)
            if style == "tsv":
                rows = np.arange(batch.start, batch.stop)
                yield pa.table(
                    build_pair_columns(cell.name, examples.pairs, rows)
                    | _build_score_columns(scores)
                    | build_negative_rate_column(cell.record.negative_rate, len(rows), rates)
                )
            else:
                metadata = LinkMetadata(
                    predictor.name,
                    cell.name,
                    cell.record.assembly,
                    model_digest=predictor.card.digest,
                )
                yield _build_styled_table(style, examples.pairs[batch], scores, metadata)
    summary.log_summary()


@wrap_table_stream
def predict(
    run: FilePath,
    pairs: TableInput | None = None,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    style: str = "tsv",
    device: str = "auto",
    variants: TableInput | None = None,
    model: ModelArgument | None = None,
    **inputs: Any,
) -> Iterator[pa.Table]:
    """Score pairs, each with the model that held out its chromosome.

    Parameters
    ----------
    run : str or path
        A run, a shipped model or a model file. Only a run and stored pairs require a store.
    pairs : path or table, optional
        A pair table, or "-" for standard input. Default: the stored pairs.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell lines whose pairs to score or, with `pairs`, the one whose tracks to use.
    style : {"tsv", "bedpe", "interact", "e2g", "igvf"}
        The output format.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
        The device for networks.
    variants : path or table, optional
        For a network: a VCF, or a table with chrom, pos, ref and alt. The result then has a row per
        pair and allele in either of its windows.
    model : callable or str, optional
        For a run of your own module: its factory, as passed to `train`.
    **inputs
        The sample to score `pairs` with, as for `compute_features`: `tracks`, `ctcf_sites`,
        `motifs`, `genome`, `genes`, `gene_classes` and `assembly`.

    Returns
    -------
    TableStream
        For "tsv", the pairs' own columns, then "score" and "held_out". `variants` adds
        "variant", "ref_score", "alt_score" and their difference, "delta".
    """
    pairs = to_table_path(pairs, "pairs")
    require_choice("style", style, LINK_STYLES)
    check_device(device)
    cells = to_tuple(cells)
    variants = to_table_path(variants, "variants")
    require(
        not variants or (pairs and style == "tsv"),
        '`variants` requires `pairs` and `style="tsv"`.',
        code="conflicting_options",
    )
    with (
        open_model(run, store, device, user_model=model) as resolved,
        open_sample_files(**inputs) as files,
    ):
        if variants:
            use_fp32_networks(resolved.predictor, "`variants`")
        if not pairs:
            require(
                not files.get_input_names() and not files.assembly,
                "`tracks`, `genome` and the other sample inputs require `pairs` (a table, or - for "
                "standard input).",
                code="unused_option",
            )
            yield from _score_stored_cells(resolved, cells, style)
            return
        sample, tracks_cell = choose_sample(resolved, cells, files)
        bound_predictor = resolved.predictor.bind(sample)
        validator = PairValidator(bound_predictor.sample, get_display_name(pairs), files.assembly)
        if variants:
            log_model_skill(resolved)
            yield from _score_alleles(pairs, bound_predictor, validator, variants)
            return
        cell = cells[0] if cells else None
        yield from _score_table(pairs, bound_predictor, validator, style, cell, tracks_cell)
