"""Binding motifs, their score matrices, and the k-mer lookup tables that scanners use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epitool.genome import DnaArray, FloatArray, IntArray
from epitool.genome.dna import BASE_INDEX

N_SCORE = -(10**6)  # so low that no match contains an N
KMER_LENGTH = 4  # bases per table lookup
_PSEUDOCOUNT = 0.1
_SCORE_UNITS_PER_BIT = 100  # scores are integers so that their distribution is exact


@dataclass(frozen=True)
class Motif:
    identifier: str
    name: str
    probabilities: FloatArray  # (width, 4), in ACGT order
    site_count: float = 20  # the MEME format's default

    def reverse_complement(self) -> Self:
        return replace(self, probabilities=self.probabilities[::-1, ::-1])


@dataclass(frozen=True)
class MotifScoreMatrix:
    """A motif's log-odds against a uniform background, and the null distribution of its scores."""

    matrix: IntArray  # (width, 4) int32
    min_score: int
    tail_probabilities: FloatArray  # element i is P(score >= min_score + i)

    @classmethod
    def from_motif(cls, motif: Motif) -> Self:
        counts = motif.probabilities * motif.site_count + _PSEUDOCOUNT / 4
        probabilities = counts / (motif.site_count + _PSEUDOCOUNT)
        matrix = np.rint(np.log2(probabilities * 4) * _SCORE_UNITS_PER_BIT).astype(np.int32)
        distribution = np.ones(1)
        for row in matrix - matrix.min(1, keepdims=True):
            convolved = np.zeros(len(distribution) + row.max())
            for score in row:
                convolved[score : score + len(distribution)] += distribution / 4
            distribution = convolved
        return cls(matrix, int(matrix.min(1).sum()), np.cumsum(distribution[::-1])[::-1])

    @property
    def strand_matrices(self) -> tuple[IntArray, IntArray]:
        """The matrices of the forward and the reverse strand."""
        return self.matrix, self.matrix[::-1, ::-1]

    def get_score_threshold(self, p_value: float) -> int:
        """Return the lowest score whose p-value is below `p_value`. It may exceed the maximum."""
        return self.min_score + int(np.count_nonzero(self.tail_probabilities >= p_value))

    def get_p_values(self, scores: IntArray) -> FloatArray:
        return self.tail_probabilities[scores - self.min_score]


def encode_kmers(codes: DnaArray) -> IntArray:
    """Encode the 4-mer at each position as a base-5 uint16. The last three positions have none."""
    base_indices = BASE_INDEX[codes]
    dimers = (base_indices[:-1] * 5 + base_indices[1:]).astype(np.uint16)
    return dimers[:-2] * 25 + dimers[2:]


def build_kmer_table(matrices: Sequence[IntArray], lane_count: int) -> IntArray:
    """Return (segments, k-mers, lanes) int32: each k-mer's score in each segment of each matrix.

    A segment is KMER_LENGTH rows of a matrix. Past a matrix's end every base scores 0, N included.
    """
    segment_count = -(-max(map(len, matrices)) // KMER_LENGTH)
    padded = np.zeros((segment_count * KMER_LENGTH, 5, lane_count), np.int32)
    for lane, matrix in enumerate(matrices):
        padded[: len(matrix), :4, lane] = matrix
        padded[: len(matrix), 4, lane] = N_SCORE
    segments = padded.reshape(segment_count, KMER_LENGTH, 5, lane_count)
    first, second, third, fourth = segments.swapaxes(0, 1)
    table = (
        first[:, :, None, None, None]
        + second[:, None, :, None, None]
        + third[:, None, None, :, None]
        + fourth[:, None, None, None]
    )
    return table.reshape(segment_count, 5**KMER_LENGTH, lane_count)
