"""Measure the audit's false positive rate and the coverage of its confidence intervals.

`python -m tests.evaluation.calibration` prints the table of docs/results.md.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from epitool.audit.findings import RunFinding

POSITIVE_COUNTS = (5, 10, 20, 50, 150, 500)
LOCUS_COUNTS = (3, 6, 10, 30, 100)


@dataclass(frozen=True)
class SimulatedPairs:
    label: np.ndarray
    locus: np.ndarray
    enhancer: np.ndarray
    promoter: np.ndarray


def sample_group_effects(rng, group):
    """Sample one normal value for all the pairs of each element or locus."""
    return rng.normal(size=group.max() + 1)[group]


def simulate_pairs(rng, positive_count, locus_count):
    """Simulate labels that range from independent to concentrated in a few elements and loci."""
    dispersion = rng.uniform(0, 1)
    weights = rng.lognormal(0, dispersion, locus_count)
    sizes = 4 + rng.multinomial(12 * positive_count, weights / weights.sum())
    locus = np.repeat(np.arange(locus_count), sizes)
    offset = (np.cumsum(sizes) - sizes)[locus]
    enhancer = offset + rng.integers(sizes[locus] // 4 + 1)
    promoter = offset + rng.integers(sizes[locus] // 15 + 1)
    effects = sum(sample_group_effects(rng, group) for group in (locus, enhancer, promoter))
    latent = dispersion * effects + rng.gumbel(size=len(locus))
    label = (latent >= np.sort(latent)[-positive_count]).astype(np.int8)
    return SimulatedPairs(label, locus, enhancer, promoter)


def simulate_null_scores(rng, pairs):
    """Simulate random scores per pair, per element and per locus."""
    per_pair = rng.normal(size=len(pairs.label))
    per_enhancer = sample_group_effects(rng, pairs.enhancer)
    per_promoter = sample_group_effects(rng, pairs.promoter)
    return per_pair, per_enhancer + per_promoter, sample_group_effects(rng, pairs.locus)


@dataclass
class CalibrationCounts:
    run_count: int = 0
    false_positive_count: int = 0
    # Per run with intervals, whether those of AUROC, AUPRC and the difference hold the true value.
    coverage: list = field(default_factory=list)

    def add_run(self, pairs, score):
        # A constant is the weakest baseline, so this bounds an audit's false positive rate.
        finding = RunFinding.from_scores(pairs.label, score, {"constant": 0 * score}, pairs.locus)
        self.run_count += 1
        self.false_positive_count += finding.beats_baselines is True
        if finding.skill != "too little data":
            expected = [
                (finding.areas.auroc, 0.5),
                (finding.areas.auprc, pairs.label.mean()),
                (finding.differences["constant"].auprc, 0),
            ]
            self.coverage.append([estimate.low <= x <= estimate.high for estimate, x in expected])


def measure_calibration(positive_count, locus_count, benchmark_count):
    rng = np.random.default_rng([positive_count, locus_count])
    counts = CalibrationCounts()
    for _ in range(benchmark_count):
        pairs = simulate_pairs(rng, positive_count, locus_count)
        for score in simulate_null_scores(rng, pairs):
            counts.add_run(pairs, score)
    return counts


def main():
    print("| Positives | Loci | Runs | Credited | With intervals | AUROC | AUPRC | Difference |")
    print("|---" * 8 + "|")
    for sizes in itertools.product(POSITIVE_COUNTS, LOCUS_COUNTS):
        counts = measure_calibration(*sizes, 100)
        coverage = counts.coverage
        rates = [f"{rate:.1%}" for rate in np.mean(coverage, 0)] if coverage else [""] * 3
        columns = [*sizes, counts.run_count, counts.false_positive_count, len(coverage), *rates]
        print("|", " | ".join(map(str, columns)), "|")


if __name__ == "__main__":
    main()
