"""Print docs/commands.md from the command line's definitions: make reference."""

import typer

from epitool.cli.app import create_application

INTRODUCTION = """\
# Commands

`make reference` generates this page from the commands' help.

Results go to stdout: a table on a terminal, and otherwise TSV with a header and `NA` for a missing
value. Progress and messages go to stderr, and `-` reads stdin. An error or a warning ends with its
[code](api.md#errors-and-warnings) in brackets. Repeating an option that takes one value
is a usage error.

| Exit code | Meaning |
|---|---|
| 0 | Success |
| 1 | Invalid input, or a failure of the system |
| 2 | Invalid usage |
| 3 | `audit --strict` found a leak |
| 130 | Interrupted by Ctrl-C |

`epitool --install-completion` sets up completion for your shell."""


def format_row(parameter):
    if parameter.param_type_name == "option":
        names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    else:
        names = parameter.metavar or parameter.name.upper()
    suffix = ""
    if parameter.required:
        suffix = " Required."
    elif parameter.default not in (None, "") and parameter.default is not False:
        suffix = f" Default: `{parameter.default}`."
    return f"| `{names}` | {parameter.help}{suffix} |"


def format_table(parameters):
    return "\n".join(["| Option | Meaning |", "|---|---|", *map(format_row, parameters)])


def load_commands():
    """Load Typer's commands by their full name, such as "export pairs"."""
    commands = {}
    for name, command in typer.main.get_command(create_application()).commands.items():
        subcommands = getattr(command, "commands", {"": command})
        commands |= {f"{name} {suffix}".strip(): item for suffix, item in subcommands.items()}
    return commands


def format_reference():
    commands = load_commands()
    common_names = ("store", "cells", "seed", "threads", "quiet", "as_json")
    common_parameters = [item for item in commands["train"].params if item.name in common_names]
    common_help_texts = {parameter.help for parameter in common_parameters}
    sections = [INTRODUCTION, "## Options of every command", format_table(common_parameters)]
    for name, command in commands.items():
        parameters = [
            parameter
            for parameter in command.params
            if parameter.help not in common_help_texts and not parameter.hidden
        ]
        sections += [f"## {name}", command.help, format_table(parameters)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    print(format_reference(), end="")
