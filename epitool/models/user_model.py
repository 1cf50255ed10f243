"""A user's own model: its factory, its kind, and the digest that keys its fits."""

import copy
import importlib
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from epitool import registry
from epitool.errors import UserError, import_extra, require
from epitool.registry import ModelSpec
from epitool.runtime.code_digests import CodeDigest
from epitool.runtime.progress import log_warning

_IMPORT_PATH_PATTERN = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
# By import path: the content of the user's source files when it was last resolved.
_imported_sources: dict[str, dict[str, bytes]] = {}


class Estimator(Protocol):
    def fit(self, X: Any, y: Any) -> Any: ...


# "package.module:factory", a factory, an nn.Module (which is callable), or a classifier.
type ModelArgument = str | Callable[..., Any] | Estimator


@dataclass(frozen=True)
class UserModel:
    factory: Callable[[], Any]
    spec: ModelSpec
    name: str  # for run names and messages
    digest: str  # of the factory's code and of the model that it returns
    module_names: tuple[str, ...]  # the user's modules that the model depends on

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the code itself to a Dask worker, which may lack it or have an outdated import."""
        cloudpickle = import_extra("cloudpickle", "cluster")
        names = set(self.module_names) - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in names if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            payload = cloudpickle.dumps(self.factory)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return _restore_user_model, (payload, self.spec, self.name, self.digest, self.module_names)


def _restore_user_model(payload: bytes, *fields: Any) -> UserModel:
    return UserModel(pickle.loads(payload), *fields)


def _read_sources(module_names: Iterable[str]) -> dict[str, bytes]:
    paths = {name: getattr(sys.modules.get(name), "__file__", None) for name in module_names}
    return {
        name: Path(path).read_bytes()
        for name, path in paths.items()
        if name != "__main__" and path and Path(path).is_file()
    }


def _import_factory(path: str) -> Any:
    """Import "package.module:name", also from the working directory, as `python -m` does."""
    require(
        _IMPORT_PATH_PATTERN.fullmatch(path),
        f"Invalid value {path!r} for `model`. Use package.module:factory, such as "
        "my_model:create_model for the file my_model.py.",
        code="invalid_choice",
    )
    module_name, _, attribute_path = path.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    sources = _imported_sources.pop(path, {})
    if _read_sources(sources) != sources:  # edited during this process, as in a notebook
        for name in sources:
            sys.modules.pop(name, None)
    importlib.invalidate_caches()
    try:
        value = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import `model` {path!r}: {error}. Run in the module's directory, or install "
            "what is missing.",
            code="model_not_found",
        ) from error
    for name in attribute_path.split("."):
        require(
            hasattr(value, name),
            f"Invalid value {path!r} for `model`: module {module_name!r} has no {name!r}.",
            code="model_not_found",
        )
        value = getattr(value, name)
    return value


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # a module cannot exist unless PyTorch is imported
    return torch is not None and isinstance(value, torch.nn.Module)


def _is_estimator(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "fit")


def _to_factory(model: Any) -> Callable[[], Any]:
    if _is_module(model):
        log_warning(
            "`model` is a module, so every fit starts from its current weights, and the audit "
            "cannot know what they were trained on. Pass a factory to initialize them for each "
            "seed, or `init` to fine-tune a run.",
            code="untracked_weights",
        )
        return partial(copy.deepcopy, model)
    if _is_estimator(model):
        from sklearn.base import clone

        return partial(clone, model, safe=False)
    require(
        callable(model),
        f"`model` must be a model's name, a factory or a classifier, not {type(model).__name__!r}.",
        code="invalid_model",
    )
    return model


def _call_factory(factory: Callable[[], Any]) -> Any:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise UserError(
            f"The factory in `model` must take no arguments ({error}). Wrap it in a function that "
            "supplies them.",
            code="invalid_model",
        ) from None
    return factory()


def resolve_user_model(model: ModelArgument) -> UserModel:
    """Import the model if it is a path, and build it once to find its kind and its digest."""
    factory = _to_factory(_import_factory(model) if isinstance(model, str) else model)
    instance = _call_factory(factory)
    if _is_module(instance):
        from epitool.models.neural.user_network import create_seeded_module

        spec = registry.USER_MODULE
        instance = create_seeded_module(factory, seed=0)
    else:
        require(
            _is_estimator(instance)
            and (hasattr(instance, "predict_proba") or hasattr(instance, "decision_function")),
            f"`model` gives an object of type {type(instance).__name__!r}, but must give a "
            "torch.nn.Module, or a classifier with fit and predict_proba or decision_function.",
            code="invalid_model",
        )
        spec = registry.USER_ESTIMATOR
    digest = CodeDigest()
    # The instance covers what the factory reads from files or the environment.
    digest.update((factory, instance))
    if isinstance(model, str):
        _imported_sources[model] = _read_sources({model.partition(":")[0], *digest.user_modules})
    if digest.opaque_types:
        log_warning(
            f"`model` refers to objects of type {', '.join(sorted(digest.opaque_types))}, whose "
            "state cannot be read, so its fits are neither reused nor resumed.",
            code="model_not_cached",
        )
    while steps := getattr(instance, "steps", None) if spec is registry.USER_ESTIMATOR else None:
        _, instance = steps[-1]  # a pipeline is named after its classifier
    name = re.sub(r"[^a-z0-9]", "", type(instance).__name__.lower()) or spec.name
    return UserModel(factory, spec, name, digest.hexdigest(), tuple(sorted(digest.user_modules)))
