"""The options that give many samples, for every command that accepts them."""

from pathlib import Path
from typing import Annotated

from epitool.cli.commands import create_option

Samples = Annotated[
    Path | None,
    create_option("A sample sheet, with the columns sample, name, filename and optionally group."),
]
Fragments = Annotated[
    Path | None,
    create_option("Single-cell fragments, to count in --peaks for each of the --clusters."),
]
Clusters = Annotated[
    str | None,
    create_option(
        "A table of barcodes and clusters, or a column of obs in an .h5ad file.",
        metavar="FILE|COLUMN",
    ),
]
Counts = Annotated[
    Path | None,
    create_option(
        "Counts of peaks by samples: featureCounts, a table, .h5ad or Cell Ranger's .h5."
    ),
]
Report = Annotated[
    Path | None,
    create_option("Write an HTML page of the samples' quality, similarity and specific genes."),
]
