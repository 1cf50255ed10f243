"""The findings of an audit: split leakage, benchmark shortcuts, and a run's skill."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, Self

from epitool.audit.footprints import InputRegions
from epitool.audit.shortcuts import PropensityTest
from epitool.evaluation.confidence_intervals import AreaEstimates, Jackknife
from epitool.genome import FloatArray, IntArray
from epitool.store.records import ScoringModel

type LeakStatus = Literal["clean", "leak", "unknown"]
type Skill = Literal["beats baselines", "does not beat baselines", "too little data", "unknown"]
# A shortcut explains a benchmark if its AUPRC is at least this multiple of chance.
_MIN_SHORTCUT_LIFT = 2


class UnverifiedReason(Enum):
    """Why scores without a detected leak are still not known to be held out."""

    NO_FOLDS = auto()
    NO_TRAINING_ROWS = auto()
    UNLISTED_ROWS = auto()
    UNEVEN_FOLDS = auto()
    FORMAT_1_IMPORT = auto()
    FORMAT_1_SPLIT = auto()
    INITIAL_MODEL = auto()
    UNKNOWN_MODEL = auto()
    SHARED_CHROMOSOMES = auto()


class ScoreArtifact(Enum):
    """A cause other than skill for which imported scores may exceed the baselines."""

    LABEL_COPY = auto()
    ELEMENT_LABELS = auto()
    SAMPLING_DENSITY = auto()
    PAIR_SELECTION = auto()
    OUTCOME_COLUMN = auto()
    MEASUREMENT_NOISE = auto()
    ABRUPT_CUTOFF = auto()


@dataclass(frozen=True)
class InitialModelLeak:
    """The overlap of a fine-tuned run's held-out pairs with its initial model's training data."""

    model: str
    fraction: float  # of the held-out pairs
    is_by_chromosome: bool  # whether only the initial model's training chromosomes are known


@dataclass(frozen=True)
class SplitFinding:
    """Whether the split leaks."""

    regions: InputRegions
    # By region kind, the fraction of held-out pairs that overlap training pairs.
    overlap_fractions: Mapping[str, float] = field(default_factory=dict)
    other_cells: tuple[str, ...] = ()  # set if the split leaks only through these cell lines
    unused_count: int = 0  # pairs in no fold
    is_imported: bool = False
    is_declared_training: bool = False  # the file, or its model, marks every row as a training row
    scoring_model: ScoringModel | None = None  # of epitool's own output, if the model was found
    revealing_columns: tuple[str, ...] = ()  # inputs of the model that encode the labels
    leaking_column: str | None = None  # the file's fold column, if only that shows the leak
    unverified_reason: UnverifiedReason | None = None
    initial_leak: InitialModelLeak | None = None

    @property
    def leaking_kinds(self) -> list[str]:
        return [kind for kind in self.regions.kinds if self.overlap_fractions.get(kind)]

    @property
    def status(self) -> LeakStatus:
        if (
            self.leaking_kinds
            or self.is_declared_training
            or self.revealing_columns
            or self.initial_leak
        ):
            return "leak"
        return "unknown" if self.unverified_reason else "clean"

    @property
    def is_declared(self) -> bool:
        """Whether only the importer's declaration says that the scores were held out."""
        return self.is_imported and self.scoring_model is None

    @property
    def may_have_seen_labels(self) -> bool:
        """Whether the model may have used labels that the baselines did not."""
        return bool(
            self.is_declared_training
            or self.revealing_columns
            or self.leaking_column
            or self.unverified_reason
            or self.initial_leak
        )


@dataclass(frozen=True)
class BenchmarkFinding:
    """Whether element identity, geometry or a feature column explains the benchmark's labels."""

    has_sufficient_pairs: bool  # in each class
    chance: float
    propensity_test: PropensityTest | None
    revealing_columns: tuple[str, ...] = ()
    # The better of the 'distance' and 'geometry' baselines. None without coordinates.
    geometry: AreaEstimates | None = None
    density: AreaEstimates | None = None
    density_beats_geometry: bool = False  # significantly

    def _is_predictive(self, areas: AreaEstimates) -> bool:
        min_auprc = min(_MIN_SHORTCUT_LIFT * self.chance, (1 + self.chance) / 2)
        return areas.auprc.value >= min_auprc and (areas.auroc.low or 0) > 0.5

    @property
    def is_explained_by_density(self) -> bool:
        if self.density is None:
            return False
        return self.density_beats_geometry and self._is_predictive(self.density)

    @property
    def is_explained_by_elements(self) -> bool:
        if self.propensity_test is None:
            return False
        return self.has_sufficient_pairs and self.propensity_test.is_significant

    @property
    def is_explained_by_geometry(self) -> bool | None:
        """None if geometry could not be tested."""
        if self.geometry is None or self.geometry.auroc.low is None:
            return None
        return self._is_predictive(self.geometry)

    @property
    def explained_by(self) -> str:
        if self.revealing_columns:
            return "a feature column"
        results = {
            "elements": self.is_explained_by_elements,
            "geometry": self.is_explained_by_geometry or self.is_explained_by_density,
        }
        if shortcuts := [name for name, is_explained in results.items() if is_explained]:
            return " and ".join(shortcuts)
        is_geometry_untested = self.geometry and self.is_explained_by_geometry is None
        if not self.has_sufficient_pairs or is_geometry_untested:
            return "too little data"
        return "neither" if self.geometry else "unknown"


@dataclass(frozen=True)
class RunFinding:
    """Whether a run significantly exceeds chance and every baseline."""

    areas: AreaEstimates
    differences: Mapping[str, AreaEstimates]  # the run minus each baseline
    positive_count: int
    effective_group_count: float  # chromosomes or loci
    may_have_seen_labels: bool = False
    artifact: ScoreArtifact | None = None
    tied_fraction: float = 0  # of the pairs, in the largest tie of imported scores
    untied_finding: "RunFinding | None" = None  # on the other pairs, if they have both classes

    @classmethod
    def from_scores(
        cls,
        label: IntArray,
        score: FloatArray,
        baselines: Mapping[str, FloatArray],
        group: IntArray,
    ) -> Self:
        jackknife = Jackknife(label, group)
        differences = {
            name: jackknife.estimate_difference(score, baseline)
            for name, baseline in baselines.items()
        }
        areas = jackknife.estimate_areas(score)
        return cls(areas, differences, int(label.sum()), jackknife.effective_group_count)

    @property
    def ranked_baselines(self) -> list[str]:
        """The baselines by descending AUPRC."""
        return sorted(self.differences, key=lambda name: self.differences[name].auprc.value)

    @property
    def best_baseline(self) -> str | None:
        return next(iter(self.ranked_baselines), None)

    @property
    def unbeaten_baselines(self) -> list[str]:
        """The baselines that the run does not significantly exceed, best first, then "chance"."""
        names = [
            name for name in self.ranked_baselines if (self.differences[name].auprc.low or 0) <= 0
        ]
        return names if (self.areas.auroc.low or 0) > 0.5 else [*names, "chance"]

    @property
    def skill(self) -> Skill:
        if self.areas.auroc.low is None:
            return "too little data"
        if self.unbeaten_baselines:
            return "does not beat baselines"
        if self.may_have_seen_labels or self.artifact or not self.differences:
            return "unknown"
        return "beats baselines"

    @property
    def beats_baselines(self) -> bool | None:
        return {"beats baselines": True, "does not beat baselines": False}.get(self.skill)
