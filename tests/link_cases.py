"""Changes to a sample's files that `link` must tolerate or refuse.

Each case takes a `CaseRunner`, asserts the expected result, and returns what it measured.
tests/api/test_link_robustness.py runs the cases on a simulation, and tests/tools/link_robustness.py
on real samples. Counts are of distal links, over 2 kb from the start site.
"""

import contextlib
import io
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from epitool.cli.app import run_command_line
from epitool.genome.assemblies import get_assembly
from epitool.genome.intervals import GlobalCoordinates, Intervals, has_overlap
from epitool.sample.builtin import read_builtin_genes

LINK_KEY = ["enhancer_chrom", "enhancer_start", "gene"]
MAX_RATIO = 1.5


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    links: pd.DataFrame
    stderr: str

    @property
    def distal_links(self):
        assert self.exit_code == 0, self.stderr
        return self.links[self.links["distance"] > 2000]

    @property
    def link_keys(self):
        return set(self.distal_links[LINK_KEY].itertuples(index=False))

    @property
    def codes(self):
        return re.findall(r"\[([a-z_0-9]+)\]$", self.stderr, re.MULTILINE)


def load_builtin_genes(assembly, contigs):
    genes = read_builtin_genes(assembly)
    table = pd.DataFrame(
        {
            "chrom": genes.body.chrom,
            "start": genes.body.start,
            "end": genes.body.end,
            "name": genes.symbol,
            "score": 0,
            "strand": np.where(genes.strand < 0, "-", "+"),
        }
    )
    return table[genes.is_coding & table["chrom"].isin(contigs)].reset_index(drop=True)


def get_start_sites(genes):
    return np.where(genes["strand"] == "-", genes["end"] - 1, genes["start"])


def build_peaks(chrom, summit, signal, width=300):
    """Build the table of peaks that the cases change. `summit` is a chromosome position."""
    start = np.asarray(summit) - width // 3
    return pd.DataFrame(
        {"chrom": chrom, "start": start, "end": start + width, "signal": signal, "summit": summit}
    )


def is_near(peaks, chrom, start, end):
    get_spans = GlobalCoordinates().get_spans
    return has_overlap(
        get_spans(Intervals.from_columns(peaks["chrom"], peaks["start"], peaks["end"])),
        get_spans(Intervals.from_columns(chrom, start, end)),
    )


def write_table(table, path):
    table.to_csv(path, sep="\t", header=False, index=False)
    return path


def write_narrow_peaks(peaks, path):
    columns = peaks[["chrom", "start", "end"]].assign(name=".", score=0, strand=".")
    offset = peaks["summit"] - peaks["start"]
    return write_table(columns.assign(signal=peaks["signal"], p=-1, q=-1, offset=offset), path)


