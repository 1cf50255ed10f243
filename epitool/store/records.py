"""Entry kinds, and the typed record that each stores with its arrays and files.

A field with its default value is not serialized, so adding one changes no digest.
"""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from epitool import registry
from epitool.features.base import FeatureColumn
from epitool.models.base import Epoch
from epitool.predictor.card import ModelCard
from epitool.registry import ModelConfig, Target


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class InputFile(Record, frozen=True):
    # A track name, a sample input such as "--genome", or "pairs".
    input_name: str = field(name="use")
    path: str
    digest: str


class Provenance(Record, frozen=True):
    """An entry's origin. It is not part of the content digest, so dependents ignore it."""

    epitool_version: str = field(default="", name="epitool")  # the version that wrote the entry
    inputs: tuple[InputFile, ...] = ()
    manifest: str | None = None  # path of the track manifest
    manifest_rows: tuple[dict[str, str], ...] = ()  # of a manifest that was not a file
    options: dict[str, str] = {}  # of the optional inputs
    # Seed of the null genome.
    null_genome_seed: int | None = field(default=None, name="null_genome")
    cell_count: int = field(default=1, name="cells")  # number of cell lines converted together


class CellRecord(Record, frozen=True, kw_only=True):
    pair_count: int = field(name="pairs")
    positive_count: int | None = field(name="positives")  # None without labels
    # Numbers of distinct enhancers and promoters.
    element_counts: tuple[int, int] = field(name="elements")
    lengths: tuple[int, int]  # enhancer and promoter window lengths, in bases
    chromosomes: tuple[str, ...] | None  # None without coordinates
    has_sequence: bool
    # Digest of the pairs without labels; splits are keyed by it.
    pairs_digest: str = field(name="rows")
    target: Target
    name_columns: tuple[str, ...] = field(default=(), name="names")  # names of the string columns
    negative_rate: float | None = None
    assembly: str | None = None
    columns: tuple[FeatureColumn, ...] = ()  # features imported from the table

    @property
    def has_labels(self) -> bool:
        return self.positive_count is not None

    @property
    def has_coordinates(self) -> bool:
        return self.chromosomes is not None


class SplitRule(Record, frozen=True):
    method: str = field(name="by")  # chromosome, locus, random or column
    # Number of folds; None means one per chromosome.
    fold_count: int | None = field(default=None, name="count")
    groups: tuple[tuple[str, ...], ...] = ()  # each fold's chromosomes
    seed: int = 0
    # Digest of the file, the column name and the cell lines' pairs.
    column_digest: str | None = field(default=None, name="column")


class SplitRecord(Record, frozen=True):
    """A split, or its extension to cell lines added later. An extension has no rule."""

    rule: SplitRule | None
    folds: tuple[int, ...]
    # Fold of each chromosome; empty if a chromosome spans folds.
    chromosome_folds: dict[str, int] = field(name="chromosomes")


class FeatureRecord(Record, frozen=True, kw_only=True):
    set_name: str = field(name="set")
    version: int
    columns: tuple[FeatureColumn, ...]
    assembly: str | None = None
    tracks: tuple[str, ...] = ()  # tracks that the columns were computed from
    # Whether the sample had CTCF sites.
    has_ctcf_sites: bool = field(default=False, name="oriented")
    has_sample: bool = field(default=False, name="keeps_sample")  # peaks, sites and genes
    ubiquitous_genes: tuple[str, ...] | None = None  # None: the built-in list
    inputs: tuple[str, ...] = ()  # the optional inputs that it used, except for gene classes


class ShardRecord(Record, frozen=True):
    record_count: int = field(name="records")


class TuningTrial(Record, frozen=True):
    """Mean inner cross-validation AUPRC of one tree depth, at each tree count."""

    depth: int
    tree_counts: tuple[int, ...] = field(name="counts")
    auprc: tuple[float, ...]


class FitRecord(Record, frozen=True):
    """A fitted model, or a tuning trial."""

    config: ModelConfig = field(name="recipe")  # after tuning
    state: Any = None  # JSON, decoded by the model class
    threshold: float | None = None
    chromosomes: tuple[str, ...] | None = None  # training chromosomes, including pre-training
    history: tuple[Epoch, ...] = ()
    pretraining_history: tuple[Epoch, ...] = field(default=(), name="pretraining")
    trial: TuningTrial | None = None


