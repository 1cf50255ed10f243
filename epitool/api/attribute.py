"""attribute: the effect of every substitution in a pair's windows on a network's logit."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa

from epitool.errors import UserError, require
from epitool.formats import pair_tables
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.genome import FloatArray, dna
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.ingest.cell_lines import select_single_cell
from epitool.models.user_model import ModelArgument
from epitool.predictor.predictor import Predictor
from epitool.runtime.progress import Progress, log_info
from epitool.sample.inputs import open_sample_files
from epitool.sample.validation.pairs import PairValidator
from epitool.settings import check_device, to_tuple
from epitool.store.cells import read_pairs
from epitool.store.store import StorePath
from epitool.training.held_out_scores import log_model_skill
from epitool.training.predictors import (
    ResolvedModel,
    check_window_lengths_match,
    choose_sample,
    open_model,
    use_fp32_networks,
)

if TYPE_CHECKING:
    from epitool.models.neural.model import NeuralModel


def _select_row(pairs: Pairs, pair: int, source: str) -> Pairs:
    require(
        1 <= pair <= len(pairs),
        f"`pair` must be a row number of {source}, from 1 to {len(pairs):,}, not {pair}.",
        code="out_of_range",
    )
    return pairs[[pair - 1]]


def _load_stored_pair(model: ResolvedModel, cells: Sequence[str], pair: int | None) -> Pairs:
    if not (model.store and (cells or model.cells) and pair is not None):
        raise UserError(
            "There is no pair to mutate. Pass `pairs` with `genome`, or a stored pair with `cells` "
            "and `pair`.",
            code="missing_input",
        )
    cell = select_single_cell(model.store, cells or model.cells)
    check_window_lengths_match(model.predictor, cell)
    return _select_row(read_pairs(cell, sequence=True), pair, repr(cell.name))


def _load_table_pairs(
    model: ResolvedModel, path: FilePath, cells: Sequence[str], pair: int | None, **inputs: Any
) -> Pairs:
    source = get_display_name(path)
    enhancers, promoters = pair_tables.parse_anchors(pair_tables.read_pair_table(path))
    lengths = model.predictor.card.lengths
    pairs = Pairs.from_intervals(enhancers, promoters, None, lengths)
    require(len(pairs), f"{source} has no pairs.", code="no_usable_rows")
    with open_sample_files(**inputs) as files:
        bound_predictor = model.predictor.bind(choose_sample(model, cells, files)[0])
        validator = PairValidator(bound_predictor.sample, source, files.assembly)
        validator.add_pairs(pairs)
        validator.finish()
        if pair is not None:
            enhancer, promoter = _select_row(pairs, pair, source).anchors
            pairs = Pairs.from_intervals(
                enhancer.pair_intervals, promoter.pair_intervals, None, lengths
            )
        return bound_predictor.build_examples(pairs).pairs


def _compute_effects(predictor: Predictor, pair: Pairs) -> tuple[list[FloatArray], float, bool]:
    """Average over the networks that score the pair. Also return its score and `held_out`."""
    from epitool.models.neural.mutagenesis import compute_substitution_effects

    is_used, held_out = predictor.select_members(pair)
    windows = [anchor.required_sequence[anchor.index[0]] for anchor in pair.anchors]
    results = []
    for index in np.flatnonzero(is_used[:, 0]).tolist():
        member = cast("NeuralModel", predictor.get_member(index))
        results.append(compute_substitution_effects(member.network, member.hardware, windows))
    scores, enhancer_effects, promoter_effects = zip(*results)
    effects = [np.mean(values, axis=0) for values in (enhancer_effects, promoter_effects)]
    return effects, float(np.mean(scores)), bool(held_out[0])


def _build_table(number: int, pair: Pairs, effects: Sequence[FloatArray]) -> pa.Table:
    tables = []
    for name, anchor, values in zip(ANCHOR_NAMES, pair.anchors, effects):
        length = anchor.length
        offsets = np.arange(length)
        chrom: Any = pa.nulls(length, pa.string())
        position: Any = pa.nulls(length, pa.int64())
        if pair.has_coordinates:
            window = anchor.pair_intervals.to_windows(length)
            chrom = pa.repeat(window.chrom[0], length)
            position = window.start[0] + offsets + 1
        columns = {
            "pair": np.full(length, number),
            "element": pa.repeat(name, length),
            "offset": offsets,
            "chrom": chrom,
            "position": position,
            "ref": list(dna.decode(anchor.required_sequence[anchor.index[0]])),
        }
        tables.append(pa.table(columns | dict(zip(dna.BASES, np.ascontiguousarray(values.T)))))
    return pa.concat_tables(tables)


@wrap_table_stream
def compute_attributions(
    run: FilePath,
    pairs: TableInput | None = None,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    pair: int | None = None,
    genome: FilePath | None = None,
    assembly: str | None = None,
    model: ModelArgument | None = None,
    plot: FilePath | None = None,
    replace: bool = False,
    device: str = "auto",
) -> Iterator[pa.Table]:
    """Compute the change of a network's logit for every substitution in both windows of each pair.

    It runs in fp32, and averages over the networks that `predict` would use for the pair.

    Parameters
    ----------
    run : str or path
        A run or a model file of a network.
    pairs : path or table, optional
        A pair table, or "-" for standard input. Default: the stored pair `pair`.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str, optional
        The cell line of the stored pair. Default: the run's own.
    pair : int, optional
        Use only this 1-based row of `pairs` or, without `pairs`, of `export_pairs`.
    genome : path, optional
        The genome of `pairs`. Default: the one that the run's cell line was converted with.
    assembly : str, optional
        The assembly of `pairs`, such as "hg19". It overrides a file's name.
    model : callable or str, optional
        For a run of your own module: its factory, as passed to `train`.
    plot : path, optional
        Draw the effects of a single pair in this PNG, SVG or PDF file.
    replace : bool
        Whether `plot` may overwrite a file that epitool did not write.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
        The device for the network.

    Returns
    -------
    TableStream
        A row per base: "pair" (its 1-based row), "element", "offset" (0-based, in the window),
        "chrom", "position" (1-based), "ref", and the change of the logit for "A", "C", "G" and "T".
    """
    path = to_table_path(pairs, "pairs")
    cells = to_tuple(cells)
    check_device(device)
    require(plot or not replace, "`replace` requires `plot`.", code="unused_option")
    require(
        path or not (genome or assembly),
        "`genome` and `assembly` require `pairs`.",
        code="unused_option",
    )
    if plot:
        from epitool.report import attributions, style

        style.check_figure_path(plot, replace)
    with open_model(run, store, device, user_model=model) as resolved:
        predictor = resolved.predictor
        # The CNN's incremental updates use no fused kernel.
        engine = "plain" if predictor.card.config.model == "cnn" else "auto"
        use_fp32_networks(predictor, "Mutagenesis", engine)
        if path:
            selected = _load_table_pairs(
                resolved, path, cells, pair, genome=genome, assembly=assembly
            )
        else:
            selected = _load_stored_pair(resolved, cells, pair)
        require(
            not plot or len(selected) == 1,
            f"`plot` draws one pair, but there are {len(selected):,}. Select one with `pair`.",
            code="conflicting_options",
        )
        skill = log_model_skill(resolved)
        progress = Progress("Attribution", len(selected), "pairs")
        for row in range(len(selected)):
            number = pair or row + 1
            effects, score, is_held_out = _compute_effects(predictor, selected[[row]])
            summary = f"Pair {number} has score {score:.3g}"
            summary += "." if is_held_out else ", and its chromosome is not known to be held out."
            if len(selected) == 1:
                log_info(summary, code="pair_score")
            if plot:
                with style.use_figure_style():
                    figure = attributions.plot_attributions(
                        selected, effects, f"{summary}\n{skill}"
                    )
                    style.save_figure(figure, plot, replace)
            progress.advance(1)
            yield _build_table(number, selected[[row]], effects)
