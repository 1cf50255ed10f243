"""The commands, a module each, and the options that they share.

A module lists its commands in `COMMANDS`. A command's function translates options, calls the API
and passes the result to `output`, and its docstring is its help. Its parameters are named as the
API's keywords, the positional ones first and in order: messages are respelled from them.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from epitool import settings
from epitool.runtime.parallel import limit_threads
from epitool.runtime.progress import log, log_warning
from epitool.sample.optional_inputs import INPUT_SPECS


def create_option(help_text: str, *flags: str, **attributes: Any) -> Any:
    return typer.Option(*flags, help=help_text, **attributes)


def create_choice(help_text: str, choices: Collection[str], *flags: str) -> Any:
    """Create a text option for which any value but the `choices` is a usage error."""

    def validate_choice(value: Any) -> Any:
        for item in settings.to_tuple(value):
            if item not in choices:
                raise typer.BadParameter(f"{item!r} is not one of {', '.join(choices)}.")
        return value

    return create_option(
        f"{help_text} One of: {', '.join(choices)}.",
        *flags,
        callback=validate_choice,
        autocompletion=lambda: list(choices),
        metavar="NAME",
    )


def _validate_device(value: str) -> str:
    if not settings.is_valid_device(value):
        raise typer.BadParameter(f"{value!r} is not one of {settings.DEVICE_CHOICES}.")
    return value


Store = Annotated[
    Path | None,
    create_option(f"The store. Default: $EPITOOL_STORE, else {settings.DEFAULT_STORE_PATH}."),
]
Cells = Annotated[
    list[str] | None, create_option("A cell line; repeatable. Default: all.", "--cell")
]
Seed = Annotated[int, create_option("The random seed.")]
Json = Annotated[bool, create_option("Print the result as JSON.", "--json")]
Run = Annotated[str, typer.Argument(help="A run.")]
Runs = Annotated[list[str] | None, typer.Argument(help="Runs. Default: all.")]
Split = Annotated[
    str | None,
    create_option("chromosome, locus, random, or a stored split. Default: the strictest."),
]
Fold = Annotated[
    str | None,
    create_option("The fold to hold out, or all. Default: the first for networks, else all."),
]
Replace = Annotated[bool, create_option("Overwrite an entry of the same name.", "--replace")]
ReplaceFile = Annotated[
    bool, create_option("Overwrite a file that epitool did not write.", "--replace")
]
Device = Annotated[
    str,
    create_option(
        f"The device for networks. One of: {settings.DEVICE_CHOICES}.",
        callback=_validate_device,
        autocompletion=lambda: settings.DEVICES,
        metavar="NAME",
    ),
]
Style = Annotated[str, create_choice("The output format.", settings.LINK_STYLES, "--format")]
Genome = Annotated[Path | None, create_option("A genome, as FASTA or 2bit.")]
Assembly = Annotated[
    str | None, create_option("The assembly, such as hg19. It overrides a file's name.")
]
Tracks = Annotated[
    Path | None, create_option("A manifest of tracks, with the columns name and filename.")
]
CtcfSites = Annotated[Path | None, create_option("Stranded CTCF motif sites, as BED6.")]
_PeaksFormat = Annotated[
    str | None,
    create_option('Override what is detected in --peaks, as in "signal=liver" or "peaks 1-based".'),
]
_GenesFormat = Annotated[
    str | None,
    create_option('Override what is detected in --genes, as in "exons" or "upstream=2000".'),
]
_Motifs = Annotated[Path | None, create_option("Motifs in MEME format, to scan the genome for.")]
Genes = Annotated[Path | None, create_option("Genes, as GTF, GFF3 or a BED of gene bodies.")]
Regions = Annotated[
    Path | None,
    create_option("Print only the elements that overlap these, such as differential peaks."),
]
MaxLinkDistance = Annotated[
    int | None,
    create_option(
        "The largest distance of a pair, in bases, up to 2000000. Default: 1000000. For abc, "
        "both are 5000000.",
        metavar="N",
    ),
]
Promoters = Annotated[
    bool, create_option("Print the elements that are promoters.", "--promoters/--no-promoters")
]
Validate = Annotated[
    bool,
    create_option(
        "Refuse a sample that fails a content check. With --no-validate, only warn.",
        "--validate/--no-validate",
    ),
]
ReverseComplement = Annotated[
    bool, create_option("Also augment with reverse complements.", "--reverse-complement")
]
_Threads = Annotated[
    int | None, create_option("The number of threads. Default: one per available core.", min=1)
]
_Quiet = Annotated[bool, create_option("Print only warnings and errors.", "--quiet", "-q")]

# The annotation and default of each option that every command accepts.
_COMMON_OPTIONS: dict[str, tuple[Any, Any]] = {
    "store": (Store, None),
    "cells": (Cells, None),
    "seed": (Seed, 0),
    "threads": (_Threads, None),
    "quiet": (_Quiet, False),
    "as_json": (Json, False),
}
# The common options that a command may have no use for.
_OPTIONAL_FLAGS = {"store": "--store", "cells": "--cell", "seed": "--seed"}


def _create_sample_parameters(declared: Collection[str]) -> list[inspect.Parameter]:
    """Create the options for which `**inputs` stands in a command's function.

    A function that declares `assembly` declares the sample's files too, and gets only the options
    of INPUT_SPECS, and the formats of its files.
    """
    annotations: dict[str, Any] = {}
    if "peaks" in declared:
        annotations["peaks_format"] = _PeaksFormat
    if "genes" in declared or "assembly" not in declared:
        annotations["genes_format"] = _GenesFormat
    for spec in INPUT_SPECS.values():
        annotations[spec.name] = Annotated[Path | None, create_option(spec.description)]
        for name, description in spec.options.items():
            annotations[name] = Annotated[str | None, create_option(description)]
    kind: Any = inspect.Parameter.KEYWORD_ONLY
    if "assembly" not in declared:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        annotations = {
            "tracks": Tracks,
            "ctcf_sites": CtcfSites,
            "motifs": _Motifs,
            "genome": Genome,
            "genes": Genes,
            **annotations,
            "assembly": Assembly,
        }
    return [
        inspect.Parameter(name, kind, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]


def _list_parameters(function: Callable[..., None]) -> list[inspect.Parameter]:
    """List a command's parameters, with any `**inputs` expanded before the keyword-only ones."""
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        parameters[-1:] = _create_sample_parameters([item.name for item in parameters])
    return sorted(parameters, key=lambda parameter: parameter.kind)


