"""The formats that a user declares reach the readers."""

from pathlib import Path

import epitool
from epitool.sample.inputs import open_sample_files, read_sample
from tests.formats.writing import write_table
from tests.support import expect_error, to_columns

COUNTS = "chr start end liver lung\nchr1 1000 1500 7 90\nchr1 5000 5500 30 2"


def read_inputs(**inputs):
    with open_sample_files(**inputs) as files:
        return read_sample(files)


def test_read_sample_applies_formats_of_peaks_and_genes():
    sample = read_inputs(
        peaks=write_table("counts", COUNTS),
        peaks_format="signal=lung",
        genes=write_table("genes", "chr1 1000 3200 GA 0 +\nchr1 8000 10200 GB 0 -"),
        genes_format="upstream=2000",
    )
    assert sample.candidate_peaks.signal.tolist() == [90, 2]
    assert sample.reference.genes.site.tolist() == [3000, 8199]


def test_read_sample_applies_format_of_each_manifest_row():
    write_table("counts", COUNTS)
    write_table("reads.bed", "chr1 1000 1050\nchr1 1020 1070")
    rows = "A,counts,signal=liver\nB,counts,signal=lung\nC,reads.bed,reads\n"
    Path("tracks.csv").write_text("name,filename,format\n" + rows)
    tracks = read_inputs(tracks="tracks.csv").tracks
    assert [tracks[name].peaks.signal.tolist() for name in "AB"] == [[7, 30], [90, 2]]
    assert tracks["C"].read_count == 2


def test_open_sample_files_rejects_format_without_file():
    with expect_error("missing_input", "`genes_format`"):
        read_inputs(genes_format="exons")


def test_pairs_applies_formats():
    enhancers = write_table("enhancers", "chr1 1001 1500")
    genes = write_table("genes", "chr1 50000 52000 GA 0 -")
    formats = {"enhancers_format": "1-based", "promoters_format": "genes"}
    columns = to_columns(epitool.pairs(enhancers, genes, **formats))
    assert (columns["enhancer_start"][0], columns["promoter_start"][0]) == (1000, 51999)
