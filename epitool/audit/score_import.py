"""Converting a joined table of external predictions to held-out scores.

This aggregates each pair's rows, selects the pairs to evaluate, fills in missing scores, and checks
the file's fold columns for leakage, whichever split it is imported with.
"""

from dataclasses import dataclass, replace

import numpy as np

from epitool.audit.footprints import Footprints, InputRegions, is_negligible
from epitool.audit.join_checks import check_filled_pairs, check_repeated_rows
from epitool.errors import require
from epitool.evaluation.splits import TRAINING, UNUSED, get_training_mask
from epitool.formats import predictions
from epitool.formats.fold_columns import find_fold_columns, find_training_masks, parse_folds
from epitool.formats.tables.table import TextTable
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.ingest.joins import TableJoin
from epitool.runtime.progress import log_info, log_warning
from epitool.store.records import DeclaredFolds
from epitool.store.runs import HeldOutScores
from epitool.training.splits import assign_unlisted_pairs

_DECLARED_FOLD_REGIONS = InputRegions((*ANCHOR_NAMES, "window", "span"))


@dataclass(frozen=True)
class ScoreOptions:
    """How to interpret a score column. `fill` and `threshold` are in the column's units."""

    aggregate: str | None = None
    fill: float | None = None
    lower_is_better: bool = False
    threshold: float | None = None

    @property
    def sign(self) -> int:
        """The factor that converts the column's values to scores where higher is better."""
        return -1 if self.lower_is_better else 1


def _choose_fill_value(score: FloatArray, options: ScoreOptions) -> float:
    """Choose the score of a pair without a prediction: `options.fill`, or the lowest rank."""
    if options.fill is not None and np.isfinite(options.fill):
        return options.sign * options.fill
    minimum = float(np.nanmin(score))
    maximum = float(np.nanmax(score))
    if minimum >= 0 and options.fill is None and not options.lower_is_better:
        return 0.0
    return minimum - max(abs(minimum), maximum - minimum, 1.0)


def _aggregate_scores(join: TableJoin, options: ScoreOptions) -> tuple[FloatArray, str]:
    """Return each pair's score (higher is better, NaN if missing) and the aggregation method."""
    column = join.get_column_name("score")
    values = join.table.parse_floats("score")
    join.table.reject_rows(np.isinf(values), "score", "but a score must be finite or empty")
    if not options.aggregate:
        check_repeated_rows(join, values)
    is_additive = join.is_overlap_join and predictions.is_additive_score(column)
    method = options.aggregate or ("sum" if is_additive else "mean")
    if method == "sum" and join.is_overlap_join:
        element_hashes = join.table.parse_intervals("enhancer_").compute_hashes()
        score = join.matches.sum_distinct(values, element_hashes)
    else:
        score = join.matches.aggregate(values, method)
    require(
        not np.isnan(score).all(),
        f"Column {column!r} of {join.table.display_name} has no score for any pair of cell line "
        f"{join.cell.name!r}. Select another with `score_column`.",
        code="no_scores",
    )
    return options.sign * score, method


def mark_training_pairs(join: TableJoin, fold: IntArray | None) -> IntArray | None:
    """Return `fold` with TRAINING for the pairs that the file's columns mark as training data."""
    masks = find_training_masks(join.table)
    if not masks:
        return fold
    is_training_row = np.any(list(masks.values()), axis=0)
    is_training = join.matches.aggregate(is_training_row.astype(float), "max") == 1
    if not is_training.any():
        return fold
    if fold is None or (fold[is_training] != TRAINING).any():
        log_info(
            f"Excluding {is_training.sum():,} pairs of cell line {join.cell.name!r} that are "
            f"marked as training data in {' and '.join(map(repr, masks))}."
        )
    if fold is not None:
        return np.where(is_training, TRAINING, fold).astype(np.int16)
    fold = np.select([is_training, join.matches.is_matched], [TRAINING, 0], UNUSED).astype(np.int16)
    return assign_unlisted_pairs(join, fold) if (fold == 0).any() else fold


def has_no_held_out_pairs(join: TableJoin, fold: IntArray | None) -> bool:
    return fold is not None and not (fold[join.matches.is_matched] >= 0).any()


