"""The `epitool` application: its commands, its errors, and the respelling of Python as flags."""

import ast
import errno
import functools
import importlib
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from epitool import __version__
from epitool.cli import INTERRUPTED_EXIT_CODE
from epitool.cli.commands import Command, create_option
from epitool.cli.output import display_messages, print_message
from epitool.errors import UserError

# The modules of `epitool.cli.commands`, in the order of --help.
_COMMAND_MODULES = [
    "link",
    "compare",
    "prioritize",
    "enrich",
    "demo",
    "fetch",
    "convert",
    "info",
    "remove",
    "split",
    "augment",
    "features",
    "train",
    "propensity",
    "overlap",
    "evaluate",
    "audit",
    "report",
    "pairs",
    "predict",
    "explain",
    "attribute",
    "export",
]  # fmt: skip

_MEMORY_HINT = "Use fewer --threads, fewer pairs or a smaller model, or allocate more memory."
_SPACE_HINT = "Free some space and repeat the command; completed work is reused."
_PERMISSION_HINT = "Choose a writable directory, or change its permissions."
_FILE_SYSTEM_HINT = "The disk or network file system failed. Repeat the command."
_ERRNO_HINTS = {
    errno.ENOSPC: _SPACE_HINT,
    errno.EDQUOT: _SPACE_HINT,
    errno.EFBIG: "Free some space, or raise the limit on file size (ulimit -f).",
    errno.EROFS: "Choose a writable directory.",
    errno.EACCES: _PERMISSION_HINT,
    errno.EPERM: _PERMISSION_HINT,
    errno.ENOENT: "Check the path.",
    errno.EISDIR: "Check the path.",
    errno.ENOTDIR: "A component of the path is a file, not a directory.",
    errno.EEXIST: "Choose another name.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n), or use fewer --threads.",
    errno.ENOMEM: _MEMORY_HINT,
    errno.ENOLCK: "Put the store on a file system that supports locks.",
    errno.EIO: _FILE_SYSTEM_HINT,
    errno.ESTALE: _FILE_SYSTEM_HINT,
}


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which Typer would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        parameter: Any
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not (parameter.multiple or parameter.is_flag or ctx.resilient_parsing):
                ctx.fail(f"Option {parameter.opts[0]} takes one value, but is given {count} times.")
        return super().parse_args(ctx, args)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"epitool {__version__}")
        raise typer.Exit