def run_link(*arguments):
    """Run the command in this process, which saves its startup time."""
    stderr = io.StringIO()
    with (
        tempfile.TemporaryFile("w+") as stdout,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        exit_code = run_command_line(["link", *map(str, arguments)])
        stdout.seek(0)
        text = stdout.read()
    links = (
        pd.read_csv(io.StringIO(text), sep="\t", dtype={"enhancer_chrom": str}) if text else None
    )
    return CommandResult(exit_code, links, stderr.getvalue())


@dataclass(frozen=True)
class CaseRunner:
    """A whole sample, or whole chromosomes of it. Files are written to the working directory."""

    peaks: pd.DataFrame  # as from `build_peaks`
    assembly: str
    other_peaks: pd.DataFrame  # of another cell type
    ctcf_peaks: pd.DataFrame
    h3k27ac_peaks: pd.DataFrame

    @cached_property
    def genes(self):
        return load_builtin_genes(self.assembly, self.peaks["chrom"].unique())

    @cached_property
    def reference(self):
        return self.link(self.peaks)

    @cached_property
    def anonymous_genes(self):
        return self.genes.assign(name=[f"gene{row}" for row in range(len(self.genes))])

    @cached_property
    def anonymous_reference(self):
        """The links without a known assembly or species."""
        return self.link_renamed(self.anonymous_genes, "contig_{}".format)

    def link(self, peaks, *arguments, genes=None):
        if isinstance(peaks, pd.DataFrame):
            peaks = write_narrow_peaks(peaks, "peaks.narrowPeak")
        if genes is not None:
            arguments = (*arguments, "--genes", write_table(genes, "genes.bed"))
        return run_link("--peaks", peaks, *arguments)

    def link_renamed(self, genes, rename_contig, *arguments):
        peaks = self.peaks.assign(chrom=self.peaks["chrom"].map(rename_contig))
        genes = genes.assign(chrom=genes["chrom"].map(rename_contig))
        return self.link(peaks, *arguments, genes=genes)

    def link_reads(self, depth, seed=0, is_included=True):
        """Draw fragments in proportion to the signal. `depth` is per 18,500 coding genes."""
        weights = np.sort(self.peaks["signal"].rank(method="first", ascending=False) ** -0.75)
        weights = weights[self.peaks["signal"].rank(method="first").astype(int) - 1]
        count = round(depth * len(self.genes) / 18_500)
        counts = np.random.default_rng(seed).multinomial(count, weights / weights.sum())
        rows = self.peaks.iloc[np.repeat(np.arange(len(counts)), counts * is_included)]
        fragments = rows[["chrom"]].assign(
            start=rows["summit"] - 40, end=rows["summit"] + 40, barcode="ACGTACGTACGT-1", count=1
        )
        write_table(fragments.sort_values(["chrom", "start"]), "fragments.tsv")
        Path("reads.csv").write_text("name,filename\nATAC,fragments.tsv\n")
        return self.link(self.peaks, "--tracks", "reads.csv")


def check_ratio(result, reference_count):
    ratio = len(result.distal_links) / reference_count
    assert 1 / MAX_RATIO <= ratio <= MAX_RATIO, f"{ratio:.2f} times the links"
    return f"{ratio:.2f}"


def check_refusal(result, code, remedy):
    assert result.exit_code == 1, f"accepted, with {len(result.distal_links):,} links"
    assert result.codes[-1] == code and remedy in result.stderr, result.stderr
    return "refused"


def check_same_links(result, reference):
    assert result.exit_code == 0, result.stderr
    pd.testing.assert_frame_equal(result.links, reference.links)
    return "identical"


def silence_genes_by_expression(runner):
    is_silent = np.arange(len(runner.genes)) % 3 == 0
    table = runner.genes[["name"]].assign(tpm=np.where(is_silent, 0, 50))
    result = runner.link(runner.peaks, "--expression", write_table(table, "rna.tsv"))
    is_silent_link = result.distal_links["gene"].isin(runner.genes["name"][is_silent])
    assert len(result.distal_links) and not is_silent_link.any()
    return "none"


def use_constant_score(runner):
    summit = runner.peaks["summit"]
    table = runner.peaks[["chrom"]].assign(start=summit - 250, end=summit + 251, name=".", score=7)
    result = runner.link(write_table(table, "constant.bed"))
    assert "with signal" in result.stderr, result.stderr
    return check_ratio(result, len(runner.reference.distal_links))


def use_bed3(runner):
    result = runner.link(write_table(runner.peaks[["chrom", "start", "end"]], "plain.bed"))
    assert "with signal" in result.stderr, result.stderr
    return check_ratio(result, len(runner.reference.distal_links))


def use_negative_log_signal(runner):
    signal = np.log2((runner.peaks["signal"] + 1) / runner.peaks["signal"].quantile(0.9) / 1.013)
    return check_same_links(runner.link(runner.peaks.assign(signal=signal)), runner.reference)


def use_raw_p_values(runner):
    p_values = 10 ** (-50 * runner.peaks["signal"] / runner.peaks["signal"].max())
    table = runner.peaks[["chrom", "start", "end"]].assign(name=".", score=p_values)
    return check_refusal(runner.link(write_table(table, "p.bed")), "reversed_signal", "-log10")


def list_every_third_gene(runner):
    genes = runner.genes[::3]
    links = runner.reference.distal_links
    ratio = len(runner.link(runner.peaks, genes=genes).distal_links) / sum(
        links["gene"].isin(genes["name"])
    )
    assert 0.9 <= ratio <= 1.1, ratio
    return f"{ratio:.2f}"


def list_every_third_gene_of_unknown_assembly(runner):
    result = runner.link_renamed(runner.anonymous_genes[::3], "contig_{}".format)
    return check_refusal(result, "gene_subset", "--gene")


def keep_every_eighth_peak(runner):
    peaks = runner.peaks[::8]
    control = runner.link(peaks, "--no-validate", "--assembly", runner.assembly)
    assert control.exit_code == 0 and "peak_subset" in control.codes, control.stderr
    # So few promoters may not identify the assembly, which is another refusal.
    unnamed = runner.link(peaks)
    assert unnamed.exit_code == 1 and "--regions" in unnamed.stderr, unnamed.stderr
    result = runner.link(peaks, "--assembly", runner.assembly)
    return check_refusal(result, "peak_subset", "--regions")


def keep_differential_peaks(runner):
    other = runner.other_peaks
    peaks = runner.peaks[~is_near(runner.peaks, other["chrom"], other["start"], other["end"])]
    return check_refusal(runner.link(peaks, genes=runner.genes), "peak_subset", "--regions")


def keep_distal_peaks(runner):
    sites = get_start_sites(runner.genes)
    peaks = runner.peaks[~is_near(runner.peaks, runner.genes["chrom"], sites - 2000, sites + 2000)]
    result = runner.link(peaks, "--assembly", runner.assembly)
    return check_refusal(result, "peak_subset", "--regions")


def keep_reads_of_region(runner):
    is_included = runner.peaks["summit"] < runner.peaks["summit"].quantile(0.3)
    result = runner.link_reads(5_000_000, is_included=is_included.to_numpy())
    return check_refusal(result, "peak_subset", "--regions")


def keep_whole_region(runner):
    chrom, center = runner.peaks.iloc[len(runner.peaks) // 3][["chrom", "summit"]]
    is_inside = (runner.peaks["chrom"] == chrom) & (abs(runner.peaks["summit"] - center) < 2e6)
    result = runner.link(runner.peaks[is_inside], "--assembly", runner.assembly)
    assert len(result.distal_links)
    return "accepted"


def name_assembly_by_alias(runner):
    assembly = get_assembly(runner.assembly)
    for alias in (f"{assembly.official_name}.p13", assembly.aliases[-1]):
        check_same_links(runner.link(runner.peaks, "--assembly", alias), runner.reference)
    return "identical"


def name_assembly_hs1(runner):
    lengths = get_assembly("hs1").contig_lengths
    limits = [
        table["chrom"].str.removeprefix("chr").map(lengths)
        for table in (runner.peaks, runner.genes)
    ]
    peaks = runner.peaks[runner.peaks["end"] < limits[0]]
    genes = runner.genes[runner.genes["end"] < limits[1]]
    result = runner.link(peaks, "--assembly", "hs1", genes=genes)
    assert "unvalidated_species" not in result.codes, result.stderr
    return check_ratio(result, len(runner.link(peaks, genes=genes).distal_links))


def add_weak_peaks_on_small_contigs(runner):
    y_genes = load_builtin_genes(runner.assembly, ["chrY"])
    y_genes = y_genes[y_genes["name"].isin(["SRY", "DDX3Y"])]
    alt_gene = y_genes[:1].assign(chrom="chr6_alt", start=200_000, end=220_000, name="ALT1")
    genes = pd.concat([y_genes, alt_gene])
    signal = np.sort(runner.peaks["signal"])[:25]
    added = [
        build_peaks(chrom, site + 4000 * np.arange(-12, 13), signal)
        for chrom, site in zip(genes["chrom"], get_start_sites(genes))
    ]
    result = runner.link(pd.concat([runner.peaks, *added]), genes=pd.concat([runner.genes, genes]))
    link_count = result.distal_links["gene"].isin(genes["name"]).sum()
    assert link_count == 0, f"{link_count} links"
    return "none"


def _cut_into_scaffolds(runner, peak_scaffolds, gene_scaffolds, offsets):
    """Link after moving each peak and gene to its scaffold. `offsets` are the scaffolds' starts."""

    def move_rows(table, scaffolds, columns):
        moved = {name: np.maximum(table[name] - offsets[scaffolds], 0) for name in columns}
        return table.assign(chrom=[f"scaffold_{index}" for index in scaffolds], **moved)

    peaks = move_rows(runner.peaks, peak_scaffolds, ["start", "end", "summit"])
    genes = move_rows(runner.anonymous_genes, gene_scaffolds, ["start", "end"])
    return runner.link(peaks, genes=genes)


def _check_scaffolds(runner, get_bounds):
    """Cut each chromosome at `get_bounds(summits)`, and compare on the pairs that remain."""
    contigs = runner.peaks["chrom"].unique()
    contig_offsets = dict(zip(contigs, np.arange(len(contigs)) << 32))
    summits = runner.peaks.groupby("chrom")["summit"]
    bounds = np.concatenate(
        [contig_offsets[name] + get_bounds(np.sort(summits.get_group(name))) for name in contigs]
    )

    def find_scaffolds(chrom, positions):
        return np.searchsorted(bounds, chrom.map(contig_offsets) + positions, "right") - 1

    result = _cut_into_scaffolds(
        runner,
        find_scaffolds(runner.peaks["chrom"], runner.peaks["summit"]),
        find_scaffolds(runner.genes["chrom"], get_start_sites(runner.genes)),
        bounds % 2**32,
    )
    links = runner.anonymous_reference.distal_links
    chrom = links["enhancer_chrom"].str.removeprefix("contig_")
    enhancers = find_scaffolds(chrom, (links["enhancer_start"] + links["enhancer_end"]) // 2)
    return check_ratio(result, sum(enhancers == find_scaffolds(chrom, links["promoter_start"])))


def cut_into_2_mb_scaffolds(runner):
    return _check_scaffolds(runner, lambda summits: np.arange(0, summits[-1], 2_000_000))


def cut_into_200_kb_scaffolds(runner):
    return _check_scaffolds(runner, lambda summits: np.arange(0, summits[-1], 200_000))


def cut_into_scaffolds_of_three_peaks(runner):
    def get_bounds(summits):
        return np.append(0, (summits[2:-1:3] + summits[3::3]) // 2)

    return _check_scaffolds(runner, get_bounds)


def use_uppercase_symbols_and_numbered_contigs(runner):
    genes = runner.anonymous_genes.assign(name=runner.anonymous_genes["name"].str.upper())
    number_by_contig = {name: index for index, name in enumerate(runner.peaks["chrom"].unique())}
    expected = np.sort(runner.anonymous_reference.links["score"])
    for first_number in (4, 19, 23):
        names = {name: str(first_number + 30 * index) for name, index in number_by_contig.items()}
        result = runner.link_renamed(genes, names.get, "--assembly", "bosTau9")
        np.testing.assert_array_equal(np.sort(result.links["score"]), expected)
    return "identical"


def use_shallow_reads(runner):
    for depth in (2000, 50_000, 300_000):
        check_refusal(runner.link_reads(depth), "shallow_sample", "--no-validate")
    first, second = (runner.link_reads(3_000_000, seed).link_keys for seed in (1, 2))
    shared_fraction = len(first & second) / len(first)
    assert shared_fraction > 2 / 3, shared_fraction
    return f"refused; {shared_fraction:.0%} shared at 3 million"


def use_promoter_windows_as_genes(runner):
    sites = get_start_sites(runner.genes)
    is_reverse = runner.genes["strand"] == "-"
    site_by_gene = dict(zip(runner.genes["name"], sites))
    outcomes = []
    for upstream, downstream in ((2000, 200), (3000, 3000)):
        start = sites - np.where(is_reverse, downstream - 1, upstream)
        windows = runner.genes.assign(start=start, end=start + upstream + downstream)
        result = runner.link(runner.peaks, genes=windows)
        if result.exit_code:
            assert "promoter" in result.stderr.splitlines()[-1].lower(), result.stderr
        else:
            errors = abs(result.links["promoter_start"] - result.links["gene"].map(site_by_gene))
            assert (errors <= 1).mean() > 0.99, f"median error {errors.median():.0f} bases"
        outcomes.append("refused" if result.exit_code else "right starts")
    return ", ".join(dict.fromkeys(outcomes))


def add_one_peak_for_abc(runner):
    """The sample's own elements are used as given, with or without a peak that is not one."""
    peaks = runner.peaks.sort_values(["chrom", "summit"])
    peaks = peaks[peaks["summit"].diff().abs() > 500]
    elements = peaks.assign(start=peaks["summit"] - 250, end=peaks["summit"] + 250)
    added = build_peaks(["chr18"], [5_000_000], elements["signal"].median(), 200)
    results = [
        runner.link(table, "--model", "abc") for table in (elements, pd.concat([elements, added]))
    ]
    assert all("as given" in result.stderr for result in results)
    before, after = (result.link_keys for result in results)
    changed_count = len(before ^ {key for key in after if key[0] != "chr18"})
    assert changed_count <= 0.005 * len(before), f"{changed_count} of {len(before)} links differ"
    return f"{changed_count} of {len(before):,} differ"


def name_assay_for_abc(runner):
    write_narrow_peaks(runner.peaks, "peaks.narrowPeak")
    for assay, threshold in (("ATAC", 0.013), ("DNase", 0.016)):
        Path("assay.csv").write_text(f"name,filename\n{assay},peaks.narrowPeak\n")
        result = run_link("--tracks", "assay.csv", "--model", "abc")
        assert threshold <= result.distal_links["score"].min() < 1.05 * threshold
    return "0.013, 0.016"


def repeat_option_and_add_manifest_column(runner):
    path = write_narrow_peaks(runner.peaks, "peaks.narrowPeak")
    Path("extra.csv").write_text(f"name,filename,weight\nATAC,{path},2\n")
    assert run_link("--peaks", path, "--peaks", path).exit_code == 2
    assert run_link("--tracks", "extra.csv", "--tracks", "extra.csv").exit_code == 2
    return check_refusal(run_link("--tracks", "extra.csv"), "unknown_column", "weight")


def use_ctcf_peaks(runner):
    result = runner.link(runner.ctcf_peaks, "--assembly", runner.assembly)
    assert "ctcf_peaks" in result.codes, result.stderr
    return "warning"


def use_h3k27ac_peaks(runner):
    result = runner.link(runner.h3k27ac_peaks, "--assembly", runner.assembly)
    assert "histone_peaks" in result.codes, result.stderr
    return "warning"


CASES = (
    silence_genes_by_expression,
    use_constant_score,
    use_bed3,
    use_negative_log_signal,
    use_raw_p_values,
    list_every_third_gene,
    list_every_third_gene_of_unknown_assembly,
    keep_every_eighth_peak,
    keep_differential_peaks,
    keep_distal_peaks,
    keep_reads_of_region,
    keep_whole_region,
    name_assembly_by_alias,
    name_assembly_hs1,
    add_weak_peaks_on_small_contigs,
    cut_into_2_mb_scaffolds,
    cut_into_200_kb_scaffolds,
    cut_into_scaffolds_of_three_peaks,
    use_uppercase_symbols_and_numbered_contigs,
    use_shallow_reads,
    use_promoter_windows_as_genes,
    add_one_peak_for_abc,
    name_assay_for_abc,
    repeat_option_and_add_manifest_column,
    use_ctcf_peaks,
    use_h3k27ac_peaks,
)
