"""The `sh` blocks of docs/tutorials, run by Bash on the demo's data.

In that shell, `epitool` is a function that passes its arguments to the test's process, which saves
an interpreter's start per command. `fetch` is parsed but downloads nothing. The scripts of
examples/ only have to exist, since tests/test_examples.py runs them.
"""

import contextlib
import gzip
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import epitool
from epitool.api.demo import CELLS, write_demo_data
from epitool.cli.app import run_command_line
from tests.support import ROOT, TINY_OPTIONS

TUTORIAL_DIRECTORY = ROOT / "docs/tutorials"
K562_PEAKS = "epitool-data/tracks/K562/wgEncodeAwgDnaseUwdukeK562UniPk.narrowPeak.gz"
# The simulated genome is not human, so the built-in genes do not match its peaks.
SIMULATED_GENES = {"--peaks": ["--genes=genes.bed"]}
FEW_TREES = ["--trees=5"]
SHELL_PRELUDE = r"""
set -euo pipefail
exec 3<&0 4>&1 </dev/null >/dev/null
epitool() {
    local call_directory
    call_directory=$(mktemp -d "$PWD/call.XXXXXX")
    printf '%s\0' "$@" > "$call_directory/arguments"
    cat > "$call_directory/stdin"
    echo "$call_directory" >&4
    read -r <&3
    cat "$call_directory/stdout"
}
examples/cnn_paper.sh() { test -x "$SOURCE_ROOT/$FUNCNAME"; }
examples/propensity_paper.sh() { test -x "$SOURCE_ROOT/$FUNCNAME"; }
"""


