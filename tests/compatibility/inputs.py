"""Simulated input files of the format 2 fixtures.

The recorded cache keys depend on these files byte for byte, so do not change the output. Only
`Random.random` is used, because Python guarantees its sequence across releases.
"""

from pathlib import Path
from random import Random

CHROMOSOMES = ("chr1", "chr2", "chr3", "chr4")
CHROMOSOME_LENGTH = 160_000
GENES_PER_CHROMOSOME = 4
ENHANCERS_PER_CHROMOSOME = 10
CTCF_MOTIF = "CCACCAGG"
COORDINATE_COLUMNS = [
    f"{role}_{field}" for role in ("enhancer", "promoter") for field in ("chrom", "start", "end")
]


def draw_integer(rng, start, stop):
    return start + int(rng.random() * (stop - start))


def write_rows(path, rows, separator="\t"):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def write_genome(directory, rng, elements):
    """Write random bases with 0 to 3 copies of CTCF_MOTIF in each element, and the motif."""
    rows = []
    for chromosome in CHROMOSOMES:
        bases = ["ACGT"[int(rng.random() * 4)] for _ in range(CHROMOSOME_LENGTH)]
        for position in (position for name, position in elements if name == chromosome):
            copies = CTCF_MOTIF * draw_integer(rng, 0, 4)
            bases[position : position + len(copies)] = copies
        rows += [[f">{chromosome}"], ["".join(bases)]]
    write_rows(directory / "genome.fa", rows)
    matrix = [[0.97 if base == letter else 0.01 for base in "ACGT"] for letter in CTCF_MOTIF]
    header = (
        "MEME version 4\n\nALPHABET= ACGT\n\nMOTIF simulated\n"
        f"letter-probability matrix: alength= 4 w= {len(matrix)} nsites= 100 E= 0"
    )
    write_rows(directory / "motifs.meme", [[header], *matrix], " ")


def draw_positions(rng, count, offset, spacing):
    return [
        (chromosome, offset + index * spacing + draw_integer(rng, 0, 3000))
        for chromosome in CHROMOSOMES
        for index in range(count)
    ]


def write_annotations(directory, rng, promoters, enhancers):
    genes = []
    sites = []
    for number, (chromosome, position) in enumerate(promoters, 1):
        strand = "+-"[draw_integer(rng, 0, 2)]
        start = position if strand == "+" else position - 4999
        genes.append([chromosome, start, start + 5000, f"GENE{number}", 0, strand])
    for chromosome, position in enhancers:
        sites.append([chromosome, position, position + 19, ".", 0, "+-"[draw_integer(rng, 0, 2)]])
    write_rows(directory / "genes.bed", genes)
    write_rows(directory / "ctcf_sites.bed", sites)


def write_tracks(directory, rng, promoters, enhancers):
    elements = sorted(promoters + enhancers)
    tracks = {"ATAC": (elements, 200), "H3K27ac": (elements, 900), "CTCF": (enhancers, 120)}
    for name, (positions, radius) in tracks.items():
        peaks = [
            [chromosome, position - radius, position + radius, ".", draw_integer(rng, 5, 200)]
            for chromosome, position in positions
        ]
        write_rows(directory / f"{name}.bed", peaks)
    reads = []
    coverage = []
    for chromosome, position in elements:
        for _ in range(draw_integer(rng, 2, 20)):
            start = position + draw_integer(rng, -150, 150)
            reads.append([chromosome, start, start + 36, "N", 1000, "+-"[start % 2]])
        for start in (position - 200, position):
            coverage.append([chromosome, start, start + 200, draw_integer(rng, 1, 30)])
    write_rows(directory / "reads.tagAlign", reads)
    write_rows(directory / "coverage.bedGraph", coverage)
    manifests = {
        "peaks": [(name, f"{name}.bed") for name in tracks],
        "ctcf": [("CTCF", "CTCF.bed")],
        "streamed": [("ATAC", "reads.tagAlign"), ("H3K27ac", "coverage.bedGraph")],
        "bigwig": [("H3K27ac", "coverage.bigWig")],
    }
    for name, rows in manifests.items():
        write_rows(directory / f"{name}.csv", [("name", "filename"), *rows], ",")


def write_pairs(path, rng, promoters, enhancers):
    """Write pairs whose label depends on distance, with an external score and fold for each."""
    rows = [[*COORDINATE_COLUMNS, "label", "external_score", "partition"]]
    for chromosome, promoter in promoters:
        for enhancer in (position for name, position in enhancers if name == chromosome):
            label = int(rng.random() < (0.85 if abs(enhancer - promoter) < 40_000 else 0.05))
            score = draw_integer(rng, 0, 70) + 30 * label
            enhancer_interval = chromosome, enhancer - 100, enhancer + 100
            promoter_interval = chromosome, promoter - 100, promoter + 100
            fold = CHROMOSOMES.index(chromosome) % 2
            rows.append([*enhancer_interval, *promoter_interval, label, score, fold])
    write_rows(path, rows)


def write_repeat_sequences(directory, rng):
    """Write paired FASTA with few distinct 6-mers, so that the stored word vectors compress."""
    labels = [index % 2 for index in range(120)]
    write_rows(directory / "labels.txt", [[label] for label in labels])
    for role in ("enhancer", "promoter"):
        rows = []
        for index, label in enumerate(labels):
            repeat_count = draw_integer(rng, 3, 40) + 15 * label
            rows += [[f">{role}{index}"], ["AC" * repeat_count + "GT" * (60 - repeat_count)]]
        write_rows(directory / f"{role}s.fa", rows)


def write_inputs(directory: Path) -> None:
    rng = Random(2)
    promoters = draw_positions(rng, GENES_PER_CHROMOSOME, 17_000, 42_000)
    enhancers = draw_positions(rng, ENHANCERS_PER_CHROMOSOME, 10_000, 14_000)
    write_genome(directory, rng, promoters + enhancers)
    write_annotations(directory, rng, promoters, enhancers)
    write_tracks(directory, rng, promoters, enhancers)
    for cell in ("a", "b", "screen"):
        write_pairs(directory / f"{cell}.tsv", rng, promoters, enhancers)
    write_repeat_sequences(directory, rng)
