"""A sample, which holds the measurements of one cell type, and the reference that it uses."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Self

from epitool.genome.assemblies import get_assembly
from epitool.genome.genes import Genes
from epitool.genome.intervals import MotifSites, Peaks
from epitool.genome.motifs import Motif
from epitool.genome.sequence import Genome
from epitool.sample.optional_inputs import InputSpec
from epitool.sample.tracks import Track

# Track roles. Assays of one role are interchangeable.
ACCESSIBILITY = "accessibility"
CTCF = "CTCF"
COHESIN = "cohesin"
POLR2A = "POLR2A"
H3K27AC = "H3K27ac"
H3K4ME3 = "H3K4me3"

# Matched against a name's lowercase letters and digits.
_ROLE_PATTERNS = {
    ACCESSIBILITY: "(chromatin)?accessibility|openchromatin|(sc|sn|omni|bulk)?atac|dnase[i1]?|dhs",
    CTCF: "ctcf",
    COHESIN: "cohesin|rad21|scc1|smc1a?|smc3",
    POLR2A: "polr2a|rpb1|(rna)?pol(ymerase)?(2|ii)|rnap(2|ii)",
    H3K27AC: "(h3)?k27ac",
    H3K4ME3: "(h3)?k0?4me3",
}
# ENCODE names a target H3K27ac-human.
_SUFFIX_PATTERN = "(human|mouse)?(chip|cut(and|n)?(run|tag))?(seq)?"


@cache
def get_track_role(name: str) -> str:
    """Return the role of a track name. An unknown name is its own role, case-folded."""
    normalized = re.sub(r"[\W_]", "", name.casefold())
    for role, pattern in _ROLE_PATTERNS.items():
        if re.fullmatch(f"({pattern}){_SUFFIX_PATTERN}", normalized):
            return role
    return name.casefold()


def find_accessibility_assay(names: Iterable[str]) -> str | None:
    """Return "ATAC" or "DNase", from the first track name that gives the assay."""
    for name in names:
        if get_track_role(name) == ACCESSIBILITY and (
            match := re.search("atac|dnase|dhs", name.casefold())
        ):
            return "ATAC" if match[0] == "atac" else "DNase"
    return None


@dataclass(frozen=True)
class Reference:
    """The data that does not depend on the cell type, so that samples can share it."""

    assembly: str | None = None  # a name for `get_assembly`
    genes: Genes | None = None
    genome: Genome | None = None
    ctcf_sites: MotifSites | None = None
    motifs: tuple[Motif, ...] = ()  # to score in the genome
    is_assembly_from_filename: bool = False  # if so, the content of later inputs may override it

    @property
    def species(self) -> str | None:
        """That of the assembly, or else human if the genes have human Ensembl ids."""
        species = get_assembly(self.assembly or "").species
        if species or self.genes is None:
            return species
        return "human" if any(name.startswith("ENSG0") for name in self.genes.gene_id) else None

    @property
    def is_human(self) -> bool:
        return self.species == "human"


@dataclass(frozen=True)
class Sample:
    """The measurements of one cell type. It has no pairs and no labels."""

    name: str | None = None
    reference: Reference = Reference()
    tracks: Mapping[str, Track] = field(default_factory=dict)  # by the user's names
    inputs: Mapping[str, Any] = field(default_factory=dict)  # by InputSpec.name
    candidate_peaks: Peaks | None = None  # the peaks that candidate elements are made from
    accessibility_assay: str | None = None  # "ATAC" or "DNase", if a track's name gives it

    def get_input[T](self, spec: InputSpec[T]) -> T | None:
        return self.inputs.get(spec.name)

    def replace_reference(self, **changes: Any) -> Self:
        """Return the sample with these fields of its reference changed."""
        return replace(self, reference=replace(self.reference, **changes))

    @cached_property
    def candidate_contigs(self) -> list[str]:
        """Cached, because it reads every peak and is needed for each block of pairs."""
        assert self.candidate_peaks is not None
        return self.candidate_peaks.intervals.get_used_contigs()

    def find_track_name(self, query: str) -> str | None:
        """Find the track of that name, ignoring case, or else the first of the same role."""
        by_name = [name for name in self.tracks if name.casefold() == query.casefold()]
        by_role = [name for name in self.tracks if get_track_role(name) == get_track_role(query)]
        return next(iter(by_name + by_role), None)

    def find_track(self, query: str) -> Track | None:
        name = self.find_track_name(query)
        return None if name is None else self.tracks[name]

    def select_tracks(self, names: Iterable[str]) -> Self:
        """Return the sample with only the tracks that match `names`, under those names."""
        tracks = {name: track for name in names if (track := self.find_track(name))}
        return replace(self, tracks=tracks)
