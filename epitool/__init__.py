"""Predict enhancer-promoter interactions, and find out how much of any score is real.

Each command is a function here. Every name is imported on first use, so `import epitool` loads
no other module, and the command line handles Ctrl-C from its start.
"""

import sys

__version__ = "0.4.0"

# The module of each public name. Type checkers see the same names in the imports below.
_MODULES = {
    "NetworkSettings": "settings",
    "PairDataset": "api.pair_dataset",
    "Training": "settings",
    "TreeSettings": "settings",
    "UserError": "errors",
    "audit": "api.audit",
    "augment": "api.augment",
    "compare_samples": "api.compare",
    "compute_enrichment": "api.enrich",
    "compute_attributions": "api.attribute",
    "compute_features": "api.features",
    "convert": "api.convert",
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "export_features": "api.export",
    "export_model": "api.export",
    "export_pairs": "api.export",
    "export_scores": "api.export",
    "export_sequences": "api.export",
    "fetch": "api.fetch",
    "import_scores": "api.import_scores",
    "info": "api.info",
    "link": "api.link",
    "load_features": "api.load_features",
    "load_torch_module": "api.load_torch_module",
    "overlap": "api.overlap",
    "overlap_matches": "api.overlap",
    "pairs": "api.pairs",
    "predict": "api.predict",
    "prioritize_genes": "api.prioritize",
    "propensity": "api.propensity",
    "remove": "api.remove",
    "split": "api.split",
    "train": "api.train",
    "write_report": "api.report",
}
__all__ = list(_MODULES)

TYPE_CHECKING = False  # type checkers recognise the name, and `typing` is slow to import
if TYPE_CHECKING:
    from epitool.api.attribute import compute_attributions as compute_attributions
    from epitool.api.audit import audit as audit
    from epitool.api.augment import augment as augment
    from epitool.api.compare import compare_samples as compare_samples
    from epitool.api.convert import convert as convert
    from epitool.api.demo import demo as demo
    from epitool.api.enrich import compute_enrichment as compute_enrichment
    from epitool.api.evaluate import evaluate as evaluate
    from epitool.api.explain import explain as explain
    from epitool.api.export import export_features as export_features
    from epitool.api.export import export_model as export_model
    from epitool.api.export import export_pairs as export_pairs
    from epitool.api.export import export_scores as export_scores
    from epitool.api.export import export_sequences as export_sequences
    from epitool.api.features import compute_features as compute_features
    from epitool.api.fetch import fetch as fetch
    from epitool.api.import_scores import import_scores as import_scores
    from epitool.api.info import info as info
    from epitool.api.link import link as link
    from epitool.api.load_features import load_features as load_features
    from epitool.api.load_torch_module import load_torch_module as load_torch_module
    from epitool.api.overlap import overlap as overlap
    from epitool.api.overlap import overlap_matches as overlap_matches
    from epitool.api.pair_dataset import PairDataset as PairDataset
    from epitool.api.pairs import pairs as pairs
    from epitool.api.predict import predict as predict
    from epitool.api.prioritize import prioritize_genes as prioritize_genes
    from epitool.api.propensity import propensity as propensity
    from epitool.api.remove import remove as remove
    from epitool.api.report import write_report as write_report
    from epitool.api.split import split as split
    from epitool.api.train import train as train
    from epitool.errors import UserError as UserError
    from epitool.settings import NetworkSettings as NetworkSettings
    from epitool.settings import Training as Training
    from epitool.settings import TreeSettings as TreeSettings
else:

    def __getattr__(name: str) -> object:
        import importlib

        if name not in _MODULES:
            raise AttributeError(f"module 'epitool' has no attribute {name!r}")
        return getattr(importlib.import_module(f"epitool.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]

    class _Package(type(sys)):
        def __setattr__(self, name: str, value: object) -> None:
            # Importing the subpackage `audit` binds it here, which would shadow the function.
            if not (name in _MODULES and isinstance(value, type(sys))):
                super().__setattr__(name, value)

    sys.modules[__name__].__class__ = _Package
