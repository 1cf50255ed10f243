"""Bit-packed one-hot DNA: one uint8 per base, with A=1, C=2, G=4, T=8 and N=0."""

import numpy as np

from epitool.genome import Array, DnaArray, FloatArray

BASES = "ACGT"
AMBIGUOUS = 16
INVALID = 255
# Maps a code to its index in ACGT, and N to 4.
BASE_INDEX = np.array([4, 0, 1, 4, 2, 4, 4, 4, 3], np.uint8)

_CODE_BY_LETTERS = {"NX": 0, "A": 1, "C": 2, "G": 4, "TU": 8, "RYSWKMBDHV": AMBIGUOUS}
_CODE_BY_BYTE = np.full(256, INVALID, np.uint8)
for _letters, _code in _CODE_BY_LETTERS.items():
    _CODE_BY_BYTE[list((_letters + _letters.lower()).encode())] = _code
_ENCODING_WITH_AMBIGUOUS = _CODE_BY_BYTE.tobytes()
_ENCODING = _ENCODING_WITH_AMBIGUOUS.replace(bytes([AMBIGUOUS]), b"\0")
_LETTER_BY_CODE = np.frombuffer(b"NACNGNNNT", np.uint8)
_COMPLEMENT = np.array([0, 8, 4, 0, 2, 0, 0, 0, 1], np.uint8)
_MULTIPLE_BITS_TO_N = np.array([0, 1, 2, 0, 4, 0, 0, 0, 8] + [0] * 247, np.uint8).tobytes()


def encode(text: bytes, *, mark_ambiguous: bool = False) -> DnaArray:
    """Convert letters to codes, skipping whitespace. Any other byte becomes INVALID.

    IUPAC letters for two or three bases become N, or AMBIGUOUS with `mark_ambiguous`.
    """
    table = _ENCODING_WITH_AMBIGUOUS if mark_ambiguous else _ENCODING
    return np.frombuffer(text.translate(table, b" \t\r\n"), np.uint8)


def decode(codes: DnaArray) -> str:
    return _LETTER_BY_CODE[codes].tobytes().decode()


def reverse_complement(codes: DnaArray) -> DnaArray:
    return _COMPLEMENT[codes[..., ::-1]]


def pack_one_hot(one_hot: Array, order: str) -> DnaArray:
    """Convert (n, 4, length) numbers with channels in `order` to (n, length) codes.

    A position that is not one-hot becomes N.
    """
    is_one = one_hot == 1
    is_nonzero = one_hot != 0
    channel_bits = np.array([1 << BASES.index(base) for base in order], np.uint8)
    codes = np.zeros((one_hot.shape[0], one_hot.shape[2]), np.uint8)
    for channel in range(4):
        codes |= is_one[:, channel].view(np.uint8) * channel_bits[channel]
    if np.count_nonzero(is_nonzero) != np.count_nonzero(is_one):
        codes[(is_nonzero != is_one).any(axis=1)] = 0
    packed = codes.tobytes().translate(_MULTIPLE_BITS_TO_N)
    return np.frombuffer(packed, np.uint8).reshape(codes.shape)


def compute_dinucleotide_ratios(codes: DnaArray) -> tuple[FloatArray, int]:
    """Return the (4, 4) observed-to-expected ratios in ACGT order, and the dinucleotide count."""
    base_indices = BASE_INDEX[codes]
    dinucleotides = base_indices[:, :-1] * 5 + base_indices[:, 1:]
    counts = np.bincount(dinucleotides.ravel(), minlength=25).reshape(5, 5)[:4, :4]
    expected = np.outer(counts.sum(1), counts.sum(0)) / max(int(counts.sum()), 1)
    return (counts + 1) / (expected + 1), int(counts.sum())