def _select_evaluated_pairs(
    join: TableJoin, fold: IntArray | None, has_score: BoolArray
) -> BoolArray:
    """Mask whole folds or chromosomes, so that a method cannot select the pairs it is tested on."""
    if fold is not None:
        return np.isin(fold, np.unique(fold[has_score & (fold >= 0)]))
    if join.is_link_list or not join.pairs.has_coordinates:
        return np.ones(len(has_score), bool)
    enhancers = join.pairs.enhancer.pair_intervals
    return enhancers.is_on_chromosomes(enhancers[has_score].get_used_contigs())


def _log_join_summary(
    join: TableJoin, method: str, scored_count: int, fill_summary: str, excluded_count: int
) -> None:
    matches = join.matches
    if join.is_overlap_join:
        duplicates = f"{(matches.rows_per_pair > 1).sum():,} pairs with several predictions"
    else:
        duplicates = f"{matches.count_duplicate_rows():,} duplicate rows"
    counts = [
        f"{scored_count:,} pairs scored",
        fill_summary,
        f"{excluded_count:,} missing (excluded)" if excluded_count else "",
        f"{duplicates} (aggregated by {method})",
        f"{join.row_count - matches.count_matched_rows():,} unmatched rows",
    ]
    message = (
        f"{join.table.display_name}: read as {join.table.schema.description}, with scores in "
        f"column {join.get_column_name('score')!r}. Joined "
        f"{'by gene and overlap' if join.is_overlap_join else 'exactly'} to cell line "
        f"{join.cell.name!r}: {', '.join(filter(None, counts))}."
    )
    if join.is_link_list or not (fill_summary or excluded_count):
        log_info(message, code="join_summary")
    else:
        log_warning(message, code="unscored_pairs")


def build_held_out_scores(
    join: TableJoin, fold: IntArray | None, options: ScoreOptions
) -> HeldOutScores:
    """Build a score per pair. Missing ones rank last: excluding them would hide false negatives."""
    score, method = _aggregate_scores(join, options)
    has_score = ~np.isnan(score)
    is_evaluated = _select_evaluated_pairs(join, fold, has_score)
    require(
        is_evaluated.any(),
        f"{join.table.display_name} scores no held-out pair of cell line {join.cell.name!r}.",
        code="no_held_out_pairs",
    )
    is_missing = is_evaluated & ~has_score
    if options.fill is None:
        check_filled_pairs(join, is_evaluated, is_missing)
    can_exclude = (
        options.fill is None and not join.is_link_list and is_negligible(is_missing, join.pairs)
    )
    fill_summary = ""
    if is_missing.any() and not can_exclude:
        fill_value = _choose_fill_value(score, options)
        score[is_missing] = fill_value
        column_value = options.sign * fill_value
        action = f"set to {column_value:g}" if column_value in (0, options.fill) else "ranked last"
        fill_summary = f"{is_missing.sum():,} missing ({action})"
    score[~is_evaluated] = np.nan
    is_excluded = np.isnan(score) if fold is None else np.isnan(score) & (fold != TRAINING)
    scored_count = int((is_evaluated & has_score).sum())
    _log_join_summary(join, method, scored_count, fill_summary, int(is_excluded.sum()))
    if fill_summary and not join.is_link_list and fold is None:
        log_info(
            "If the file has only test rows, add a column 'split' with the value 'test', "
            'and use `fold_column="split"`.'
        )
    threshold = np.nan if options.threshold is None else options.sign * options.threshold
    # A link list omits negatives by design, but a pair without a row has no fold in a fold column.
    is_complete = (join.is_link_list and "fold" not in join.table) or join.matches.is_matched.all()
    is_listed = None if is_complete else join.matches.is_matched
    return HeldOutScores(fold, score, np.full(len(score), threshold), is_listed=is_listed)


def attach_weights(held_out: HeldOutScores, join: TableJoin) -> HeldOutScores:
    """Return `held_out` with the weights in the joined table's field "weight"."""
    table = join.table
    column = join.get_column_name("weight")
    is_evaluated = ~np.isnan(held_out.score)
    values = table.parse_floats("weight")
    table.reject_rows((values < 0) | np.isinf(values), "weight", "but a weight must be 0 or more")
    weight = join.matches.aggregate(values, "mean")
    missing_count = np.isnan(weight[is_evaluated]).sum()
    require(
        not missing_count,
        f"Column {column!r} of {table.display_name} has no weight for {missing_count:,} pairs of "
        f"cell line {join.cell.name!r}. Pass a table with a weight for every pair as `weights`.",
        code="missing_weights",
    )
    require(
        weight[is_evaluated].any(),
        f"Every weight in column {column!r} of {table.display_name} is 0.",
        code="zero_weights",
    )
    return replace(held_out, weight=np.nan_to_num(weight))


