"""`epitool explain`."""

from pathlib import Path
from typing import Annotated

import epitool
from epitool.cli.commands import Cells, Command, Json, ReplaceFile, Run, Seed, Store, create_option
from epitool.cli.output import print_rows, write_stdout
from epitool.cli.terminal import Terminal, render_all_columns
from epitool.formats.rows import Rows
from epitool.runtime.progress import log_info


def render_contributions(terminal: Terminal, rows: Rows) -> None:
    display_rows = [
        row | {"share": f"{row['share']:5.1%}"} if "share" in row else row for row in rows
    ]
    keys = ("run", "cell")
    varying_keys = terminal.print_constant_columns(rows, keys)
    value_columns = [name for name in rows[0] if name not in keys]
    terminal.print_wide_table(display_rows, [*varying_keys, *value_columns])
    log_info("Contributions are in log-odds. docs/models.md defines the tracks and regions.")


def run_explain(
    run: Run,
    pair: Annotated[
        int | None, create_option("For trees: one pair, by its 1-based row in export pairs.")
    ] = None,
    logos: Annotated[
        Path | None,
        create_option("For networks: draw the motifs' logos in this PNG, SVG or PDF file."),
    ] = None,
    replace: ReplaceFile = False,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Show what a run relies on: tracks and regions for trees, motifs (as MEME) for networks."""
    from epitool.formats.meme import format_motifs

    explanation = epitool.explain(
        run, store=store, cells=cells or (), pair=pair, logos=logos, replace=replace, seed=seed
    )
    if not explanation.motifs:
        print_rows(explanation.contributions, as_json, render_contributions)
    elif as_json:
        rows = [
            {
                "motif": motif.name,
                "sites": motif.site_count,
                "probabilities": motif.probabilities.tolist(),
            }
            for motif in explanation.motifs
        ]
        print_rows(rows, as_json, render_all_columns)
    else:
        write_stdout(format_motifs(explanation.motifs))


COMMANDS = [Command("explain", run_explain)]
