"""The context model's ensemble, in which each member has a perceptron and a subset of the trees.

A loop is symmetric in its anchors, so every pair is scored in two views: as given, and with its
anchors swapped. Two constant flag columns follow the features and are swapped too, which identifies
the view to the model. A view is therefore a column permutation, and needs no copy of the values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from epitool.features.base import FeatureColumn
from epitool.features.context import get_anchor_swap_indices
from epitool.features.forest import Forest
from epitool.genome import FloatArray, IndexArray
from epitool.models.base import load_arrays, save_arrays
from epitool.models.context.perceptron import Perceptrons
from epitool.runtime import parallel

VIEW_FLAGS = (0, 1)
CHUNK_ROWS = 1536  # a chunk of flagged rows fits in the CPU cache


def make_views(columns: Sequence[FeatureColumn]) -> IndexArray:
    """Return each view's permutation of the flagged columns, as (2, len(columns) + 2)."""
    count = len(columns)
    return np.array([range(count + 2), [*get_anchor_swap_indices(columns), count + 1, count]])


def get_perceptron_views(views: IndexArray) -> IndexArray:
    """Drop the second flag, which is redundant and for which a perceptron has no weights."""
    return views[:, :-1]


def append_view_flags(values: FloatArray, rows: IndexArray | None = None) -> FloatArray:
    """Return `values`, or its `rows`, as float32 with the flag columns appended."""
    row_count = len(values if rows is None else rows)
    flagged = np.empty((row_count, values.shape[1] + len(VIEW_FLAGS)), np.float32)
    for chunk in parallel.split_range(row_count, CHUNK_ROWS):  # avoids a full temporary copy
        flagged[chunk, : -len(VIEW_FLAGS)] = values[chunk if rows is None else rows[chunk]]
    flagged[:, -len(VIEW_FLAGS) :] = VIEW_FLAGS
    return flagged


def swap_anchors(flagged: FloatArray, rows: IndexArray, views: IndexArray) -> None:
    """Toggle the view of `rows` in place."""
    for chunk in parallel.split_range(len(rows), CHUNK_ROWS):
        flagged[rows[chunk]] = flagged[rows[chunk]].take(views[1], axis=1)


def _build_mean_forest(tree_texts: Sequence[str], views: IndexArray) -> Forest:
    forests = [Forest.from_text(text, views.shape[1]) for text in tree_texts]
    return Forest.from_mean([forest.remap_columns(view) for forest in forests for view in views])


@dataclass(frozen=True)
class ContextEnsemble:
    tree_texts: Sequence[str]  # each member's LightGBM model string
    perceptrons: Perceptrons
    views: IndexArray
    forest: Forest  # the mean over all members and both views

    @classmethod
    def from_members(
        cls, tree_texts: Sequence[str], perceptrons: Perceptrons, views: IndexArray
    ) -> Self:
        return cls(tree_texts, perceptrons, views, _build_mean_forest(tree_texts, views))

    @classmethod
    def load(cls, directory: Path, views: IndexArray, square_root: bool) -> Self:
        tree_texts = [path.read_text() for path in sorted(directory.glob("trees*.txt"))]
        arrays = load_arrays(directory)
        perceptrons = Perceptrons.from_arrays(arrays, get_perceptron_views(views), square_root)
        return cls.from_members(tree_texts, perceptrons, views)

    def save(self, directory: Path) -> None:
        for member, text in enumerate(self.tree_texts):
            (directory / f"trees-{member}.txt").write_text(text)
        save_arrays(directory, self.perceptrons.to_arrays())

    def predict_margins(self, values: FloatArray) -> FloatArray:
        """Return the mean of the trees' and the perceptrons' log-odds, for unflagged `values`."""

        def predict_rows(rows: slice) -> FloatArray:
            flagged = append_view_flags(values[rows])
            perceptron_margins = self.perceptrons.predict_margins(flagged).mean(axis=1)
            return (self.forest.predict_margins(flagged) + perceptron_margins) / 2

        chunks = parallel.split_range(len(values), CHUNK_ROWS)
        return np.concatenate([np.empty(0), *parallel.map_parallel_blas(predict_rows, chunks)])

    def predict_member_margins(self, member: int, flagged: FloatArray) -> FloatArray:
        forest = _build_mean_forest([self.tree_texts[member]], self.views)
        perceptron_margins = self.perceptrons.predict_margins(flagged)[:, member]
        return (forest.predict_margins(flagged) + perceptron_margins) / 2

    def compute_contributions(self, values: FloatArray) -> FloatArray:
        """Return (pairs, columns + 1) terms of the margins. The last column is the base value."""
        column_count = values.shape[1]
        base_margin = self.forest.base_margin + self.perceptrons.base_margin
        contributions = np.empty((len(values), column_count + 1))
        for rows in parallel.split_range(len(values), CHUNK_ROWS):
            flagged = append_view_flags(values[rows])
            sums = self.forest.compute_contributions(flagged)
            sums = sums + self.perceptrons.compute_contributions(flagged)
            contributions[rows, :-1] = sums[:, :column_count] / 2
            contributions[rows, -1] = (base_margin + sums[:, column_count:].sum(axis=1)) / 2
        return contributions
