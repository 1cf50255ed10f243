"""Motifs in the MEME minimal format."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath, TextFile, get_display_name
from epitool.genome.motifs import Motif

MAX_MOTIF_WIDTH = 256
_MAX_FILE_CHARS = 200_000_000


def _require_meme(condition: object, display_name: str, line_number: int, problem: str) -> None:
    require(condition, f"{display_name}, line {line_number}: {problem}.", code="invalid_motif")


def _parse_floats(line: str) -> list[float]:
    """Parse whitespace-separated numbers. Return an empty list if any token is not one."""
    try:
        return [float(token) for token in line.split()]
    except ValueError:
        return []


def _parse_motif(lines: Sequence[tuple[int, str]], display_name: str) -> Motif:
    """Parse the numbered lines from one MOTIF line up to the next."""
    title_number, title = lines[0]
    names = title.split()[1:3]  # the identifier, and an optional name
    _require_meme(names, display_name, title_number, "the motif has no name")
    matrix_indices = [
        index for index, (_, line) in enumerate(lines) if line.startswith("letter-probability")
    ]
    problem = f"motif {names[0]!r} has no letter-probability matrix"
    _require_meme(matrix_indices, display_name, title_number, problem)
    attributes = dict(re.findall(r"(\w+)\s*=\s*(\d+(?:\.\d+)?)", lines[matrix_indices[0]][1]))
    rows = []
    for number, line in lines[matrix_indices[0] + 1 :]:
        if line.startswith(("URL", "log-odds", "-", "*")):
            break
        row = _parse_floats(line)
        is_valid = len(row) == 4 and all(value >= 0 for value in row) and 0.9 < sum(row) < 1.1
        _require_meme(is_valid, display_name, number, "expected 4 probabilities that sum to 1")
        rows.append(row)
    _require_meme(
        len(rows) == float(attributes.get("w", len(rows))) and 0 < len(rows) <= MAX_MOTIF_WIDTH,
        display_name,
        title_number,
        f"motif {names[0]!r} has {len(rows)} rows; expected the value of w=, "
        f"from 1 to {MAX_MOTIF_WIDTH}",
    )
    matrix = np.array(rows)
    site_count = float(attributes.get("nsites", 0)) or Motif.site_count
    return Motif(names[0], names[-1], matrix / matrix.sum(1, keepdims=True), min(site_count, 1e9))


def read_motifs(path: FilePath) -> list[Motif]:
    display_name = get_display_name(path)
    with TextFile(path) as file:
        text = file.read(_MAX_FILE_CHARS, 0)
    require(
        len(text) < _MAX_FILE_CHARS,
        f"{display_name} exceeds the limit of {_MAX_FILE_CHARS:,} characters for motifs.",
        code="limit_exceeded",
    )
    lines = [
        (number, line.strip())
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()[:1] not in ("", "#")
    ]
    for number, line in lines:
        if line.startswith("ALPHABET"):
            is_dna = re.search("ACG[TU]$|DNA", line)
            _require_meme(is_dna, display_name, number, "the alphabet must be ACGT")
    starts = [index for index, (_, line) in enumerate(lines) if line.split()[0] == "MOTIF"]
    require(
        starts,
        f"{display_name} is not in MEME format: no line starts with MOTIF. Download the "
        "database's MEME version. For CTCF, omit `motifs`: its motif is built in.",
        code="wrong_file_type",
    )
    ends = [*starts[1:], len(lines)]
    return [_parse_motif(lines[start:end], display_name) for start, end in zip(starts, ends)]


def format_motifs(motifs: Sequence[Motif]) -> Iterator[str]:
    yield "MEME version 4\n\nALPHABET= ACGT\n\nstrands: + -\n\n"
    yield "Background letter frequencies\nA 0.25 C 0.25 G 0.25 T 0.25\n"
    for motif in motifs:
        yield f"\nMOTIF {motif.identifier} {motif.name}\n"
        attributes = f"w= {len(motif.probabilities)} nsites= {motif.site_count:.0f}"
        yield f"letter-probability matrix: alength= 4 {attributes} E= 0\n"
        yield from (" ".join(f"{value:.6f}" for value in row) + "\n" for row in motif.probabilities)