def _handle_root_options(
    version: Annotated[
        bool,
        create_option("Show the version.", "--version", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Predict enhancer-promoter interactions, and find out how much of any score is real."""


def _import_command_module(name: str) -> Any:
    return importlib.import_module(f"epitool.cli.commands.{name}")


def create_application(arguments: Sequence[str] = ()) -> typer.Typer:
    """Create the application with only the command in `arguments`, if any, which is faster."""
    application = typer.Typer(
        callback=_handle_root_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich would double the time that --help takes
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in [name for name in _COMMAND_MODULES if name in arguments[:1]] or _COMMAND_MODULES:
        module = _import_command_module(name)
        group = application
        if len(module.COMMANDS) > 1:
            group = typer.Typer(help=module.GROUP_HELP, no_args_is_help=True)
            application.add_typer(group, name=name)
        for command in module.COMMANDS:
            group.command(command.name.split()[-1], cls=_StrictCommand)(command.create_callback())
    return application


def format_error(error: UserError | MemoryError | OSError) -> str:
    """Format the cause, the remedy if the error determines one, and the code."""
    if isinstance(error, UserError):
        return f"Error: {error} [{error.code}]"
    if isinstance(error, MemoryError):
        return f"Error: Out of memory. {_MEMORY_HINT} [out_of_memory]"
    location = f"{error.filename}: " if error.filename else ""
    text = f"{location}{error.strerror or error}. {_ERRNO_HINTS.get(error.errno or 0, '')}"
    return f"Error: {text.strip()} [os_error]"


def run_command_line(arguments: Sequence[str]) -> int:
    """Run the command, print any error, and return the exit code."""
    respell = functools.partial(respell_message, arguments=arguments)
    try:
        with display_messages(respell):
            create_application(arguments)(list(arguments), prog_name="epitool")
    except (UserError, MemoryError, OSError) as error:
        print_message(respell(format_error(error)))
        return 1
    except SystemExit as exit_request:
        if exit_request.code == INTERRUPTED_EXIT_CODE:
            print_message("Interrupted. The same command resumes the work.")
        return int(exit_request.code or 0)
    return 0


def respell_message(message: str, arguments: Sequence[str] = ()) -> str:
    """Respell the Python in backticks as flags and commands. Other text in backticks is unchanged.

    A keyword is looked up in the command that `arguments` run, and then in all the others.
    """
    return re.sub(r"`([^`\n]+)`", lambda match: _respell(match[1], arguments) or match[0], message)


def iter_commands(module_names: Sequence[str] = _COMMAND_MODULES) -> Iterator[Command]:
    for name in module_names:
        yield from _import_command_module(name).COMMANDS


@functools.cache
def _get_parameters(command: Command) -> dict[str, Any]:
    """Get Typer's parameters of `command`, by their API keyword."""
    application = typer.Typer(add_completion=False)
    application.command()(command.create_callback())
    return {str(item.name): item for item in typer.main.get_command(application).params}


def _find_parameter(keyword: str, arguments: Sequence[str]) -> Any:
    for command in iter_commands([name for name in _COMMAND_MODULES if name in arguments[:1]]):
        if command.name.split()[1:] in ([], list(arguments[1:2])) and (
            parameter := _get_parameters(command).get(keyword)
        ):
            return parameter
    parameters = filter(None, (_get_parameters(other).get(keyword) for other in iter_commands()))
    return min(parameters, key=lambda item: item.param_type_name != "option", default=None)


def _respell(code: str, arguments: Sequence[str]) -> str | None:
    """Respell a keyword, keyword arguments or a call. Return None for anything else."""
    source = f"_({code})"
    try:
        call: Any = ast.parse(source, mode="eval").body
        if call.keywords:
            return shlex.join(_spell_keywords(call, source, arguments))
        [node] = call.args
        if isinstance(node, ast.Call):
            return _spell_call(node, source, arguments)
        keyword = node.attr if isinstance(node, ast.Attribute) else node.id
    except (SyntaxError, ValueError, AttributeError, LookupError):
        return None
    if parameter := _find_parameter(keyword, arguments):
        is_option = parameter.param_type_name == "option"
        return parameter.opts[0] if is_option else parameter.metavar or keyword.upper()
    names = (command.name for command in iter_commands() if keyword in command.functions)
    return next((f"`epitool {name}`" for name in names), None)


def _spell_call(call: ast.Call, source: str, arguments: Sequence[str]) -> str:
    function = ast.unparse(call.func).removeprefix("epitool.")
    if function in ("Training", "NetworkSettings", "TreeSettings"):
        return shlex.join(_spell_keywords(call, source, arguments))
    for command in iter_commands():
        if function in command.functions:
            words = ["epitool", *command.name.split()]
            parameters = _get_parameters(command)
            leading_keywords = iter(command.functions[function] or parameters)
            for node, keyword in zip(call.args, leading_keywords):
                words += _spell_argument(keyword, node, source, command.name.split())
            if command.functions[function]:
                words += [parameters[keyword].opts[0] for keyword in leading_keywords]
            return f"`{shlex.join(words + _spell_keywords(call, source, command.name.split()))}`"
    raise LookupError(function)


def _spell_keywords(call: ast.Call, source: str, arguments: Sequence[str]) -> list[str]:
    return [
        word
        for keyword in call.keywords
        for word in _spell_argument(str(keyword.arg), keyword.value, source, arguments)
    ]


def _spell_argument(
    keyword: str, node: ast.expr, source: str, arguments: Sequence[str]
) -> list[str]:
    """Spell `keyword=node` as command-line words, or raise LookupError."""
    if isinstance(node, ast.Call):  # a settings class, whose fields are options
        return _spell_keywords(node, source, arguments)
    if isinstance(node, ast.List | ast.Tuple):
        spelled = (_spell_argument(keyword, item, source, arguments) for item in node.elts)
        return [word for words in spelled for word in words]
    # A placeholder such as FILE is not a constant, and keeps its text.
    value = node.value if isinstance(node, ast.Constant) else ast.get_source_segment(source, node)
    if value is Ellipsis:
        return ["..."]
    if not (parameter := _find_parameter(keyword, arguments)):
        # Each choice of `protocol` is a flag of its own.
        parameter = _find_parameter(str(value).replace("-", "_"), arguments)
        if not getattr(parameter, "is_flag", False):
            raise LookupError(keyword)
        value = True
    if parameter.param_type_name != "option":
        return [str(value)]
    if value is False or value is None:
        return parameter.secondary_opts[:1] or ["no", parameter.opts[0]]
    return parameter.opts[:1] if value is True else [parameter.opts[0], str(value)]
