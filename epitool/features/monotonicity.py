"""The direction in which a feature may change a score, where biology determines it.

These constraints keep predictions plausible for samples that are unlike the training data. They are
declared by track role, region and measure, so they also apply to columns read from a store.
"""

from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, H3K27AC, POLR2A

_ACTIVITY_DIRECTIONS = {
    ("window", "sum"): -1,
    ("pair", "share"): 1,
    ("pair", "mutual share"): 1,
    ("pair", "cluster share"): 1,
}
_ACTIVE_MARK_DIRECTIONS = _ACTIVITY_DIRECTIONS | {
    ("enhancer", "in 1 kb"): 1,
    ("enhancer", "in 3 kb"): 1,
    ("enhancer", "in 10 kb"): 1,
}
_INSULATOR_DIRECTIONS = {("window", "strongest"): -1}

# Role -> (region, measure) -> 1 for non-decreasing, or -1 for non-increasing.
MONOTONE_DIRECTIONS = {
    "gene": {
        ("pair", "distance"): -1,
        ("promoter", "ubiquitous"): -1,
        ("promoter", "housekeeping class"): -1,
    },
    ACCESSIBILITY: {
        **_ACTIVITY_DIRECTIONS,
        ("enhancer", "activity"): 1,
        ("enhancer", "activity in 2 kb"): 1,
        ("enhancer", "activity in 5 kb"): 1,
        ("enhancer", "motif"): -1,
        ("window", "motif sum"): -1,
        ("window", "strongest motif"): -1,
        ("window", "strongest enhancer"): -1,
        ("window", "promoters"): -1,
        ("window", "promoter sum"): -1,
        ("pair", "share among enhancers"): 1,
        ("pair", "gene share"): 1,
        ("pair", "detour"): -1,
    },
    H3K27AC: _ACTIVE_MARK_DIRECTIONS,
    POLR2A: _ACTIVE_MARK_DIRECTIONS,
    CTCF: _INSULATOR_DIRECTIONS,
    COHESIN: _INSULATOR_DIRECTIONS,
}
