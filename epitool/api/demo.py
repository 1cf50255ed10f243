"""demo: run every stage on simulated data, offline."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa

from epitool.api.audit import audit
from epitool.api.augment import augment
from epitool.api.compare import compare_samples
from epitool.api.convert import convert
from epitool.api.enrich import compute_enrichment
from epitool.api.features import compute_features
from epitool.api.link import link
from epitool.api.overlap import overlap
from epitool.api.pairs import pairs
from epitool.api.predict import predict
from epitool.api.prioritize import prioritize_genes
from epitool.api.propensity import propensity
from epitool.api.report import write_report
from epitool.api.train import train
from epitool.errors import locate_write_errors, require
from epitool.formats.files import FilePath, write_atomically
from epitool.formats.rows import AuditRow, RowList
from epitool.formats.tables.writer import build_coordinate_columns, format_tables
from epitool.genome import IntArray, dna
from epitool.genome.intervals import Intervals
from epitool.genome.simulation import (
    SimulatedClusters,
    Simulation,
    simulate_clusters,
    simulate_dataset,
    simulate_genes,
)
from epitool.runtime.progress import log_info
from epitool.settings import NetworkSettings, Training, TreeSettings, check_range
from epitool.store.store import StorePath

CELLS = ["alpha", "beta", "gamma"]
_CLUSTERS = ["cluster1", "cluster2", "cluster3"]
_MARKER_FILE = "DEMO.txt"
_WINDOW_LENGTH = 1000
_SMALL_CNN = NetworkSettings(
    kernels=32, kernel_width=16, pool=100, dense=128, learning_rate=1e-3, epochs=8
)


def _write_tsv(path: Path, tables: Iterable[pa.Table], header: bool = True) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(format_tables(tables, header))


def _write_bed(path: Path, intervals: Intervals, **extra_columns: object) -> None:
    columns = {
        "chrom": intervals.chrom,
        "start": intervals.start,
        "end": intervals.end,
        "name": ["."] * len(intervals),
    }
    _write_tsv(path, [pa.table(columns | extra_columns)], header=False)


def _format_strands(strands: IntArray) -> list[str]:
    return ["+" if strand > 0 else "-" for strand in strands]


def _write_genes(path: Path, bodies: Intervals, strands: IntArray) -> None:
    _write_bed(
        path,
        bodies,
        name=[f"GENE{index + 1}" for index in range(len(bodies))],
        score=np.zeros(len(bodies), int),
        strand=_format_strands(strands),
    )


def write_simulation(simulation: Simulation, directory: Path) -> None:
    """Write genome.fa, ctcf_sites.bed, and each cell line's pairs, genes, peaks and manifest."""
    directory.mkdir(parents=True, exist_ok=True)
    records = (f">{name}\n{dna.decode(codes)}\n" for name, codes in simulation.chromosomes.items())
    (directory / "genome.fa").write_text("".join(records))
    _write_bed(
        directory / "ctcf_sites.bed",
        simulation.sites,
        score=np.zeros(len(simulation.sites), int),
        strand=_format_strands(simulation.strand),
    )
    for name, cell in simulation.cells.items():
        columns = build_coordinate_columns(cell.enhancers, cell.promoters) | {"label": cell.label}
        _write_tsv(directory / f"{name}.tsv", [pa.table(columns)])
        for track, (peaks, signal) in cell.tracks.items():
            _write_bed(directory / f"{name}.{track}.bed", peaks, score=signal)
        rows = "".join(f"{track},{name}.{track}.bed\n" for track in cell.tracks)
        (directory / f"{name}.tracks.csv").write_text(f"name,filename\n{rows}")
        bodies, strands, (peaks, signal) = simulate_genes(cell.tracks["H3K4me3"][0], seed=0)
        _write_genes(directory / f"{name}.genes.bed", bodies, strands)
        _write_bed(directory / f"{name}.ATAC.bed", peaks, score=signal)


def _write_clusters(clusters: SimulatedClusters, directory: Path) -> None:
    """Write the genes, the single-cell files, a sheet of each cluster's peaks, and the variants."""
    _write_genes(directory / "genes.bed", clusters.genes, clusters.strand)
    _write_bed(directory / "peaks.bed", clusters.peaks)
    barcodes = np.array(["".join(bases) * 4 + "-1" for bases in product("ACGT", repeat=4)])
    _write_bed(
        directory / "fragments.tsv",
        clusters.fragments,
        name=barcodes[clusters.fragment_cells],
        count=np.ones(len(clusters.fragments), int),
    )
    cell_columns = {
        "barcode": barcodes[: len(clusters.cell_clusters)],
        "cluster": np.take(_CLUSTERS, clusters.cell_clusters),
    }
    _write_tsv(directory / "barcodes.tsv", [pa.table(cell_columns)])
    for name, signal in zip(_CLUSTERS, clusters.signal):
        _write_bed(directory / f"{name}.ATAC.bed", clusters.peaks, score=signal)
    rows = "".join(f"{name},ATAC,{name}.ATAC.bed\n" for name in _CLUSTERS)
    (directory / "samples.csv").write_text(f"sample,name,filename\n{rows}")
    variant_columns = {
        "region": [f"locus{index + 1}" for index in clusters.credible_sets],
        "variant": [f"variant{index + 1}" for index in range(len(clusters.variants))],
        "chr": clusters.variants.chrom,
        "pos": clusters.variants.end,
        "variable_prob": clusters.posteriors,
        "cs": np.ones(len(clusters.variants), int),
    }
    _write_tsv(directory / "susie.tsv", [pa.table(variant_columns)])


