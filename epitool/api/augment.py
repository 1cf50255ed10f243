"""augment: class-balanced shards from a split's training folds."""

import math
from collections.abc import Sequence

from epitool.errors import require_choice
from epitool.formats.rows import AugmentRow, RowList
from epitool.models.augmentation import SHARD_SIZE
from epitool.settings import AUGMENTATIONS, check_range, to_tuple
from epitool.store.records import CELLS
from epitool.store.store import Store, StorePath
from epitool.training.splits import choose_folds, open_split
from epitool.training.training_data import check_augment_mode, ensure_shards


def augment(
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    split: str | None = None,
    fold: int | str | None = None,
    mode: str = "rotate",
    reverse_complement: bool = False,
    seed: int = 0,
) -> RowList[AugmentRow]:
    """Build class-balanced shards of the training pairs, for a network's augmentation epochs.

    Parameters
    ----------
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        The cell lines. Default: all.
    split : str, optional
        The split. Default: the strictest that the data allow.
    fold : int or "all", optional
        The held-out fold, whose pairs are excluded. Default: the first that has pairs.
    mode : {"rotate", "shift", "none"}
        How the windows of repeated pairs vary: by a circular shift, by a shift into the flanking
        sequence, or not at all.
    reverse_complement : bool
        Whether to include reverse complements.
    seed : int
        The random seed.

    Returns
    -------
    list of dict
        The numbers of records, positives and shards, a row per cell line and fold.
    """
    require_choice("mode", mode, AUGMENTATIONS)
    check_range("seed", seed)
    rows = RowList[AugmentRow]()
    with Store(store) as opened:
        selected = opened.select(CELLS, to_tuple(cells))
        for cell in selected:
            check_augment_mode(cell, mode)
        opened_split = open_split(opened, split, selected)
        for cell in selected:
            for number in choose_folds(opened_split, fold, [cell.name], all_by_default=False):
                entry = ensure_shards(
                    opened, cell, opened_split, number, mode, reverse_complement, seed
                )
                record_count = entry.record.record_count
                row = AugmentRow(
                    name=entry.name,
                    cell=cell.name,
                    fold=number,
                    records=record_count,
                    positives=record_count // 2,
                    shards=math.ceil(record_count / SHARD_SIZE),
                )
                rows.append(row)
    return rows
