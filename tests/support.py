"""Writers of small input files, and helpers that run the command and check its output."""

import csv
import io
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest

import epitool
from epitool import registry
from epitool.formats.pair_tables import COORDINATE_FIELDS
from epitool.genome import dna

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "epitool"]
TINY = {
    "kernels": 8,
    "kernel_width": 8,
    "pool": 20,
    "dense": 16,
    "learning_rate": 1e-3,
    "epochs": 1,
}
TINY_OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
NETWORKS = [name for name, spec in registry.MODELS.items() if spec.architecture]
MOTIFS = "TGACGTCATGCA", "GGGCCATTAGCC"


def run_command(*arguments, exit_code=0, **options):
    """Run the command in a subprocess, and check its exit code."""
    process = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == exit_code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def parse_tsv(text):
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))


def to_columns(tables):
    table = pa.concat_tables(tables)
    return {name: table[name].to_numpy() for name in table.column_names}


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def train_tiny(store, cell, model="cnn", protocol="single", network=(), **training):
    settings = epitool.NetworkSettings(**TINY | dict(network))
    cells = (cell,) if cell else ()
    return epitool.train(
        model, epitool.Training(cells, **training), store=store, protocol=protocol, network=settings
    )


def write_pairs(path, rows, extra=("label",)):
    lines = [[*COORDINATE_FIELDS, *extra], *rows]
    Path(path).write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    return path


def generate_dna(rng, *shape):
    return (1 << rng.integers(4, size=shape)).astype(np.uint8)


def to_one_hot(codes, order="ATCG"):
    """Convert base codes to float64 of shape (rows, 4, length)."""
    return np.stack([codes == 1 << "ACGT".index(base) for base in order], 1).astype(float)


def write_speid(path, cells, order="ATCG", **options):
    """`cells` maps a name to its enhancer codes, promoter codes and labels."""
    with h5py.File(path, "w") as file:
        for name, (enhancers, promoters, labels) in cells.items():
            file.create_dataset(f"{name}_X_enhancers", data=to_one_hot(enhancers, order), **options)
            file.create_dataset(f"{name}_X_promoters", data=to_one_hot(promoters, order), **options)
            file[f"{name}labels"] = labels
    return path


def encode_two_bit(records, order="<", version=0):
    """Encode a 2bit file base by base, following UCSC's specification."""
    offset_format = "Q" if version else "I"
    data_offset = 16 + sum(1 + len(name) + struct.calcsize(offset_format) for name in records)
    index = b""
    bodies = b""
    for name, text in records.items():
        index += (
            bytes([len(name)])
            + name.encode()
            + struct.pack(order + offset_format, data_offset + len(bodies))
        )
        numbers = [len(text)]
        for blocks in (
            [i for i, c in enumerate(text) if c in "Nn"],
            [i for i, c in enumerate(text) if c.islower()],
        ):
            numbers += [len(blocks), *blocks, *[1] * len(blocks)]
        bits = [max("TCAG".find(c), 0) for c in text.upper() + "TTT"]
        packed = bytes(
            bits[i] << 6 | bits[i + 1] << 4 | bits[i + 2] << 2 | bits[i + 3]
            for i in range(0, len(text), 4)
        )
        bodies += struct.pack(f"{order}{len(numbers) + 1}I", *numbers, 0) + packed
    return struct.pack(f"{order}4I", 0x1A412743, version, len(records), 0) + index + bodies


def write_motifs(path, words, names=None):
    blocks = []
    for word, name in zip(words, names or words):
        matrix = "".join(
            " ".join("0.97" if base == c else "0.01" for base in "ACGT") + "\n" for c in word
        )
        blocks.append(
            f"MOTIF {name}\n"
            f"letter-probability matrix: alength= 4 w= {len(word)} nsites= 100 E= 0\n{matrix}"
        )
    Path(path).write_text("MEME version 4\n\nALPHABET= ACGT\n\n" + "\n".join(blocks))
    return path


def build_planted_store(directory, sizes, seed=0, spacing=400):
    """Build a store in which a pair is positive if both elements contain their motif.

    `sizes` maps each cell line to its pair count. No two pairs share an element, so there is
    nothing to memorize. The windows are 120 and 80 bases long.
    """
    rng = np.random.default_rng(seed)
    slot_count = -(-sum(sizes.values()) // 15)
    genome = {f"chr{n}": generate_dna(rng, 2 * spacing * (slot_count + 1)) for n in range(1, 16)}
    positions = (
        (chrom, spacing * (2 * slot + 1)) for slot in range(slot_count) for chrom in genome
    )
    for cell, pair_count in sizes.items():
        rows = []
        for _ in range(pair_count):
            chrom, position = next(positions)
            has_motif = rng.random(2) < 0.55
            row = []
            for midpoint, motif, is_planted in zip(
                (position, position + spacing), MOTIFS, has_motif
            ):
                row += [chrom, midpoint - 30, midpoint + 30]
                if is_planted:
                    start = midpoint + rng.integers(-25, 13)
                    genome[chrom][start : start + len(motif)] = dna.encode(motif.encode())
            rows.append([*row, int(has_motif.all())])
        write_pairs(directory / f"{cell}.tsv", rows)
    (directory / "genome.fa").write_text(
        "".join(f">{name}\n{dna.decode(codes)}\n" for name, codes in genome.items())
    )
    store = directory / "planted.zarr"
    for cell in sizes:
        epitool.convert(
            directory / f"{cell}.tsv",
            store=store,
            genome=directory / "genome.fa",
            enhancer_length=120,
            promoter_length=80,
        )
    return store


@contextmanager
def expect_error(code, *values):
    """Expect a UserError with this code, whose message names each of the values."""
    with pytest.raises(epitool.UserError) as raised:
        yield raised
    assert raised.value.code == code, f"{raised.value} [{raised.value.code}]"
    for value in values:
        assert str(value) in str(raised.value)


def get_log_codes(caplog):
    return [record.code for record in caplog.records if getattr(record, "code", None)]


def get_log_message(caplog, code):
    """Get the messages that were logged with this code, of which there must be at least one."""
    messages = [r.getMessage() for r in caplog.records if getattr(r, "code", None) == code]
    assert messages, f"{code!r} is not among {get_log_codes(caplog)}"
    return "\n".join(messages)
