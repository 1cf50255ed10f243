"""The results of the API: lists of rows with their columns' types, and streams of Arrow tables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

# A row whose columns depend on the data, such as a matrix's, or one that is under construction.
Row = dict[str, Any]
Rows = list[Row]

# The columns of `evaluate(matrix=True)` that are not cell lines.
MATRIX_KEY_COLUMNS = ("run", "train", "metric", "pretrained_on")

_UNTYPED_METADATA = {b"epitool.untyped": b"1"}
# Digits with a leading zero, or too many for the type, are an identifier and remain text.
_NUMBER_PATTERNS = {
    "int64": r"^-?(0|[1-9]\d{0,17})$",
    "float64": r"^[-+]?(((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[iI]nf)$",
}


class RowList[RowType](list[RowType]):
    """A list with a dict per row of a command's output."""

    @classmethod
    def from_dicts(cls, rows: Iterable[Mapping[str, Any]]) -> Self:
        """Create the list from dicts whose keys are computed, and so escape the type checker."""
        return cls(cast(Iterable[RowType], rows))

    def to_pandas(self) -> "pd.DataFrame":
        """Convert to a DataFrame, with a missing value where a row lacks a column."""
        import pandas as pd

        return pd.DataFrame(self)


def create_untyped_field(name: str) -> "pa.Field":
    """Create the field of a user's text column, whose type is known only once all rows are read."""
    import pyarrow as pa

    return pa.field(name, pa.string(), metadata=_UNTYPED_METADATA)


def _infer_numbers(texts: "pa.ChunkedArray") -> "pa.ChunkedArray":
    """Cast to a numeric type, if that suits every value that is not missing."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from epitool.formats.tables.table import MISSING_VALUES

    values = pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING_VALUES)), None, texts)
    for data_type, pattern in _NUMBER_PATTERNS.items():
        if pc.all(pc.match_substring_regex(values, pattern)).as_py():
            return values.cast(data_type)
    return texts


class TableStream(Iterator["pa.Table"]):
    """An iterator of Arrow tables with one schema, which are computed as they are read.

    It can be read once. It yields at least one table, so an empty result has its schema too.
    """

    def __init__(self, tables: Iterator["pa.Table"]) -> None:
        self._tables = tables
        # Computing the first table validates the arguments at the call, and gives the schema.
        self._first_table: pa.Table | None = next(tables)
        self._schema = self._first_table.schema

    def __next__(self) -> "pa.Table":
        if self._first_table is None:
            return next(self._tables)
        table = self._first_table
        self._first_table = None
        return table

    def close(self) -> None:
        """Discard the unread tables, and release the files and store entries that they need."""
        if close_generator := getattr(self._tables, "close", None):
            close_generator()
        self._first_table = None
        self._tables = iter(())

    def to_arrow(self) -> "pa.Table":
        """Concatenate the unread tables. A user's column that has only numbers becomes numeric."""
        import pyarrow as pa

        table = pa.concat_tables(list(self) or [self._schema.empty_table()])
        for index, field in enumerate(self._schema):
            if field.metadata == _UNTYPED_METADATA:
                table = table.set_column(index, field.name, _infer_numbers(table.column(index)))
        return table

    def to_pandas(self) -> "pd.DataFrame":
        """Concatenate the unread tables as a DataFrame."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export the unread tables through the Arrow PyCapsule interface."""
        import pyarrow as pa

        if any(field.metadata == _UNTYPED_METADATA for field in self._schema):
            return self.to_arrow().__arrow_c_stream__(requested_schema)
        batches = (batch for table in self for batch in table.to_batches())
        reader = pa.RecordBatchReader.from_batches(self._schema, batches)
        return reader.__arrow_c_stream__(requested_schema)


def wrap_table_stream[**P](function: Callable[P, Iterator["pa.Table"]]) -> Callable[P, TableStream]:
    """Make a function that yields at least one Arrow table return a `TableStream`."""

    @functools.wraps(function)
    def create_stream(*args: P.args, **kwargs: P.kwargs) -> TableStream:
        return TableStream(function(*args, **kwargs))

    return create_stream


