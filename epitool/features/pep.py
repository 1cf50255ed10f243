"""PEP's features: motif densities, and the DNA that its word model reads."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np

from epitool import registry
from epitool.features.base import FeatureColumn, Features, SequenceRegions
from epitool.genome import DnaArray, FloatArray, IndexArray
from epitool.genome.dna import BASE_INDEX, BASES
from epitool.genome.motifs import Motif
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.genome.sequence import Genome
from epitool.sample.sample import Sample

ENHANCER_MARGIN = registry.FEATURE_SETS["pep-motif"].receptive_field.enhancer_margin
WORD_LENGTH = 6
VOCABULARY = ["".join(word) for word in product(BASES, repeat=WORD_LENGTH)]


def get_sequence_regions(pairs: Pairs, genome: Genome | None) -> tuple[SequenceRegions, ...]:
    """Return the extended enhancers and the promoters or, without a genome, their windows."""
    if genome is None:
        return tuple(map(SequenceRegions.from_windows, pairs.anchors))
    enhancers = SequenceRegions.from_genome(pairs.enhancer, genome, ENHANCER_MARGIN)
    return enhancers, SequenceRegions.from_genome(pairs.promoter, genome, 0)


def _make_unique_names(motifs: Sequence[Motif]) -> list[str]:
    """Join each motif's name and identifier, and append its number if they are not unique."""
    names = [f"{m.name} {m.identifier}" if m.name != m.identifier else m.name for m in motifs]
    counts = Counter(name.casefold() for name in names)
    return [
        f"{name} #{number}" if counts[name.casefold()] > 1 else name
        for number, name in enumerate(names, 1)
    ]


class MotifFeatures:
    """Motif hits per base, on both strands."""

    def __init__(self, sample: Sample) -> None:
        from epitool.features.motif_scan import MotifScanner

        self._genome = sample.reference.genome
        self._scanner = MotifScanner(sample.reference.motifs)
        names = _make_unique_names(sample.reference.motifs)
        self.columns = tuple(
            FeatureColumn(name, anchor) for anchor in ANCHOR_NAMES for name in names
        )

    def _compute_densities(self, sequences: list[DnaArray]) -> FloatArray:
        hit_counts, _ = self._scanner.scan(sequences)
        lengths = np.array([len(sequence) for sequence in sequences])
        return hit_counts.sum(axis=2) / lengths[:, None]

    def __call__(self, pairs: Pairs) -> Features:
        anchors = get_sequence_regions(pairs, self._genome)
        densities = [regions.map_to_pairs(self._compute_densities) for regions in anchors]
        return Features(self.columns, np.hstack(densities))


class WordFeatures:
    """DNA without numeric columns: word vectors are fitted, so they belong to a run."""

    columns: tuple[FeatureColumn, ...] = ()

    def __init__(self, sample: Sample) -> None:
        self._genome = sample.reference.genome

    def __call__(self, pairs: Pairs) -> Features:
        values = np.empty((len(pairs), 0), np.float32)
        return Features((), values, get_sequence_regions(pairs, self._genome))


def encode_words(sequence: DnaArray) -> IndexArray:
    """Encode the overlapping 6-mers that contain no N as int16 indices into VOCABULARY."""
    bases = BASE_INDEX[sequence].astype(np.int16)
    word_count = max(len(sequence) - WORD_LENGTH + 1, 0)
    words = np.zeros(word_count, np.int16)
    has_n = np.zeros(word_count, bool)
    for offset in range(WORD_LENGTH):
        words = words << 2 | bases[offset : offset + word_count] & 3
        has_n |= bases[offset : offset + word_count] == 4
    return words[~has_n]


def count_words(sequences: Sequence[DnaArray]) -> FloatArray:
    """Count the words of each sequence. Returns (sequences, len(VOCABULARY)) float32."""
    counts = [
        np.bincount(words, minlength=len(VOCABULARY)) for words in map(encode_words, sequences)
    ]
    return np.array(counts, np.float32)
