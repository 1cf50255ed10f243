"""load_features: a stored feature set with its labels and folds, for scikit-learn."""

from collections.abc import Sequence

import numpy as np

from epitool.evaluation.splits import get_training_mask
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.ingest.cell_lines import select_labelled_cells
from epitool.settings import to_tuple
from epitool.store.feature_sets import get_feature_set, has_feature_set
from epitool.store.store import Store, StorePath
from epitool.training.splits import choose_folds, open_split
from epitool.training.training_data import TrainingData, require_numeric_features


def load_features(
    feature_set: str,
    cells: Sequence[str] = (),
    split: str | None = None,
    *,
    store: StorePath = None,
) -> tuple[FloatArray, IntArray, list[tuple[IndexArray, IndexArray]]]:
    """Load a feature matrix, its labels, and the folds that `train` would use.

    Parameters
    ----------
    feature_set : str
        A computed feature set, such as "epw" or "context", or "imported".
    cells : str or sequence of str
        The cell lines, whose rows are concatenated. Default: all that have the set and labels.
    split : str, optional
        "chromosome", "locus", "random" or a stored split. Default: the strictest possible.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".

    Returns
    -------
    X : ndarray of float32, (pairs, columns)
        The rows and feature columns of `export_features`. An absent value is NaN.
    y : ndarray of int8, (pairs,)
    cv : list of (ndarray, ndarray)
        Each fold's training and test rows, as scikit-learn's `cv` parameters take them.
    """
    with Store(store) as opened:
        entries = select_labelled_cells(
            opened,
            to_tuple(cells),
            lambda cell: has_feature_set(opened, cell, feature_set),
            f"{feature_set} features",
        )
        sets = tuple(get_feature_set(opened, cell, feature_set) for cell in entries)
        require_numeric_features(sets)
        data = TrainingData(tuple(entries), open_split(opened, split, entries), sets)
        examples = data.load_examples(opened, sequence=False, samples=False)
        fold = examples.fold
        assert fold is not None
        folds: list[tuple[IndexArray, IndexArray]] = [
            (np.flatnonzero(get_training_mask(fold, number)), np.flatnonzero(fold == number))
            for number in choose_folds(data.split, "all", data.cell_names, all_by_default=True)
        ]
    return examples.pair_features.values, examples.pairs.labels, folds
