"""Rebuild shipped models from public data: python -m tests.tools.shipped NAME... DATA_DIRECTORY"""

import argparse
import importlib
import logging
from pathlib import Path

from epitool.linking.gene_model import MODEL_PATH
from epitool.predictor.predictor import MODEL_SUFFIX, SHIPPED_DIRECTORY

# Each is a module of this package that defines `build_model(data, output)`.
MODELS = ("abc", "contact", "regulation", "variants")  # the last one uses regulation's scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*MODELS, "all"])
    parser.add_argument("data", type=Path, help="the output directory of `epitool fetch models`")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("epitool").setLevel(logging.INFO)
    SHIPPED_DIRECTORY.mkdir(exist_ok=True)
    for name in MODELS if "all" in arguments.names else arguments.names:
        output = MODEL_PATH if name == "variants" else SHIPPED_DIRECTORY / f"{name}{MODEL_SUFFIX}"
        importlib.import_module(f"tests.tools.shipped.{name}").build_model(
            arguments.data.resolve(), output
        )
        print(f"{output}: {output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
