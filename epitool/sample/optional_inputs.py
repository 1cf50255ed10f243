"""The registry of a sample's optional inputs.

To add one, subclass InputSpec, list an instance in INPUT_SPECS, and name it in the
`accepted_inputs` of a feature set, whose builder calls `sample.get_input(spec)`. It then is a
keyword of `compute_features` and `predict`, a flag of their commands, and part of the cache key.

The command line imports this module to build its options, so heavy imports stay in the methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epitool.formats.expression import ExpressionTable
    from epitool.genome import Array
    from epitool.sample.contact_map import ContactMap
    from epitool.sample.sample import Sample


class InputSpec[T](ABC):
    """How one kind of input file is read, validated and stored. T is its value in a Sample."""

    name: str  # the keyword
    description: str  # the help of its flag
    # Further keywords with text values, such as a column name, and the help of each.
    options: Mapping[str, str] = MappingProxyType({})
    # Whether it replaces built-in data. If not, a model that was trained without it ignores it.
    has_default = False

    @abstractmethod
    def read_input(self, path: Path, sample: "Sample", options: Mapping[str, str]) -> T:
        """Read the file. `sample` has a name, reference and tracks; unset `options` are absent."""

    def validate_input(self, value: T, sample: "Sample") -> None:  # noqa: B027
        """Raise UserError if the value is inconsistent with the sample."""

    def write_arrays(self, value: T) -> "dict[str, Array]":
        """Convert the value to arrays that are stored with the features.

        Return none if it is too large. It is then reread from its file, which must be unchanged.
        """
        return {}

    def read_arrays(self, arrays: "Mapping[str, Array]") -> T:
        """Invert `write_arrays`."""
        raise NotImplementedError(f"{type(self).__name__} writes arrays, so it must read them")


class GeneClassesInput(InputSpec[frozenset[str]]):
    """The symbols of ubiquitously expressed genes.

    They are stored in the feature record and the model card instead of arrays, because a model
    applies the list that it was trained with to every sample.
    """

    name = "gene_classes"
    description = "A table that marks ubiquitously expressed genes."
    has_default = True

    def read_input(
        self, path: Path, sample: "Sample", options: Mapping[str, str]
    ) -> frozenset[str]:
        from epitool.formats.genes import read_ubiquitous_genes

        return read_ubiquitous_genes(path)


class ExpressionInput(InputSpec["ExpressionTable"]):
    """Measured expression, which replaces the prediction for the genes that it lists."""

    name = "expression"
    description = "RNA as TPM, RPKM, CPM or counts, by symbol or id. Default: predicted."
    options = MappingProxyType(
        {"expression_column": "The column of the expression table. Default: the sample's name."}
    )
    has_default = True

    def read_input(
        self, path: Path, sample: "Sample", options: Mapping[str, str]
    ) -> "ExpressionTable":
        from epitool.formats.expression import read_expression

        return read_expression(path, options.get("expression_column"), sample.name)

    def write_arrays(self, value: "ExpressionTable") -> "dict[str, Array]":
        return {"names": value.names.ravel(), "values": value.values}

    def read_arrays(self, arrays: "Mapping[str, Array]") -> "ExpressionTable":
        from epitool.formats.expression import ExpressionTable

        return ExpressionTable(arrays["names"].reshape(len(arrays["values"]), -1), arrays["values"])


class ContactsInput(InputSpec["ContactMap"]):
    """A contact map, which replaces ABC's power law."""

    name = "contacts"
    description = "A Hi-C or Micro-C map, as .cool, .mcool or .hic. Only abc scores with it."
    has_default = True

    def read_input(self, path: Path, sample: "Sample", options: Mapping[str, str]) -> "ContactMap":
        from epitool.sample.contact_map import ContactMap

        return ContactMap(path)

    def validate_input(self, value: "ContactMap", sample: "Sample") -> None:
        value.validate_sample(sample)


GENE_CLASSES = GeneClassesInput()
EXPRESSION = ExpressionInput()
CONTACTS = ContactsInput()

_SPECS: list[InputSpec[Any]] = [GENE_CLASSES, EXPRESSION, CONTACTS]
INPUT_SPECS = {spec.name: spec for spec in _SPECS}
