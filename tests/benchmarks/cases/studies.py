"""Many samples and variants, on the public data of eight blood cell types."""

from functools import partial

from tests.benchmarks.cases.public_data import link_data_directory
from tests.benchmarks.job import Job

SHEET = "data/blood/samples.csv"
VARIANTS = "data/variants/blood_traits.finemapped.hg19.tsv.gz"
LINK_COMMAND = f"epitool link --samples {SHEET}"


def prepare_link(benchmark):
    link_data_directory(benchmark)
    return Job("`link --samples`, eight blood cell types", LINK_COMMAND, f"link(samples={SHEET!r})")


def prepare_comparison(benchmark):
    link_data_directory(benchmark)
    return Job(
        "The same eight samples",
        f"epitool compare --samples {SHEET}",
        f"compare_samples(samples={SHEET!r})",
    )


def prepare_variants(benchmark, command, function):
    link_data_directory(benchmark)
    return Job(
        "54,000 variants, the same eight samples",
        f"epitool {command} {VARIANTS} --samples {SHEET}",
        f"{function}({VARIANTS!r}, samples={SHEET!r})",
    )


CASES = {
    "link-samples": prepare_link,
    "compare": prepare_comparison,
    "prioritize": partial(prepare_variants, command="prioritize", function="prioritize_genes"),
    "enrich": partial(prepare_variants, command="enrich", function="compute_enrichment"),
}
