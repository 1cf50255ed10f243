"""The K562 CRISPR benchmark with ENCODE's peaks, the training data of regulation and abc."""

import tempfile
from pathlib import Path

import epitool
from epitool.formats.peaks import read_peaks
from epitool.sample.sample import ACCESSIBILITY
from epitool.settings import Training
from tests.tools.shipped.manifest import write_role_manifest

GENES = "genes/CollapsedGeneBounds.hg19.bed.gz"
NO_SIGNAL_CELL = "K562-no-signal"


def write_without_signal(source, target):
    """Write a narrowPeak file as BED3."""
    peaks = read_peaks(source).intervals
    rows = zip(peaks.chrom, peaks.start.tolist(), peaks.end.tolist())
    target.write_text("".join(f"{chrom}\t{start}\t{end}\n" for chrom, start, end in rows))
    return target


def add_screen(store, data, feature_set, cell="K562", **inputs):
    """Convert the benchmark to hg19, and compute its features."""
    screen = data / "crispr/K562.GRCh38.tsv.gz"
    chain = data / "chain/hg38ToHg19.over.chain.gz"
    epitool.convert(screen, store=store, chain=chain, cells=[cell])
    epitool.compute_features(feature_set, store=store, cells=[cell], genes=data / GENES, **inputs)


def build_on_benchmark(model, data, output, credit, fits_without_signal=False):
    with tempfile.TemporaryDirectory() as temporary:
        store = Path(temporary, "store.zarr")
        manifest = Path(temporary, "tracks.csv")
        tracks = write_role_manifest(data / "tracks/K562/core.csv", manifest)
        add_screen(store, data, model, tracks=manifest)
        if fits_without_signal:
            [peaks] = tracks[ACCESSIBILITY]
            tracks[ACCESSIBILITY] = write_without_signal(peaks, Path(temporary, "peaks.bed"))
            add_screen(store, data, model, NO_SIGNAL_CELL, tracks=tracks)
        protocol = "pooled" if fits_without_signal else "single"
        epitool.train(model, Training(name=model, all_data=True), store=store, protocol=protocol)
        epitool.export_model(model, output, store=store, credit=credit, replace=True)