def extract_shell_blocks(tutorial):
    text = (TUTORIAL_DIRECTORY / f"{tutorial}.md").read_text()
    return re.findall(r"^```sh\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def serve_call(call_directory, extra_options):
    """Run one call of the shell's function, and check that it succeeds and prints a result."""
    arguments = (call_directory / "arguments").read_text().split("\0")[:-1]
    arguments = [str(call_directory / "stdin") if word == "-" else word for word in arguments]
    options = [option for word in arguments for option in extra_options.get(word, [])]
    arguments += [option for option in options if option.partition("=")[0] not in arguments]
    output_path = call_directory / "stdout"
    with output_path.open("w") as output_file, contextlib.redirect_stdout(output_file):
        exit_code = run_command_line(arguments)
    assert exit_code == 0, arguments
    assert arguments[0] == "fetch" or len(output_path.read_text().splitlines()) > 1, arguments


def run_tutorial(tutorial, extra_options=None):
    """Run the blocks in one shell. A command gains the `extra_options` of each of its words."""
    script = SHELL_PRELUDE + "".join(extract_shell_blocks(tutorial))
    with subprocess.Popen(
        ["bash", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"SOURCE_ROOT": str(ROOT)},
    ) as shell:
        for line in shell.stdout:
            serve_call(Path(line.rstrip("\n")), extra_options or {})
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_table(name, table, header=True):
    write_file(name, table.to_csv(sep="\t", index=False, header=header))


def write_chain(name, blocks):
    """Write a chain for each (source contig, source start, target contig, length)."""
    write_file(
        name,
        "".join(
            f"chain 1 {source} 250000000 + {start} {start + length} "
            f"{target} {length} + 0 {length} {index}\n{length}\n\n"
            for index, (source, start, target, length) in enumerate(blocks, 1)
        ),
    )


class DemoFiles:
    """Writes the demo's inputs under the names, and in the formats, that the tutorials use."""

    def __init__(self, directory):
        self.directory = directory

    def copy_file(self, source, name):
        write_file(name, (self.directory / source).read_bytes())

    def read_table(self, source, **options):
        return pd.read_csv(self.directory / source, sep="\t", **options)

    def write_narrow_peaks(self, source, name):
        peaks = self.read_table(source, names=["chrom", "start", "end", "name", "signal"])
        signal = peaks.pop("signal")
        write_table(name, peaks.assign(score=0, strand=".", signal=signal, p=-1, q=-1, x=-1), False)

    def write_manifest(self, name, cell, tracks=("CTCF", "RAD21", "H3K27ac")):
        rows = "".join(f"{track},{self.directory}/{cell}.{track}.bed\n" for track in tracks)
        write_file(name, f"name,filename\n{rows}")

    def write_genes(self, symbol):
        """Write genes.bed, with `symbol` as the name of a gene that is specific to a cluster."""
        genes = self.directory / "genes.bed"
        ranked = epitool.compare_samples(self.directory / "samples.csv", genes=genes, by="gene")
        top_gene = ranked.to_pandas().query("group == 'cluster1'")["gene"].iloc[0]
        write_file("genes.bed", genes.read_text().replace(f"\t{top_gene}\t", f"\t{symbol}\t"))

    def write_screen(self, name):
        """Write a CRISPR benchmark whose labels are drawn from ABC's scores, which are returned."""
        peaks, genes = self.directory / "gamma.ATAC.bed", self.directory / "gamma.genes.bed"
        scores = epitool.link(
            peaks, genes, model="abc", everything=True, max_distance=10_000, style="e2g"
        ).to_pandas()
        pairs = scores[scores["DistanceToTSS"] > 2000]
        columns = {
            "chrom": pairs["chr"],
            "chromStart": pairs["start"],
            "chromEnd": pairs["end"],
            "chrTSS": pairs["chr"],
            "startTSS": pairs["TargetGeneTSS"],
            "endTSS": pairs["TargetGeneTSS"] + 1,
            "measuredGeneSymbol": pairs["TargetGene"],
            "CellType": "K562",
            "Regulated": np.random.default_rng(0).random(len(pairs)) < 3 * pairs["Score"],
        }
        write_table(name, pd.DataFrame(columns))
        return scores.assign(CellType="K562")


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo_data(directory, seed=0)
    return DemoFiles(directory)


@pytest.fixture(autouse=True)
def _skip_downloads(monkeypatch):
    monkeypatch.setattr(epitool, "fetch", lambda *arguments, **options: [])


def test_every_tutorial_with_commands_is_run():
    tutorials = {path.stem for path in TUTORIAL_DIRECTORY.glob("*.md")}
    tested = set(re.findall(r'run_tutorial\(\s*"([\w-]+)"', Path(__file__).read_text()))
    assert set(filter(extract_shell_blocks, tutorials)) == tested


def test_link_my_peaks(demo_files):
    demo_files.write_narrow_peaks("cluster1.ATAC.bed", K562_PEAKS)
    demo_files.write_manifest("epitool-data/tracks/K562/core.csv", "gamma")
    demo_files.write_genes("GATA1")
    run_tutorial("link-my-peaks", SIMULATED_GENES)
    assert Path("GATA1.pdf").read_bytes().startswith(b"%PDF")


def test_compare_my_clusters(demo_files):
    demo_files.copy_file("peaks.bed", "outs/peaks.bed")
    demo_files.copy_file("fragments.tsv", "outs/fragments.tsv.gz")
    cells = demo_files.read_table("barcodes.tsv", names=["Barcode", "Cluster"], header=0)
    write_file(
        "outs/analysis/clustering/graphclust/clusters.csv",
        cells.to_csv(index=False).replace(",cluster", ","),
    )
    demo_files.write_genes("IRF8")
    run_tutorial("compare-my-clusters", SIMULATED_GENES)
    assert set(pd.read_csv("IRF8.tsv", sep="\t")["group"]) == {"B"}


def test_link_my_variants(demo_files):
    demo_files.write_narrow_peaks("cluster1.ATAC.bed", K562_PEAKS)
    # The chain lifts the lead variant of each of the tutorial's sets onto a simulated variant.
    sources = [("chr1", 3_774_964), ("chr1", 42_961_547), ("chr22", 37_066_896)]
    targets = demo_files.read_table("susie.tsv").drop_duplicates("chr").itertuples()
    blocks = [
        (contig, position - target.pos, target.chr, 2_000_000)
        for (contig, position), target in zip(sources, targets)
    ]
    write_chain("epitool-data/chain/hg38ToHg19.over.chain.gz", blocks)
    demo_files.copy_file("genes.bed", "genes.bed")
    run_tutorial("link-my-variants", SIMULATED_GENES)
    assert "TMPRSS6" in Path("genes.tsv").read_text()
    assert "rs710218" in Path("links.tsv").read_text()


def test_referee_scores(demo_files):
    rng = np.random.default_rng(0)
    pairs = demo_files.read_table("alpha.tsv", nrows=800)
    pairs["fold"] = rng.integers(3, size=len(pairs))
    write_table("benchmark.tsv", pairs)
    write_table("predictions.tsv", pairs.assign(probability=rng.random(len(pairs))))
    write_table("abc.GRCh38.tsv.gz", demo_files.write_screen("screen.GRCh38.tsv.gz"))
    run_tutorial("referee-scores")
    assert any(Path("figures").iterdir())


def test_reproduce_the_papers(demo_files):
    for cell, name in zip(CELLS, ("IMR90", "K562")):
        pairs = demo_files.read_table(f"{cell}.tsv", nrows=1200)[::4]
        write_file(f"epitool-data/targetfinder/{name}.hg19.csv", pairs.to_csv(index=False))
    demo_files.copy_file("genome.fa", "epitool-data/hg19.2bit")
    run_tutorial(
        "reproduce-the-papers",
        {"train": TINY_OPTIONS, "--pretrain-others": ["--pretrain-epochs=1"]},
    )
    assert epitool.info("control", store="control.zarr")[0]["model"] == "cnn"


def test_train_on_a_screen(demo_files):
    demo_files.write_screen("data/crispr/K562.GRCh38.tsv.gz")
    blocks = [(f"chr{number}", 0, f"chr{number}", 2_000_000) for number in range(1, 36)]
    write_chain("data/chain/hg38ToHg19.over.chain.gz", blocks)
    demo_files.write_manifest("data/tracks/K562/core.csv", "gamma", ["ATAC"])
    demo_files.copy_file("gamma.genes.bed", "data/genes/CollapsedGeneBounds.hg19.bed.gz")
    demo_files.write_narrow_peaks("gamma.ATAC.bed", "atac.narrowPeak")
    demo_files.copy_file("gamma.genes.bed", "genes.gtf")
    run_tutorial("train-on-a-screen", {"--all-data": FEW_TREES})
    assert epitool.info("mine.epitool")[0]["model"] == "regulation"


def test_train_on_my_loops_and_share_a_model(demo_files):
    """The second tutorial continues in the store of the first."""
    for cell, name in zip(CELLS, ("GM12878", "K562")):
        demo_files.write_narrow_peaks(f"{cell}.H3K27ac.bed", f"{name}.dnase.narrowPeak.gz")
        demo_files.write_manifest(f"{name}.tracks.csv", cell)
    demo_files.copy_file("alpha.H3K4me3.bed", "promoters.bed")
    loops = demo_files.read_table("alpha.tsv").head(2000).query("label == 1").iloc[:, :6]
    write_table("GM12878.loops.txt.gz", loops, header=False)
    demo_files.copy_file("genome.fa", "hg19.2bit")
    run_tutorial("train-on-my-loops", {"train": FEW_TREES})

    demo_files.copy_file("gamma.tsv", "pairs.tsv")
    demo_files.copy_file("ctcf_sites.bed", "ctcf_sites.bed")
    demo_files.copy_file("gamma.genes.bed", "genes.gtf")
    demo_files.write_narrow_peaks("gamma.ATAC.bed", "atac.narrowPeak")
    demo_files.write_manifest("tracks.csv", "gamma")
    run_tutorial("share-a-model", {"train": FEW_TREES})
    assert pd.read_csv("scored.tsv", sep="\t")["score"].between(0, 1).all()