@dataclass(frozen=True, eq=False)
class Command:
    """A command, such as "link" or "export pairs".

    `aliases` lists the API functions that it runs, if not just the one of its own name. Each maps
    to the parameters that its positional arguments fill, if not the command's leading ones; those
    that a call leaves unfilled are spelled as bare flags.
    """

    name: str
    function: Callable[..., None]
    aliases: Mapping[str, Sequence[str]] | None = None

    @property
    def functions(self) -> Mapping[str, Sequence[str]]:
        return self.aliases or {self.name.replace(" ", "_"): ()}

    def create_callback(self) -> Callable[..., None]:
        """Wrap `function` for Typer, adding the common options that it does not declare.

        Every command accepts all of them, so that a script can pass one set everywhere. One that a
        command does not use is hidden from its help, and causes a warning.
        """
        parameters = _list_parameters(self.function)
        declared = [parameter.name for parameter in parameters]
        # `link` declares --cell with a single value.
        covered_names = {*declared, *(["cells"] if "cell" in declared else [])}
        ignored_names = [name for name in _OPTIONAL_FLAGS if name not in covered_names]
        for name, (annotation, default) in _COMMON_OPTIONS.items():
            if name in ignored_names:
                hidden_option = typer.Option(_OPTIONAL_FLAGS[name], hidden=True)
                annotation = Annotated[annotation.__origin__, hidden_option]
            if name not in covered_names:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(
                    inspect.Parameter(name, kind, default=default, annotation=annotation)
                )

        @functools.wraps(self.function)
        def run_command(**options: Any) -> None:
            log.setLevel("WARNING" if options["quiet"] else "INFO")
            limit_threads(options["threads"])
            if flags := [_OPTIONAL_FLAGS[name] for name in ignored_names if options[name]]:
                log_warning(f"{self.name} ignores {' and '.join(flags)}.", code="unused_option")
            self.function(**{name: options[name] for name in declared})

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_command
