"""The quality record of a sample, against counts from the simulation."""

import numpy as np

from epitool.linking.inputs import bind_predictor
from epitool.linking.quality import check_sample
from epitool.linking.scoring import Linker
from epitool.predictor.predictor import Predictor
from epitool.sample.candidates import Candidates
from tests import screens
from tests.support import get_log_message


def test_quality_record_counts_reads_and_open_promoters(caplog):
    sample = screens.simulate_sample()
    elements = Candidates.from_sample(sample).elements
    elements.signal[:] = np.rint(elements.signal)
    candidates = Candidates.from_elements(sample, elements, has_read_counts=True)
    linker = Linker(candidates, bind_predictor(Predictor.open("regulation"), sample, candidates))
    quality = check_sample(linker)

    sites = candidates.start_sites
    peaks = elements.intervals[elements.signal > elements.signal.min()]
    is_open = [
        ((peaks.chrom == chrom) & (peaks.start < site + 500) & (peaks.end > site - 500)).any()
        for chrom, site in zip(sites.chrom, sites.start)
    ]
    assert quality["read_count"] == elements.signal.sum()
    assert quality["open_promoter_count"] == sum(is_open)
    assert 0 < quality["active_gene_count"] < quality["gene_count"] <= len(sites)
    assert 500_000 < quality["depth"] < 2_000_000 and quality["finding"] == "low_depth"
    assert f"{quality['read_count']:,} reads" in get_log_message(caplog, "sample_quality")
