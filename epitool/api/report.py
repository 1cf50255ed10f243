"""write_report: write a self-contained HTML report on runs."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from epitool.audit.run_audit import audit_run
from epitool.errors import require, require_choice
from epitool.formats.files import FilePath
from epitool.formats.outputs import check_output, write_signed_output
from epitool.formats.rows import ReportRow, RowList
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.report import sections
from epitool.report.curves import build_comparisons
from epitool.report.markup import Section
from epitool.report.page import render_page
from epitool.report.run_locus import build_locus_section, parse_region
from epitool.report.style import save_figure, use_figure_style
from epitool.runtime.progress import log_status
from epitool.sample.inputs import open_sample_files, read_sample
from epitool.settings import FIGURE_FORMATS, check_range, to_tuple
from epitool.store.runs import Run
from epitool.store.store import Store, StorePath
from epitool.training.held_out_scores import read_run_scores
from epitool.training.runs import select_current_runs


def _collect_settings(store: Store, run: Run) -> dict[str, object]:
    """Collect a run's settings and the digests of its input files."""
    record = run.record
    settings: dict[str, object] = {
        "model": record.model,
        "protocol": record.protocol,
        "split": record.split,
        "features": record.features,
        "folds": record.folds,
        "trained_on": record.trained_on,
    }
    if record.card:
        settings["seed"] = record.card.config.seed
    if parameters := record.card.config.settings if record.card else record.imported:
        settings |= structs.asdict(parameters)
    settings["epitool"] = run.provenance.epitool_version
    for kind, name, _ in store.iter_dependencies(run):
        provenance = store.get(kind, name).provenance
        settings |= {f"input {Path(file.path).name}": file.digest for file in provenance.inputs}
        if provenance.null_genome_seed is not None:
            settings["input null genome"] = f"seed {provenance.null_genome_seed}"
    return settings


def _save_figures(
    page_sections: Sequence[Section], directory: Path, file_format: str, replace: bool
) -> list[Path]:
    """Save the figures, numbered as on the page. If any path is refused, none is written."""
    directory.mkdir(parents=True, exist_ok=True)
    figures = [captioned for section in page_sections for captioned in section.figures]
    paths = []
    for number, captioned in enumerate(figures, 1):
        name = re.sub(r"[^A-Za-z0-9]+", "-", captioned.title).strip("-")[:100]
        paths.append(directory / f"{number:02d}-{name}.{file_format}")
        check_output(paths[-1], replace)
    for captioned, path in zip(figures, paths):
        save_figure(captioned.figure, path, replace)
    return paths


def write_report(
    runs: Sequence[str] = (),
    output: FilePath = "report.html",
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    figures: FilePath | None = None,
    figure_format: str | None = None,
    locus: str | None = None,
    genes: TableInput | None = None,
    replace: bool = False,
    seed: int = 0,
) -> RowList[ReportRow]:
    """Write one HTML page with the runs' audits, curves, heatmaps and explanations.

    Parameters
    ----------
    runs : sequence of str
        The runs. Default: every run.
    output : path
        The page to write, with the extension .html.
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        Report only on these cell lines. Default: all.
    figures : path, optional
        A directory in which each figure is also saved as a file.
    figure_format : {"png", "svg", "pdf"}, optional
        The format of those files. Default: "png".
    locus : str, optional
        The region of the locus plot, such as "chr1:1000000-2000000". Default: the region around
        the highest-scoring positive pair.
    genes : path or table, optional
        The gene annotation of the locus plot.
    replace : bool
        Overwrite files that epitool did not write, or that were edited since.
    seed : int
        Seeds the audits and the samples for explanations.

    Returns
    -------
    RowList of ReportRow
        A row per file written, with its path in "file".
    """
    genes = to_table_path(genes, "genes")
    require(
        figures or not figure_format, "`figure_format` requires `figures`.", code="unused_option"
    )
    figure_format = figure_format or "png"
    require_choice("figure_format", figure_format, FIGURE_FORMATS)
    require(
        not (figures and Path(figures).is_file()),
        f"`figures` must be a directory, but {figures} is a file.",
        code="not_a_directory",
    )
    check_range("seed", seed)
    cells = to_tuple(cells)
    require(
        Path(output).suffix.lower() in (".html", ".htm"),
        f"`output` must have the extension .html, but is {output}.",
        code="invalid_extension",
    )
    check_output(output, replace)
    region = parse_region(locus) if locus else None
    with open_sample_files(genes=genes) as files:
        annotation = read_sample(files)

    with Store(store) as opened_store, use_figure_style():
        entries = select_current_runs(opened_store, to_tuple(runs))
        if cells:
            entries = [run for run in entries if set(cells) & set(run.record.cells)]
            require(entries, f"No run was trained on {', '.join(cells)}.", code="no_runs")
        run_scores = [
            read_run_scores(opened_store, run, name)
            for run in entries
            for name in run.record.cells
            if not cells or name in cells
        ]
        audits = []
        for scores in run_scores:
            log_status(f"Auditing {scores.run} on {scores.cell}")
            audits.append(audit_run(opened_store, scores, seed))
        page_sections = [
            sections.build_curve_section(build_comparisons(audits)),
            sections.build_cross_cell_section(opened_store, entries, cells),
            sections.build_propensity_section(run_scores),
            sections.build_training_section(opened_store, entries),
            sections.build_explanation_section(opened_store, entries, run_scores, seed),
            build_locus_section(opened_store, audits, region, annotation),
        ]
        settings = {run.name: _collect_settings(opened_store, run) for run in entries}

    log_status("Drawing the figures")
    page_sections = [section for section in page_sections if section.figures]
    page = render_page(audits, page_sections, settings)
    paths = _save_figures(page_sections, Path(figures), figure_format, replace) if figures else []
    with write_signed_output(output, replace) as temporary_path:
        temporary_path.write_text(page, "utf-8")
    return RowList(ReportRow(file=str(path)) for path in (output, *paths))
