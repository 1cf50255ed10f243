"""The exception for invalid input, and the checks that raise it.

In a message, text in backticks is Python: a keyword such as `ctcf_sites`, an argument such as
`replace=True`, or a call. The command line respells it as a flag or a command.
"""

import errno
import importlib
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_KEYWORD = re.compile(r"`([a-z_][a-z0-9_]*)[`=]")


class UserError(Exception):
    """Invalid input or an impossible request. The message gives the cause and the remedy.

    Attributes
    ----------
    code : str
        Identifies the cause, such as "assembly_mismatch". It is stable across releases, whereas
        the message is not.
    parameter : str or None
        The first keyword that the message names.
    """

    def __init__(self, message: str, *, code: str = "invalid_input") -> None:
        super().__init__(message)
        self.code = code

    @property
    def parameter(self) -> str | None:
        match = _KEYWORD.search(str(self))
        return match[1] if match else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask pickles a worker's exception. Skip __init__, whose parameters differ from `args`.
        return type(self).__new__, (type(self), *self.args), self.__dict__


def require(condition: object, message: str, *, code: str) -> None:
    """Raise UserError unless `condition` is true."""
    if not condition:
        raise UserError(message, code=code)


def require_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    """Raise UserError unless the `value` of the keyword `parameter` is among `choices`."""
    require(
        value in choices,
        f"Invalid value {value!r} for `{parameter}`. Choose from: {', '.join(choices)}.",
        code="invalid_choice",
    )


@contextmanager
def locate_write_errors(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Name `directory` in an error for lack of space, since a failed write has no file name."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS and not error.filename:
            error.filename = os.fspath(directory)
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise UserError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UserError(
            f"The package {package} of the extra {extra!r} is not installed. "
            f"Run: pip install {package} (or, in epitool's source, pip install '.[{extra}]')",
            code="missing_extra",
        ) from error
