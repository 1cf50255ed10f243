"""Creating, styling and saving figures, without pyplot or any lasting global state."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.outputs import check_output, write_signed_output
from epitool.settings import FIGURE_FORMATS

# The Okabe-Ito palette, which colour-blind readers can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GRAY = "#777777"
FIGURE_WIDTH = 7.2  # inches, a journal's full page width
# Omitting the date makes the output bytes reproducible.
_METADATA: dict[str, dict[str, None]] = {
    "png": {},
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}


def use_figure_style() -> AbstractContextManager[None]:
    """Return the context in which figures must be drawn and saved."""
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # dollar signs in a name must not start math text
            "axes.formatter.use_mathtext": False,
            "font.size": 8,
            "axes.titlesize": 8,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "savefig.dpi": 300,
            "svg.hashsalt": "epitool",
            # These keep text editable in a vector graphics editor.
            "svg.fonttype": "none",
            "pdf.fonttype": 42,
        }
    )


def create_figure(
    height: float, row_count: int = 1, column_count: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure of `height` inches, and return it with its axes in row-major order."""
    figure = Figure((FIGURE_WIDTH, height), layout="constrained")
    return figure, list(figure.subplots(row_count, column_count, squeeze=False, **options).flat)


def _get_file_format(path: FilePath) -> str:
    return Path(path).suffix.lower().removeprefix(".")


def check_figure_path(path: FilePath, replace: bool) -> None:
    """Raise the error that `save_figure` would raise for `path`, before any slow work."""
    extensions = ", ".join(f".{file_format}" for file_format in FIGURE_FORMATS)
    require(
        _get_file_format(path) in FIGURE_FORMATS,
        f"The figure path {path} must have one of the extensions {extensions}.",
        code="invalid_extension",
    )
    check_output(path, replace)


def render_figure(figure: Figure, target: Path | IO[bytes], file_format: str) -> None:
    with use_figure_style(), warnings.catch_warnings():
        if file_format == "svg":  # the viewer renders the text with its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(target, format=file_format, metadata=_METADATA[file_format])


def save_figure(figure: Figure, path: FilePath, replace: bool) -> None:
    """Save a figure as PNG, SVG or PDF, according to the extension of `path`."""
    check_figure_path(path, replace)
    with write_signed_output(path, replace) as temporary_path:
        render_figure(figure, temporary_path, _get_file_format(path))
