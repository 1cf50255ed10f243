"""The shipped contact model: the context model, pooled over three cell lines with loop lists."""

import tempfile
from dataclasses import replace
from pathlib import Path

import epitool
from epitool.features.context import ContextFeatures
from epitool.formats.tables.writer import format_tables
from epitool.settings import Training
from tests.contacts import make_pairs, make_sample, simulate_chromosome
from tests.tools.shipped.manifest import write_role_manifest
from tests.tools.shipped.record import write_record

CELLS = ("GM12878", "HeLa-S3", "K562")
CREDIT = (
    "Trained on the Hi-C loops of Rao et al. 2014 for GM12878, HeLa-S3 and K562, with ENCODE's "
    "peaks and the active promoters of Whalen, Truty and Pollard 2016 (shwhalen/targetfinder). "
    "CTCF sites are matches of JASPAR's MA0139.1, through ibn-salem/sevenC."
)


def compute_probe_features():
    """Compute features of a simulated sample with a chromosome for each type of evidence."""
    chromosomes = []
    for index, omitted_tracks in enumerate(
        [(), ("RAD21",), ("CTCF", "RAD21"), ("CTCF", "RAD21", "DNase")]
    ):
        chromosome = simulate_chromosome(f"chr{index + 1}", index)
        tracks = {
            name: peaks for name, peaks in chromosome.tracks.items() if name not in omitted_tracks
        }
        chromosomes.append(replace(chromosome, tracks=tracks))
    return ContextFeatures(make_sample(*chromosomes))(make_pairs(*chromosomes))


def add_cell(cell, data, directory, store):
    table = directory / f"{cell}.tsv"
    manifest = directory / f"{cell}.tracks.csv"
    [accessibility_peaks] = write_role_manifest(data / f"tracks/{cell}/core.csv", manifest)[
        "accessibility"
    ]
    promoters = data / f"annotation/{cell}.promoters.bed"
    loops = data / f"annotation/{cell}.HiCCUPS_looplist.txt.gz"
    table.write_bytes(
        b"".join(format_tables(epitool.pairs(accessibility_peaks, promoters, loops=loops)))
    )
    epitool.convert(table, store=store, cells=[cell], assembly="hg19")
    sites = data / "annotation/ctcf_sites.hg19.bed.gz"
    epitool.compute_features(
        "context", store=store, cells=[cell], tracks=manifest, ctcf_sites=sites
    )


def build_model(data, output):
    with tempfile.TemporaryDirectory() as temporary:
        store = Path(temporary, "store.zarr")
        for cell in CELLS:
            add_cell(cell, data, Path(temporary), store)
        # One fold supplies the card's held-out metrics.
        training = Training(name="contact", fold=0, all_data=True)
        epitool.train("context", training, store=store, protocol="pooled")
        epitool.export_model("contact", output, store=store, credit=CREDIT, replace=True)
    write_record(output, compute_probe_features())
