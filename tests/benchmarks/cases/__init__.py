"""The cases. Each writes its inputs to the working directory, and returns a Job."""

from tests.benchmarks.cases import linking, networks, public_data, stages, studies

CASES = linking.CASES | studies.CASES | public_data.CASES | networks.CASES | stages.CASES
HEADLINE_CASES = [
    "link",
    "link-samples",
    "compare",
    "prioritize",
    "enrich",
    "count-fragments",
    "convert",
    "features",
    "overlap",
    "train",
    "score",
    "deep-cnn",
    "inception",
    "speid",
    "epiann",
]
