"""Digests of live Python objects, which cover the code and the values that they can reach.

The digest of a user's model is a cache key, so it must change with any edit. It is computed from
the loaded objects and not from source files: a notebook has none, and a file can differ from what
was imported.
"""

import contextlib
import dis
import functools
import inspect
import re
import secrets
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from epitool.runtime.digests import compute_digest, compute_file_digest

# These are identified by version, since their files are too many to read on each call.
_VERSIONED_PACKAGES = ("epitool", "numpy", "pandas", "scipy", "sklearn", "torch")
_HOOKS_PATTERN = re.compile(r"_(forward|backward|(load_)?state_dict)_(pre_|post_)?hooks\w*")
_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes, type(...))
# Class and module attributes that describe a definition's location, or that are lazy caches.
_IGNORED_ATTRIBUTES = frozenset(
    [
        "__module__",
        "__doc__",
        "__dict__",
        "__weakref__",
        "__firstlineno__",
        "__static_attributes__",
        "__slotnames__",
        "__annotations__",
        "__annotate__",
        "__annotate_func__",
        "__annotations_cache__",
        "_abc_impl",
        "__builtins__",
        "__conditional_annotations__",
        "__name__",
        "__file__",
        "__cached__",
        "__path__",
        "__package__",
        "__spec__",
        "__loader__",
        "__warningregistry__",
    ]
)


@functools.cache
def _list_library_directories() -> list[Path]:
    directories = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    return [Path(directory) for directory in directories]


def _is_library(module_name: str) -> bool:
    """Check for an installed module, as opposed to a script, a notebook or an editable package."""
    if (
        module_name.partition(".")[0] in _VERSIONED_PACKAGES
        or module_name in sys.builtin_module_names
    ):
        return True
    path = getattr(sys.modules.get(module_name), "__file__", None)
    if not path or module_name == "__main__":
        return False
    return any(map(Path(path).is_relative_to, _list_library_directories()))


def _identify_package(name: str) -> str:
    """Identify an installed top-level package by its version or, as that may not change, files."""
    if name in sys.stdlib_module_names:
        return str(sys.version_info[:2])
    package = sys.modules[name]
    if name in _VERSIONED_PACKAGES:
        return str(package.__version__)
    directories = getattr(package, "__path__", ())
    paths = [path for directory in directories for path in sorted(Path(directory).rglob("*.py"))]
    if not paths and package.__file__:  # a single module
        paths = [Path(package.__file__)]
    digests = [compute_file_digest(path) for path in paths]
    return compute_digest(str(getattr(package, "__version__", "")), digests)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _find_dependencies(function: FunctionType) -> list[tuple[str, object]]:
    """Find the globals that `function` reads, and run the import statements in its body."""
    namespace = function.__globals__
    dependencies = []
    for code in _iter_code_objects(function.__code__):
        instructions = [
            item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"
        ]
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
                dependencies.append((name, namespace[name]))
            elif instruction.opname == "IMPORT_NAME":
                level, names = (operand.argval for operand in instructions[index - 2 : index])
                with contextlib.suppress(ImportError):  # an optional dependency
                    dependencies.append((name, __import__(name, namespace, None, names, level)))
    return dependencies


class CodeDigest:
    """An incremental digest of objects. Equal definitions give equal digests in any process."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        # By id: the visit's number, and the object, so that its id is not reused.
        self._visited: dict[int, tuple[int, object]] = {}
        self._packages: set[str] = set()
        self.user_modules: set[str] = set()  # those that define the user's code
        self.opaque_types: set[str] = set()  # of unreadable objects; they make the digest unique

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def update(self, value: object) -> None:
        # A stack instead of recursion, because a chain of references can be arbitrarily long.
        pending = [value]
        while pending:
            children = list(self._visit(pending.pop()))
            self._write(len(children))
            pending += reversed(children)

    def _write(self, *tokens: object) -> None:
        self._hash.update(ascii(tokens).encode())

    def _add_definition(self, module_name: str | None, name: str) -> bool:
        """Record where a definition is from, and return whether it is the user's own code."""
        module_name = str(module_name)
        if not _is_library(module_name):
            self.user_modules.add(module_name)
            return True
        self._write(module_name, name)
        package = module_name.partition(".")[0]
        if package not in self._packages:
            self._packages.add(package)
            self._write(_identify_package(package))
        return False

    def _visit(self, value: Any) -> Iterable[object]:
        """Hash the value's own content, and return the objects that it refers to."""
        if type(value) in _PRIMITIVE_TYPES:
            self._write(value)
            return ()
        self._write(type(value).__name__)
        if type(value) in (tuple, frozenset):  # whether equal ones are one object is arbitrary
            return value if type(value) is tuple else sorted(value, key=repr)
        if id(value) in self._visited:
            self._write(self._visited[id(value)][0])
            return ()
        self._visited[id(value)] = len(self._visited), value
        if type(value) in (list, set):
            return value if type(value) is list else sorted(value, key=repr)
        if type(value) in (dict, MappingProxyType):
            return value.items()
        if isinstance(value, ModuleType | type | FunctionType | CodeType):
            return self._visit_definition(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if inspect.ismemberdescriptor(value) or inspect.isgetsetdescriptor(value):
            return (value.__name__,)
        return self._visit_instance(value)

    def _visit_definition(self, value: ModuleType | type | FunctionType | CodeType) -> list[object]:
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return [
                value.co_code,
                value.co_exceptiontable,
                value.co_consts,
                value.co_names,
                signature,
            ]
        if isinstance(value, ModuleType):
            is_user_code = self._add_definition(value.__name__, "")
            return _list_attributes(vars(value)) if is_user_code else []
        if isinstance(value, type):
            if not self._add_definition(value.__module__, value.__qualname__):
                return []
            return [value.__name__, value.__bases__, *_list_attributes(vars(value))]
        # A library's decorator copies __module__, and keeps the user's function in its closure.
        closure = [_get_cell_contents(cell) for cell in value.__closure__ or ()]
        if not self._add_definition(value.__globals__.get("__name__"), value.__code__.co_qualname):
            return closure
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, defaults, vars(value), *closure, *_find_dependencies(value)]

    def _visit_instance(self, value: Any) -> Iterable[object]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # it would pickle its storage's address
            if torch.nn.parameter.is_lazy(value):
                return ()
            values = value.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8)
            return str(value.dtype), tuple(value.shape), value.requires_grad, values.numpy()
        # The keys of a module's hooks, and their handles, are numbered by a global counter.
        if torch and isinstance(value, torch.utils.hooks.RemovableHandle):
            return ()
        if torch and isinstance(value, torch.nn.Module):
            state = dict(vars(value))
            for name in filter(_HOOKS_PATTERN.fullmatch, vars(value)):
                state[name] = list(state[name].values())
            return type(value), state
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self._hash.update(value.tobytes())
            return str(value.dtype), value.shape
        try:
            # The pickle protocol lists an object's whole state. Nothing is serialized.
            reduced = value.__reduce_ex__(4)
        except Exception:  # each type raises its own
            self.opaque_types.add(type(value).__qualname__)
            return (secrets.token_hex(),)
        if isinstance(reduced, str):  # a global, such as a built-in or a cached function
            return reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
        return [type(value), *(tuple(p) if isinstance(p, Iterator) else p for p in reduced)]


def _list_attributes(namespace: Mapping[str, object]) -> list[object]:
    return [item for item in namespace.items() if item[0] not in _IGNORED_ATTRIBUTES]


def _get_cell_contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unassigned
        return None