def _parse_pairs(table: TextTable) -> Pairs:
    """Parse the rows as pairs. A row without promoter coordinates uses its enhancer's."""
    enhancers = table.parse_intervals("enhancer_")
    promoters = predictions.parse_promoters(table)
    if promoters is None:
        return Pairs.from_intervals(enhancers, enhancers)
    start = np.where(promoters.start < 0, enhancers.start, promoters.start)
    end = np.where(promoters.start < 0, enhancers.end, promoters.end)
    return Pairs.from_intervals(enhancers, replace(promoters, start=start, end=end))


def _compute_name_overlaps(
    pairs: Pairs, table: TextTable, fold_masks: list[tuple[BoolArray, BoolArray]]
) -> dict[str, float]:
    """Compute the fractions of held-out pairs whose element names occur in training rows."""
    fractions = {}
    for anchor in ANCHOR_NAMES:
        field = f"{anchor}_name"
        if field in table and field in pairs.names:
            pair_names = pairs.get_text_column(field)
            row_names = table.parse_strings(field)
            is_shared: list[bool] = []
            for held_out, training in fold_masks:
                training_names = set(row_names[training])
                is_shared += [name in training_names for name in pair_names[held_out]]
            fractions[anchor] = float(np.mean(is_shared))
    return fractions


def _compute_declared_overlaps(
    pairs: Pairs, table: TextTable, pair_fold: IntArray, row_fold: IntArray
) -> dict[str, float]:
    """Compute the fractions of held-out pairs that overlap rows or pairs outside their fold."""
    folds = np.unique(pair_fold[pair_fold >= 0]).tolist()
    if not folds:
        return {}
    row_masks = [(pair_fold == fold, get_training_mask(row_fold, fold)) for fold in folds]
    if not pairs.has_coordinates:
        return _compute_name_overlaps(pairs, table, row_masks)
    if "enhancer_start" in table:
        no_pairs = np.zeros(len(pairs), bool)
        footprints = Footprints([pairs, _parse_pairs(table)], _DECLARED_FOLD_REGIONS)
        return footprints.compute_overlap_fractions(
            [(held_out, [no_pairs, training]) for held_out, training in row_masks]
        )
    pair_masks = [(pair_fold == fold, [get_training_mask(pair_fold, fold)]) for fold in folds]
    fractions = Footprints([pairs], _DECLARED_FOLD_REGIONS).compute_overlap_fractions(pair_masks)
    name_fractions = _compute_name_overlaps(pairs, table, row_masks)
    return {kind: max(value, name_fractions.get(kind, 0)) for kind, value in fractions.items()}


def _check_fold_column(
    join: TableJoin, table: TextTable, column_index: int, is_evaluated: BoolArray
) -> DeclaredFolds | None:
    row_fold = parse_folds(table, column_index, TRAINING, UNUSED)
    if row_fold is None:
        return None
    pair_fold: FloatArray
    if row_fold.max() <= 0:
        # With a single fold, every evaluated pair is in it, even if the file has no row for it.
        pair_fold = np.zeros(len(is_evaluated))
    else:
        joined_fold = row_fold[np.searchsorted(table.line_numbers, join.table.line_numbers)]
        pair_fold = join.matches.aggregate(joined_fold.astype(float), "min")
    pair_fold = np.where(is_evaluated, np.nan_to_num(pair_fold, nan=UNUSED), UNUSED)
    is_training = row_fold == TRAINING
    # The numbered folds of another cell line may belong to another model.
    row_fold = np.where(is_training | join.get_cell_mask(table), row_fold, UNUSED)
    fractions = _compute_declared_overlaps(join.pairs, table, pair_fold.astype(np.int16), row_fold)
    column = table.header[column_index]
    return DeclaredFolds(join.cell.name, column, int(is_training.sum()), fractions)


def check_declared_folds(join: TableJoin, is_evaluated: BoolArray) -> list[DeclaredFolds]:
    """Check each fold or train/test column for leakage, including rows that match no pair."""
    table = join.fold_table
    if table is None:
        return []
    return [
        declared
        for column_index in find_fold_columns(table)
        if (declared := _check_fold_column(join, table, column_index, is_evaluated))
    ]
