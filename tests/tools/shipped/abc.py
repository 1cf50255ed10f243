"""The shipped ABC model. It has no parameters; the benchmark supplies the metrics of its card."""

from tests.tools.shipped.crispr import build_on_benchmark

CREDIT = (
    "The Activity-by-Contact model of Fulco et al. 2019 and Nasser et al. 2021, with the constants "
    "of broadinstitute/ABC-Enhancer-Gene-Prediction (MIT). Measured on the ENCODE CRISPR benchmark "
    "(EngreitzLab/CRISPR_comparison, MIT) with ENCODE's K562 peaks."
)


def build_model(data, output):
    build_on_benchmark("abc", data, output, CREDIT)
