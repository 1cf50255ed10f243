"""explain: what a run relies on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from epitool import registry
from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.rows import ContributionRow, RowList
from epitool.genome.motifs import Motif
from epitool.settings import check_range, to_tuple
from epitool.store.records import CELLS
from epitool.store.store import Store, StorePath
from epitool.training.predictors import (
    compute_contribution_rows,
    extract_learned_motifs,
    get_run_card,
)
from epitool.training.runs import select_current_runs

_MAX_LOGO_COUNT = 48


@dataclass(frozen=True)
class Explanation:
    contributions: RowList[ContributionRow] = field(default_factory=RowList)  # for trees
    motifs: list[Motif] = field(default_factory=list)  # for networks


def explain(
    run: str,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    pair: int | None = None,
    logos: FilePath | None = None,
    replace: bool = False,
    seed: int = 0,
) -> Explanation:
    """Compute what a run relies on: tracks and regions for trees, and motifs for networks.

    Parameters
    ----------
    run : str
        The run's name.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell lines whose pairs are explained. Default: the run's own.
    pair : int, optional
        For trees: explain only this pair, by its 1-based row in `export_pairs`.
    logos : path, optional
        For networks: draw the motifs' logos in this PNG, SVG or PDF file.
    replace : bool
        Whether `logos` may overwrite a file that epitool did not write.
    seed : int
        The seed that samples the pairs.

    Returns
    -------
    Explanation
        For trees, `contributions` has each track and region's contribution in log-odds: its mean
        absolute value, or its value for `pair`. For networks, `motifs` has the first layer's.
    """
    check_range("seed", seed)
    require(logos or not replace, "`replace` requires `logos`.", code="unused_option")
    if logos:
        from epitool.report.style import check_figure_path

        check_figure_path(logos, replace)
    with Store(store) as opened_store:
        [entry] = select_current_runs(opened_store, [run])
        spec = get_run_card(entry).spec
        description = f"Run {run!r} has the model {spec.name!r}"
        require(
            spec.name in registry.list_builtin_models(),
            f"{description}, but explain supports only: "
            f"{', '.join(registry.list_builtin_models())}.",
            code="unsupported_model",
        )
        entries = opened_store.select(CELLS, to_tuple(cells) or entry.record.cells)
        if not spec.reads_sequence:
            require(not logos, f"{description}, but `logos` is for networks.", code="unused_option")
            require(
                pair is None or len(entries) == 1,
                "`pair` requires one cell line. Select it with `cells`.",
                code="ambiguous_cell",
            )
            contributions = (
                row
                for cell in entries
                for row in compute_contribution_rows(opened_store, entry, cell, pair, seed)
            )
            return Explanation(contributions=RowList.from_dicts(contributions))
        require(pair is None, f"{description}, but `pair` is for trees.", code="unused_option")
        motifs = extract_learned_motifs(opened_store, entry, entries[0], seed)
    if logos:
        from epitool.report.figures import plot_logos, select_informative_motifs
        from epitool.report.style import save_figure, use_figure_style

        with use_figure_style():
            figure = plot_logos(select_informative_motifs(motifs, _MAX_LOGO_COUNT))
            save_figure(figure, logos, replace)
    return Explanation(motifs=motifs)