class ConvertRow(TypedDict):
    cell: str
    pairs: int
    positives: int | None
    enhancers: int
    promoters: int
    coordinates: bool
    sequence: bool
    assembly: str | None
    features: int
    target: str


class FetchRow(TypedDict):
    file: str
    bytes: int


class ReportRow(TypedDict):
    file: str


class ExportModelRow(TypedDict):
    file: str
    run: str
    models: int
    bytes: int


class RemoveRow(TypedDict):
    kind: str
    name: str | None


class SplitRow(TypedDict, total=False):
    """A fold of a cell line. Only a split by chromosome has `chromosomes`."""

    split: str
    cell: str
    fold: int
    pairs: int
    positives: int | None
    chromosomes: str


class AugmentRow(TypedDict):
    name: str
    cell: str
    fold: int
    records: int
    positives: int
    shards: int


class FeaturesRow(TypedDict):
    cell: str
    set: str
    pairs: int
    columns: int


class InfoRow(TypedDict, total=False):
    """A store entry (`name` to `bytes`), or a model (`name`, and `model` to `credit`)."""

    name: str
    kind: str
    status: str
    details: str
    bytes: int
    model: str
    target: str
    score: str
    population: str | None
    threshold: float | None
    needs: str | None
    features: str | None
    required_tracks: str | None
    optional_tracks: str | None
    trained_on: str | None
    assembly: str | None
    members: int
    held_out: str | None
    credit: str | None


class ContributionRow(TypedDict, total=False):
    """A track and region's contribution, in log-odds. A single pair's has no `share`."""

    run: str
    cell: str
    track: str
    region: str
    contribution: float
    share: float


class _MetricColumns(TypedDict, total=False):
    """The columns that scores and audits share."""

    cell: str
    split: str | None
    pairs: int
    positives: int
    auroc: float | None
    auprc: float | None
    chance: float | None
    product_auroc: float | None
    product_auprc: float | None
    nearest_auroc: float | None
    nearest_auprc: float | None
    distance_auroc: float | None
    distance_auprc: float | None
    geometry_auroc: float | None
    geometry_auprc: float | None
    shared_pairs: int
    resampled_by: str
    auroc_difference: float | None
    auroc_difference_low: float | None
    auroc_difference_high: float | None
    auprc_difference: float | None
    auprc_difference_low: float | None
    auprc_difference_high: float | None


class ScoreRow(_MetricColumns, total=False):
    """A row of `train`, `propensity` or `evaluate`. The arguments determine which keys it has."""

    run: str
    model: str
    folds: int | None
    benchmark_area: float | None
    precision_at_70_recall: float | None
    f1: float | None
    weighted: bool
    auroc_sd: float | None
    auprc_sd: float | None
    auroc_low: float | None
    auroc_high: float | None
    auprc_low: float | None
    auprc_high: float | None
    versus: str
    # With `by`.
    chromosome: str
    fold: int
    trees: int
    depth: int
    promoters: int
    top_hit: float | None
    top_hit_chance: float | None


class AuditRow(_MetricColumns, total=False):
    """A row of `audit` or `demo`. The audit of a split has no keys for a run's scores."""

    run: str | None
    status: str
    explained_by: str
    skill: str | None
    reads: str | None
    shared_enhancer: float | None
    shared_promoter: float | None
    shared_window: float | None
    shared_span: float | None
    shared_flank: float | None
    exact_propensity_auroc: float | None
    shuffled_propensity_auroc: float | None
    revealing_columns: str | None
    smoothed_auroc: float | None
    smoothed_auprc: float | None
    learned_auroc: float | None
    learned_auprc: float | None
    density_auroc: float | None
    density_auprc: float | None
    imitation_auroc: float | None
    imitation_auprc: float | None
    best_baseline: str | None
    tied: float | None
    beats_baselines: bool | None
    split_verdict: str
    benchmark_verdict: str
    run_verdict: str | None
    verdict: str