def write_demo_data(directory: Path, seed: int) -> None:
    """Simulate and write every input of the demo."""
    simulation = simulate_dataset(CELLS, 35, 24, seed)
    write_simulation(simulation, directory)
    promoters, _ = simulation.cells[CELLS[-1]].tracks["H3K4me3"]
    _write_clusters(simulate_clusters(promoters, len(_CLUSTERS), seed), directory)


def _prepare_directory(directory: Path, seed: int) -> None:
    """Create the directory, which must be new, empty, or that of an earlier demo with `seed`."""
    marker_path = directory / _MARKER_FILE
    marker_text = f"Simulated by `epitool demo` with seed {seed}.\n"
    require(
        not directory.exists()
        or (directory.is_dir() and not any(directory.iterdir()))
        or (marker_path.is_file() and marker_path.read_text() == marker_text),
        f"{directory} already contains other files. Pass a new or empty directory.",
        code="output_exists",
    )
    directory.mkdir(parents=True, exist_ok=True)
    marker_path.write_text(marker_text)


def _predict_loops(run: str, cell: str, directory: Path, store: StorePath) -> None:
    data_directory = directory / "data"
    candidates_path = directory / "candidates.tsv"
    candidates = pairs(
        data_directory / f"{cell}.H3K27ac.bed",
        data_directory / f"{cell}.H3K4me3.bed",
        max_distance=250_000,
    )
    _write_tsv(candidates_path, candidates)
    loops = predict(
        run,
        candidates_path,
        store=store,
        tracks=data_directory / f"{cell}.tracks.csv",
        ctcf_sites=data_directory / "ctcf_sites.bed",
    )
    _write_tsv(directory / "loops.tsv", loops)


def _link_clusters(directory: Path, store: StorePath) -> None:
    data_directory = directory / "data"
    genes = data_directory / "genes.bed"
    samples = data_directory / "samples.csv"
    variants = data_directory / "susie.tsv"

    log_info(f"6/9 link: the genes that {_CLUSTERS[0]}'s peaks regulate, in links.tsv")
    links = link(data_directory / f"{_CLUSTERS[0]}.ATAC.bed", genes, store=store)
    _write_tsv(directory / "links.tsv", links)

    log_info("7/9 compare: each cluster's specific genes, from fragments, in specific_genes.tsv")
    specific_genes = compare_samples(
        peaks=data_directory / "peaks.bed",
        fragments=data_directory / "fragments.tsv",
        clusters=data_directory / "barcodes.tsv",
        genes=genes,
        by="gene",
        store=store,
    )
    _write_tsv(directory / "specific_genes.tsv", specific_genes)

    log_info("8/9 prioritize, enrich: credible sets, in variant_genes.tsv and enrichment.tsv")
    variant_genes = prioritize_genes(variants, samples=samples, genes=genes, top=3)
    _write_tsv(directory / "variant_genes.tsv", variant_genes)
    _write_tsv(directory / "enrichment.tsv", compute_enrichment(variants, samples, genes=genes))


def demo(
    folder: FilePath = "epitool-demo", *, store: StorePath = None, seed: int = 0
) -> RowList[AuditRow]:
    """Simulate a small genome and three cell lines, and run every stage on them.

    Parameters
    ----------
    folder : path
        A new or empty directory for the files, the store and the report.
    store : path, optional
        The store. Default: "epitool.zarr" in `folder`.
    seed : int
        The seed of the simulation.

    Returns
    -------
    RowList
        The audits of a CNN on a leaking split and on a clean one, and of the context model.
    """
    check_range("seed", seed)
    directory = Path(folder)
    _prepare_directory(directory, seed)
    data_directory = directory / "data"
    store = store or directory / "epitool.zarr"
    training_cell, _, unseen_cell = CELLS
    random_training = Training([training_cell], split="random")
    chromosome_training = Training([training_cell], split="chromosome", fold=0)

    log_info(f"1/9 Simulating three cell lines, single cells and variants, in {data_directory}")
    with locate_write_errors(data_directory):
        write_demo_data(data_directory, seed)

    log_info("2/9 convert, features, overlap at threshold 0.2, augment")
    for cell in CELLS:
        convert(
            data_directory / f"{cell}.tsv",
            store=store,
            genome=data_directory / "genome.fa",
            enhancer_length=_WINDOW_LENGTH,
            promoter_length=_WINDOW_LENGTH,
        )
        compute_features(
            "context",
            store=store,
            cells=[cell],
            tracks=data_directory / f"{cell}.tracks.csv",
            ctcf_sites=data_directory / "ctcf_sites.bed",
        )
    overlap([0.2], store=store)
    augment(store=store, cells=[training_cell], split="chromosome")

    log_info("3/9 train: a small CNN on the papers' random split, and on held-out chromosomes")
    rows = [
        *train("cnn", random_training, store=store, network=_SMALL_CNN),
        *train("cnn", chromosome_training, store=store, network=_SMALL_CNN),
    ]

    log_info("4/9 train with pre-training, for one epoch; the context model; a propensity baseline")
    one_epoch = replace(_SMALL_CNN, epochs=1, pretrain_epochs=1)
    train("cnn", chromosome_training, store=store, protocol="pretrain-others", network=one_epoch)
    rows += train("context", chromosome_training, store=store, trees=TreeSettings(trees=30))
    runs = [row["run"] for row in rows]
    [baseline] = propensity(["nearest"], random_training, store=store)

    log_info(f"5/9 pairs | predict: the loops of {unseen_cell}, in loops.tsv")
    _predict_loops(runs[-1], unseen_cell, directory, store)

    _link_clusters(directory, store)

    log_info(f"9/9 audit, and report: open {directory / 'report.html'}")
    write_report([*runs, baseline["run"]], directory / "report.html", store=store, replace=True)
    return RowList.from_dicts(row for run in runs for row in audit(run, store=store))
