"""PairDataset: the store's pairs as a PyTorch dataset."""

from collections.abc import Sequence

import numpy as np

from epitool.errors import require, require_choice
from epitool.evaluation.splits import get_training_mask
from epitool.genome import IndexArray, StringArray
from epitool.ingest.cell_lines import select_labelled_cells
from epitool.models.neural.dataset import OneHotPairs
from epitool.settings import AUGMENTATIONS, check_range, to_tuple
from epitool.store.store import Store, StorePath
from epitool.training.splits import choose_folds, open_split
from epitool.training.training_data import TrainingData, check_augment_mode, check_window_lengths


class PairDataset(OneHotPairs):
    """The training or test pairs of one fold, as a map-style PyTorch dataset.

    An item is `(enhancer, promoter, label)`, all float32. A window is one-hot, of shape
    (4, length) in ACGT order, and N is all zeros. The dataset is in memory and needs the store
    no further, so it works with `DataLoader` workers.

    Parameters
    ----------
    cells : str or sequence of str
        The cell lines. Default: all that have sequence and labels.
    split : str, optional
        "chromosome", "locus", "random" or a stored split. Default: the strictest possible.
    fold : int, optional
        The held-out fold. Default: the first.
    subset : {"train", "test"}
        The pairs that `train` would fit on, or those of the held-out fold.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    augment_mode : {"rotate", "shift", "none"}, optional
        Serve the class-balanced shards of the training pairs, augmented in this way.
    reverse_complement : bool
        Whether the shards include reverse complements.
    seed : int
        The seed of the shards.

    Attributes
    ----------
    labels : ndarray of int8
        Each item's label.
    cells, rows : ndarray
        Each item's cell line, and its 0-based row in that cell line's `export_pairs`.
    """

    cells: StringArray
    rows: IndexArray

    def __init__(
        self,
        cells: Sequence[str] = (),
        split: str | None = None,
        fold: int | None = None,
        subset: str = "train",
        *,
        store: StorePath = None,
        augment_mode: str | None = None,
        reverse_complement: bool = False,
        seed: int = 0,
    ) -> None:
        require_choice("subset", subset, ("train", "test"))
        require_choice("augment_mode", augment_mode or "none", AUGMENTATIONS)
        check_range("seed", seed)
        require(
            str(fold) != "all",
            "A dataset has one held-out fold, so `fold` must be a number.",
            code="invalid_choice",
        )
        require(
            subset == "train" or not augment_mode,
            "`augment_mode` requires subset 'train': test pairs are never augmented.",
            code="conflicting_options",
        )
        require(
            augment_mode or not reverse_complement,
            "`reverse_complement` requires `augment_mode`.",
            code="conflicting_options",
        )
        with Store(store) as opened:
            entries = select_labelled_cells(
                opened, to_tuple(cells), lambda cell: cell.record.has_sequence, "sequence"
            )
            for cell in entries:
                check_augment_mode(cell, augment_mode or "none")
            check_window_lengths(entries)
            data = TrainingData(tuple(entries), open_split(opened, split, entries))
            [fold] = choose_folds(data.split, fold, data.cell_names, all_by_default=False)
            examples = data.load_examples(opened, sequence=True, samples=False)
            assert examples.fold is not None and examples.cell_index is not None
            is_training = get_training_mask(examples.fold, fold)
            rows = np.flatnonzero(is_training if subset == "train" else examples.fold == fold)
            shards = None
            if augment_mode:
                shards = data.load_shard_rows(
                    opened, fold, is_training, augment_mode, reverse_complement, seed
                )
        super().__init__(examples.pairs[rows], shards, augment_mode == "shift")
        rows = rows[shards.pair] if shards else rows
        cell_index = examples.cell_index[rows]
        self.cells = np.array(data.cell_names, object)[cell_index]
        self.rows = rows - np.searchsorted(examples.cell_index, cell_index)
