"""Known genome assemblies, contig name aliases, and inference of a file's assembly."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from epitool.errors import UserError

# Peak callers, read shifters and bins may exceed a chromosome's length by up to this many bases.
MAX_OVERHANG = 25_000
# Extents identify an assembly if they exceed this fraction of this many of its chromosomes.
_MIN_SPANNED_FRACTION = 0.98
_MIN_SPANNED_CHROMOSOMES = 15
_MAX_END_GAP = 600_000  # bases between a file's extent and a chromosome's end
# The assemblies that one chromosome's extent can suggest. hs1 is omitted because a file that stops
# short of an hg38 chromosome's end often stops near that of hs1.
_END_HINT_ASSEMBLIES = ("hg19", "hg38", "mm9", "mm10", "mm39")
# In a file name these may be a sample, a well or a hypersensitive site.
_AMBIGUOUS_IN_FILENAMES = ("hs1", "b37", "b38", "chm13")


@dataclass(frozen=True)
class Assembly:
    name: str  # UCSC's name in lowercase
    aliases: tuple[str, ...] = ()  # the official name first
    species: str | None = None
    # By normalized contig name. Coordinates are not validated on contigs that are not listed.
    contig_lengths: Mapping[str, int] = field(default_factory=dict, hash=False, repr=False)

    @property
    def is_human(self) -> bool:
        return self.species == "human"

    @property
    def official_name(self) -> str:
        """The name that its maintainers use, such as GRCh38."""
        return self.aliases[0] if self.aliases else self.name


_HUMAN_CONTIGS = (*map(str, range(1, 23)), "X", "Y")
_MOUSE_CONTIGS = (*map(str, range(1, 20)), "X", "Y")
_FLY_CONTIGS = ("2L", "2R", "3L", "3R", "4", "X", "Y")
# fmt: off
ASSEMBLIES = {assembly.name: assembly for assembly in (
    Assembly("hg18", ("NCBI36",), "human"),
    Assembly("hg19", ("GRCh37", "b37", "hs37d5"), "human", dict(zip(_HUMAN_CONTIGS, (
        249250621, 243199373, 198022430, 191154276, 180915260, 171115067, 159138663, 146364022,
        141213431, 135534747, 135006516, 133851895, 115169878, 107349540, 102531392, 90354753,
        81195210, 78077248, 59128983, 63025520, 48129895, 51304566, 155270560, 59373566)))),
    Assembly("hg38", ("GRCh38", "b38"), "human", dict(zip(_HUMAN_CONTIGS, (
        248956422, 242193529, 198295559, 190214555, 181538259, 170805979, 159345973, 145138636,
        138394717, 133797422, 135086622, 133275309, 114364328, 107043718, 101991189, 90338345,
        83257441, 80373285, 58617616, 64444167, 46709983, 50818468, 156040895, 57227415)))),
    Assembly("hs1", ("T2T-CHM13v2.0", "T2T-CHM13", "CHM13v2.0", "CHM13"), "human", dict(zip(
        _HUMAN_CONTIGS, (
        248387328, 242696752, 201105948, 193574945, 182045439, 172126628, 160567428, 146259331,
        150617247, 134758134, 135127769, 133324548, 113566686, 101161492, 99753195, 96330374,
        84276897, 80542538, 61707364, 66210255, 45090682, 51324926, 154259566, 62460029)))),
    Assembly("mm9", ("NCBIM37",), "mouse", dict(zip(_MOUSE_CONTIGS, (
        197195432, 181748087, 159599783, 155630120, 152537259, 149517037, 152524553, 131738871,
        124076172, 129993255, 121843856, 121257530, 120284312, 125194864, 103494974, 98319150,
        95272651, 90772031, 61342430, 166650296, 15902555)))),
    Assembly("mm10", ("GRCm38",), "mouse", dict(zip(_MOUSE_CONTIGS, (
        195471971, 182113224, 160039680, 156508116, 151834684, 149736546, 145441459, 129401213,
        124595110, 130694993, 122082543, 120129022, 120421639, 124902244, 104043685, 98207768,
        94987271, 90702639, 61431566, 171031299, 91744698)))),
    Assembly("mm39", ("GRCm39",), "mouse", dict(zip(_MOUSE_CONTIGS, (
        195154279, 181755017, 159745316, 156860686, 151758149, 149588044, 144995196, 130127694,
        124359700, 130530862, 121973369, 120092757, 120883175, 125139656, 104073951, 98008968,
        95294699, 90720763, 61420004, 169476592, 91455967)))),
    Assembly("dm6", ("BDGP6",), "fruit fly", dict(zip(_FLY_CONTIGS, (
        23513712, 25286936, 28110227, 32079331, 1348131, 23542271, 3667352)))),
    Assembly("rn6", ("Rnor_6.0",), "rat"),
    Assembly("rn7", ("mRatBN7.2",), "rat"),
    Assembly("danrer10", ("GRCz10",), "zebrafish"),
    Assembly("danrer11", ("GRCz11",), "zebrafish"),
    Assembly("galgal6", ("GRCg6a",), "chicken"),
    Assembly("susscr11", ("Sscrofa11.1",), "pig"),
    Assembly("ce11", ("WBcel235",), "nematode"),
)}
# fmt: on
_ASSEMBLY_BY_ALIAS = {
    alias.lower(): assembly
    for assembly in ASSEMBLIES.values()
    for alias in (assembly.name, *assembly.aliases)
}
_FILENAME_ALIASES = [alias for alias in _ASSEMBLY_BY_ALIAS if alias not in _AMBIGUOUS_IN_FILENAMES]
_ALIAS_IN_FILENAME = re.compile(
    r"(?:(?<![a-z0-9])|(?<=to)|(?<=from)|(?<=lifted))"
    rf"({'|'.join(map(re.escape, _FILENAME_ALIASES))})(?![0-9])"
)
_LIFTOVER_TARGET = re.compile(
    r"[-_. ]*(lift(ed)?[-_. ]?(over)?[-_. ]*(to[-_. ]*)?|to[-_. ]*)"
    r"(hg|hs|mm|grc|t2t|chm|dm|rn|danrer|galgal|susscr|ce\d|\d)"
)
# Patches add contigs and never move coordinates: GRCh38.p14, or Ensembl's BDGP6.46.
_PATCH_SUFFIX = re.compile(r"(?<=\d)[._-]?p\d+$|(?<=bdgp6)\.\d+$")
_CONTIG_BY_REFSEQ_NUMBER = {
    **dict(enumerate(_HUMAN_CONTIGS, 1)),
    **dict(enumerate(_MOUSE_CONTIGS, 67)),
    12920: "MT",
    5089: "MT",
}


def get_assembly(name: str) -> Assembly:
    """Look up an assembly by name or alias, ignoring case and a patch suffix.

    An unknown name gives an assembly of that name in lowercase, with no species and no lengths.
    """
    alias = name.lower()
    return _ASSEMBLY_BY_ALIAS.get(_PATCH_SUFFIX.sub("", alias)) or Assembly(alias)


@lru_cache(4096)
def normalize_contig_name(name: str) -> str:
    """Return one spelling for `chr1`, `1`, `01` and `NC_000001.11`, and one for `chrM` and `MT`."""
    name = unicodedata.normalize("NFKC", name)  # full-width digits and letters become ASCII
    unprefixed = re.sub(r"^0(?=\d$)", "", name.upper().removeprefix("CHR"))
    if accession := re.fullmatch(r"NC_(\d{6})(\.\d+)?", unprefixed):
        return _CONTIG_BY_REFSEQ_NUMBER.get(int(accession[1]), unprefixed)
    return "MT" if unprefixed == "M" else unprefixed


def get_contig_sort_key(name: str) -> tuple[bool, int, str]:
    """Order numbered chromosomes numerically, then the other contigs alphabetically."""
    normalized = normalize_contig_name(name)
    is_numbered = normalized.isdecimal()
    return not is_numbered, int(normalized) if is_numbered else 0, normalized


def infer_assembly_from_filename(path: str | Path) -> str | None:
    """Return the assembly in a name such as `K562.GRCh38.tsv.gz` or `peaks.hg19ToHg38.bed`."""
    filename = Path(path).name.lower()
    names = set()
    for match in _ALIAS_IN_FILENAME.finditer(filename):
        follows_from = re.search(r"from[-_. ]*$", filename[: match.start()])
        is_liftover_source = follows_from or _LIFTOVER_TARGET.match(filename, match.end())
        if not is_liftover_source:
            names.add(get_assembly(match[1]).name)
    return names.pop() if len(names) == 1 else None


def infer_assembly_from_lengths(lengths: Mapping[str, int]) -> str | None:
    """Return the first known assembly that has any of these contig lengths."""
    for assembly in ASSEMBLIES.values():
        for contig, length in lengths.items():
            if assembly.contig_lengths.get(normalize_contig_name(contig)) == length:
                return assembly.name
    return None


def infer_assembly_from_extents(extents: Mapping[str, int]) -> str | None:
    """Return the only known assembly that contains a genome-wide file.

    `extents` gives the file's maximum end coordinate on each contig.
    """
    ends = {normalize_contig_name(contig): end for contig, end in extents.items()}
    ends = {contig: end for contig, end in ends.items() if contig.isdecimal() or contig == "X"}
    containing = [
        assembly
        for assembly in ASSEMBLIES.values()
        if ends.keys() <= assembly.contig_lengths.keys()
        and all(end <= assembly.contig_lengths[name] + MAX_OVERHANG for name, end in ends.items())
    ]
    if len(containing) != 1:
        return None
    lengths = containing[0].contig_lengths
    spanned_count = sum(end > _MIN_SPANNED_FRACTION * lengths[name] for name, end in ends.items())
    return containing[0].name if spanned_count >= _MIN_SPANNED_CHROMOSOMES else None


def infer_contig_assemblies(extents: Mapping[str, int]) -> dict[str, str]:
    """Map each chromosome to the assembly whose end is nearest the file's extent, if one is near.

    The result is only a hint: a file may stop short of the end in its true assembly.
    """
    assembly_by_chromosome = {}
    for contig, end in extents.items():
        chromosome = normalize_contig_name(contig)
        gaps = {}
        for name in _END_HINT_ASSEMBLIES:
            length = ASSEMBLIES[name].contig_lengths.get(chromosome)
            if length and 0 <= length + MAX_OVERHANG - end < _MAX_END_GAP:
                gaps[name] = length - end
        if gaps:
            assembly_by_chromosome[chromosome] = min(gaps, key=gaps.__getitem__)
    return assembly_by_chromosome


def resolve_assembly(sources: Mapping[str, str | None]) -> str | None:
    """Return the name of the assembly that all sources agree on, ignoring those that have none.

    The keys of `sources` identify them in the error message.
    """
    source_by_assembly = {get_assembly(name): source for source, name in sources.items() if name}
    if len(source_by_assembly) > 1:
        statements = [
            f"{source} is {assembly.name}"
            + (f" ({assembly.official_name})" if assembly.aliases else "")
            for assembly, source in source_by_assembly.items()
        ]
        raise UserError(
            f"Assemblies differ: {', but '.join(statements)}. "
            "Lift one over, or use files of one assembly.",
            code="assembly_mismatch",
        )
    return next((assembly.name for assembly in source_by_assembly), None)