class DeclaredFolds(Record, frozen=True):
    """Leakage summary of one fold or train/test column of an imported file, for one cell line."""

    cell: str
    column: str
    # Rows marked as never held out, over all cell lines.
    training_row_count: int = field(name="training_rows")
    # Fraction of evaluated pairs that overlap those rows, by region kind.
    overlap_fractions: dict[str, float] = field(name="shared")


class ScoringModel(Record, frozen=True):
    """The epitool model that made imported scores. It was found by the digest in their file."""

    name: str
    digest: str
    trained_on: tuple[str, ...]  # cell lines; empty if it uses no labels
    # The scored cell lines that it was not trained on, but whose chromosomes it was trained on.
    unverified_cells: tuple[str, ...] = ()


class ImportedScores(Record, frozen=True):
    file: str
    digest: str
    column: str
    # Cell lines in which the file holds out no pair.
    training_only_cells: tuple[str, ...] = field(default=(), name="trained_cells")
    declared_folds: tuple[DeclaredFolds, ...] = field(default=(), name="own_folds")
    model: ScoringModel | None = None
    has_unknown_model: bool = False  # the file has the digest of a model that was not found


class InitialFit(Record, frozen=True):
    """The weights that one fit of a fine-tuned run started from."""

    fold: int | None  # that the fine-tuned fit holds out
    source_fold: int | None  # that the initial fit held out; None if unknown, or if it had none
    chromosomes: tuple[str, ...] | None  # that the initial fit was trained on; None if unknown


class InitialModel(Record, frozen=True):
    name: str  # of the run or the model file
    run_digest: str | None  # the run's content digest; None for a model file
    assembly: str | None  # of all its training pairs, if known
    fits: tuple[InitialFit, ...]

    def get_fit(self, fold: int | None) -> InitialFit:
        return next(fit for fit in self.fits if fit.fold == fold)


class RunRecord(Record, frozen=True, kw_only=True):
    cells: tuple[str, ...]  # cell lines with held-out scores
    split: str | None
    folds: tuple[int, ...]  # held-out folds
    card: ModelCard | None = None  # without members: those are the fit entries
    imported: ImportedScores | None = None  # set if there is no card
    protocol: str | None = None
    # The key of each held-out fold's fit.
    fold_fit_keys: tuple[str, ...] = field(default=(), name="fits")
    # The key of the fit on all the data.
    full_fit_key: str | None = field(default=None, name="full_fit")
    # Keys of all fits, including pre-training and tuning trials.
    all_fit_keys: tuple[str, ...] = field(default=(), name="models")
    thresholds: tuple[float | None, ...] = ()  # per fold; used if there is no per-pair array
    initial_model: InitialModel | None = None  # of a fine-tuned run

    @property
    def member_fit_keys(self) -> tuple[str, ...]:
        """The fits that predict: the one on all the data if there is one, else those per fold."""
        return (self.full_fit_key,) if self.full_fit_key else self.fold_fit_keys

    @property
    def member_folds(self) -> tuple[int | None, ...]:
        """The held-out fold of each of `member_fit_keys`."""
        return (None,) if self.full_fit_key else self.folds

    @property
    def model(self) -> str:
        return self.card.config.model if self.card else registry.IMPORTED

    @property
    def features(self) -> str | None:
        return self.card.features if self.card else None

    @property
    def trained_on(self) -> tuple[str, ...]:
        return self.card.trained_on if self.card else self.cells


class ResultRecord(Record, frozen=True):
    value: Any = None  # JSON, decoded by store.results


@dataclass(frozen=True)
class EntryKind[R: Record]:
    group: str  # in the Zarr hierarchy
    display_name: str  # in messages
    record_type: type[R]

    def get_reference(self, name: str) -> str:
        """Get the store-wide identifier of the entry `name`, for dependencies and leases."""
        return f"{self.group}/{name}"


CELLS = EntryKind("cells", "cell line", CellRecord)
SPLITS = EntryKind("splits", "split", SplitRecord)
FEATURES = EntryKind("features", "feature set", FeatureRecord)
SHARDS = EntryKind("shards", "shard set", ShardRecord)
RUNS = EntryKind("runs", "run", RunRecord)
EXTENSIONS = EntryKind("folds", "split extension", SplitRecord)
FITS = EntryKind("models", "fitted model", FitRecord)
RESULTS = EntryKind("results", "cached result", ResultRecord)

_KINDS: tuple[EntryKind[Any], ...] = (
    CELLS,
    SPLITS,
    FEATURES,
    SHARDS,
    RUNS,
    EXTENSIONS,
    FITS,
    RESULTS,
)
ENTRY_KINDS = {kind.group: kind for kind in _KINDS}
