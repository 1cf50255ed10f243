"""The same peaks, genes, sites and loops in each schema. `{0}` and so on differ between rows."""

# start, end, 1-based start, name, signal, summit's offset, 1-based summit, summit
PEAK_ROWS = [
    (100000, 101000, 100001, "p1", 24, 100, 100101, 100100),
    (300000, 301000, 300001, "p2", 3, 900, 300901, 300900),
]
_BED6 = "chr1 {0} {1} {3} 77 ."
# By tool: the expected schema, the header, the row template, and the fields that it provides.
PEAKS = {
    "narrowPeak": ("narrowPeak", "", _BED6 + " {4} 9.5 7 {5}", "signal summit"),
    "Genrich": ("narrowPeak", "", _BED6 + " {4}.000000 9.5 -1 {5}", "signal summit"),
    "IDR": (
        "narrowPeak",
        "",
        _BED6 + " {4} -1 -1 {5} 2.10 3.00 {0} {1} 8 9 {0} {1} 7 6",
        "signal summit",
    ),
    "bdgpeakcall": (
        "narrowPeak",
        'track~type=narrowPeak~name="x"',
        "chr1 {0} {1} {3} {4} . 0 0 0 {5}",
        "signal summit",
    ),
    "UCSC's narrowPeak": (
        "a table of intervals",
        "#bin chrom chromStart chromEnd name score strand signalValue pValue qValue peak",
        "585 " + _BED6 + " {4} 9 7 {5}",
        "signal summit",
    ),
    "broadPeak": ("broadPeak", "", _BED6 + " {4} 9.5 7", "signal"),
    "IDR's broadPeak": (
        "broadPeak",
        "",
        _BED6 + " {4} -1 -1 2.15 3.25 {0} {1} 8 {0} {1} 7",
        "signal",
    ),
    "HMMRATAC": (
        "gappedPeak",
        "",
        "chr1 {0} {1} {3} . . {2} {6} 255,0,0 3 1,400,1 0,300,999 {4} -1 -1",
        "signal",
    ),
    "MACS's gappedPeak": ("gappedPeak", "", _BED6 + " 0 0 0 2 1,1 0,999 {4} 9 7", "signal"),
    "MACS": (
        "a table of intervals",
        "#~This~file~is~generated~by~MACS\n"
        "\nchr start end length abs_summit pileup -log10(pvalue) fold_enrichment -log10(qvalue) "
        "name",
        "chr1 {2} {1} 1000 {6} 40 30 {4} 27 {3}",
        "signal summit",
    ),
    "MACS --broad": (
        "a table of intervals",
        "chr start end length pileup -log10(pvalue) fold_enrichment -log10(qvalue) name",
        "chr1 {2} {1} 1000 40 30 {4} 27 {3}",
        "signal",
    ),
    "findPeaks": (
        "HOMER's peaks",
        "#~HOMER~Peaks\n#PeakID chr start end strand Normalized~Tag~Count focus~ratio "
        "findPeaks~Score",
        "{3} chr1 {2} {1} + {4} 0.9 155",
        "signal",
    ),
    "annotatePeaks": (
        "HOMER's peaks",
        "PeakID~(cmd=annotatePeaks.pl~x~hg19) Chr Start End Strand Peak~Score Distance~to~TSS",
        "{3} chr1 {2} {1} + {4} -512",
        "signal",
    ),
    "mergePeaks": (
        "HOMER's peaks",
        "#name~(cmd~=~mergePeaks~a~b) chr start end strand Stat Parent~files",
        "{3} chr1 {2} {1} + {4} a|b",
        "signal",
    ),
    "HOMER without a header": ("a table of intervals", "", "{3} chr1 {2} {1} +", ""),
    "findPeaks without its header": ("HOMER's peaks", "", "{3} chr1 {2} {1} + {4} 0.9", "signal"),
    "UCSC's dump": ("narrowPeak", "", "585 " + _BED6 + " {4} 9 7 {5}", "signal summit"),
    "UCSC's broad dump": ("broadPeak", "", "585 " + _BED6 + " {4} 9 7", "signal"),
    "SEACR": ("SEACR's peaks", "", "chr1 {0} {1} {4} 1.5 chr1:{7}-{6}", "signal summit"),
    "cCREs": ("ENCODE's cCREs", "", "chr1 {0} {1} EH38D{0} EH38E{0} dELS,CTCF-bound", ""),
    "a biosample's cCREs": (
        "ENCODE's cCREs",
        "",
        "chr1 {0} {1} {3} 0 . {0} {1} 255,205,0 dELS All-data/Full-classification\n"
        "chr2 {0} {1} x 0 . {0} {1} 225,225,225 Low-DNase All-data/Full-classification",
        "",
    ),
    "ABC": (
        "a table of intervals",
        "chr start end ATAC.RPM name activity_base",
        "chr1 {0} {1} 0.7 {3} {4}",
        "signal",
    ),
    "SAF": ("a table of intervals", "GeneID Chr Start End Strand", "{3} chr1 {2} {1} +", ""),
    "Signac": (
        "Signac's peaks",
        "seqnames start end width strand score fold_change "
        "neg_log10qvalue_summit relative_summit_position",
        "chr1 {2} {1} 1000 * 77 {4} 9 {5}",
        "signal summit",
    ),
    "ChIPseeker": (
        "a table of intervals",
        "seqnames start end width strand signalValue peak geneId",
        "chr1 {2} {1} 1000 * {4} {5} 123",
        "signal summit",
    ),
    "write.table": (
        "a table of intervals",
        "seqnames start end width strand score",
        "1 chr1 {2} {1} 1000 * {4}",
        "signal",
    ),
    "epic2": (
        "a table of intervals",
        "#Chromosome Start End PValue Score Strand ChIPCount",
        "chr1 {0} {1} 1e-9 {4} . 50",
        "signal",
    ),
    "pandas": ("BED", "0 1 2 3 4", "chr1 {0} {1} {3} {4}", "signal"),
    "GFF": ("GFF", "##gff-version~3", "chr1 x peak {2} {1} {4} . . ID={3}", "signal"),
    "regions": ("a table of intervals", "", "chr1:{0}-{1}", ""),
    "BED3": ("BED", "", "chr1 {0} {1}", ""),
    "BED4 of numbers": ("BED", "", "chr1 {0} {1} {5}", ""),
    "BED6": ("BED", "", "chr1 {0} {1} {3} {4} +", "signal"),
    "BED6 and a gene": ("BED", "", "chr1 {0} {1} {3} {4} + GATA1 512", "signal"),
    "BED9 with a summit": ("BED", "", "chr1 {0} {1} {3} {4} . {7} {6} 0,0,0", "signal"),
    "BED12": ("BED12", "", "chr1 {0} {1} {3} {4} + {0} {1} 0 1 1000, 0,", "signal"),
    "BED and words": ("BED with columns of its own", "", "chr1 {0} {1} {3} distal active", ""),
}

# start, end, 1-based start, symbol, strand, id, strand as a number
GENE_ROWS = [
    (300000, 310000, 300001, "GA", "+", "ENSG01", 1),
    (400000, 420000, 400001, "GB", "-", "ENSG02", -1),
]
_GTF = 'gene_id~"{5}.7";~transcript_id~"T{3}";~gene_name~"{3}";'
_BLOCKS = "chr1 {4} {0} {1} {0} {1} 1 {0}, {1},"
# By tool: the expected schema, the header, the row template, and whether it has gene IDs.
GENES = {
    "GENCODE": (
        "GTF or GFF",
        "##provider:~GENCODE",
        "\n".join(
            "chr1 HAVANA " + kind + " {2} {1} . {4} . " + _GTF
            for kind in ("gene", "transcript", "exon")
        ),
        True,
    ),
    "GENCODE's GFF3": (
        "GTF or GFF",
        "##gff-version~3",
        "chr1 x gene {2} {1} . {4} . ID={5}.7;gene_id={5}.7;gene_name={3}\n"
        "chr1 x transcript {2} {1} . {4} . ID=T{3};Parent={5}.7",
        True,
    ),
    "Ensembl's GFF3": (
        "GTF or GFF",
        "##gff-version~3\n1 x chromosome 1 900000 . . . ID=chromosome:1",
        "1 x ncRNA_gene {2} {1} . {4} . "
        "ID=gene:{5};Name={3};description=a~gene~like~X;gene_id={5}\n"
        "1 x lnc_RNA {2} {1} . {4} . ID=transcript:T{3};Parent=gene:{5};Name={3}-201\n"
        "###",
        True,
    ),
    "RefSeq's GFF3": (
        "GTF or GFF",
        "##gff-version~3\nNC_000001.11 RefSeqFE promoter 7001 7600 . . . ID=id-1;gbkey=regulatory",
        "NC_000001.11 x pseudogene {2} {1} . {4} . ID=gene-{3};Name={3};gbkey=Gene;gene={3}\n"
        "NC_000001.11 x primary_transcript {2} {1} . {4} . ID=rna-{3};Parent=gene-{3}\n"
        "NC_000001.11 x miRNA {2} {2} . {4} . ID=rna-{3}-2;Parent=rna-{3}",
        False,
    ),
    "RefSeq's GTF": (
        "GTF or GFF",
        "#gtf-version~2.2",
        "NC_000001.11 x gene {2} {1} . {4} . "
        'gene_id~"{3}_1";~transcript_id~"";~description~"a~gene~like~X";~gene~"{3}";',
        False,
    ),
    "transcripts only": ("GTF or GFF", "", "chr1 refGene transcript {2} {1} . {4} . " + _GTF, True),
    "exons only": (
        "GTF or GFF",
        "",
        "chr1 x exon {2} {2} 0.0 {4} . " + _GTF + "\nchr1 x exon {1} {1} 0.0 {4} . " + _GTF,
        True,
    ),
    "gtf2bed": ("GTF or GFF as BED", "", "chr1 {0} {1} {5}.7 . {4} HAVANA gene . " + _GTF, True),
    "BED6": ("BED", "", "chr1 {0} {1} {3} 0 {4}", False),
    "BED12": ("a table of genes", "", "chr1 {0} {1} {3} 0 {4} {0} {1} 0 1 10000, 0,", False),
    "ABC": (
        "a table of genes",
        "#chr start end name score strand Ensembl_ID gene_type",
        "chr1 {0} {1} {3} 0 {4} {5} protein_coding",
        True,
    ),
    "ABC without a header": (
        "a table of genes",
        "",
        "chr1 {0} {1} {3} 0 {4} {5} protein_coding",
        True,
    ),
    "BED without scores": ("a table of genes", "", "chr1 {0} {1} {3} {4}", False),
    "BED with the strand first": ("a table of genes", "", "chr1 {0} {1} {4} {3}", False),
    "refGene": ("a table of genes", "", "585 NM_1 " + _BLOCKS + " 0 {3} cmpl cmpl -1,", False),
    "refFlat": ("a table of genes", "", "{3} NM_1 " + _BLOCKS, False),
    "genePred": ("a table of genes", "", "{3} " + _BLOCKS, False),
    "genePredExt": ("a table of genes", "", "NM_1 " + _BLOCKS + " 0 {3} cmpl cmpl -1,", False),
    "table browser": (
        "a table of genes",
        "#bin name chrom strand txStart txEnd name2",
        "585 NM_1 chr1 {4} {0} {1} {3}",
        False,
    ),
    "BioMart": (
        "a table of genes",
        "Gene~stable~ID Chromosome/scaffold~name Gene~start~(bp) Gene~end~(bp) Strand Gene~name",
        "{5} 1 {2} {1} {6} {3}",
        True,
    ),
    "R": (
        "a table of genes",
        "seqnames start end width strand gene_id symbol",
        "chr1 {2} {1} 1 {4} {5} {3}",
        True,
    ),
    "SAF": ("a table of genes", "GeneID Chr Start End Strand", "{3} chr1 {2} {1} {4}", False),
    "featureCounts": (
        "a table of genes",
        "Geneid Chr Start End Strand Length a.bam",
        "{3} chr1;chr1;chrY {2};{1};5 {2};{1};9 {4};{4};+ 2 7",
        False,
    ),
    "MAGMA": ("a table of genes", "", "{5} 1 {2} {1} {4} {3}", True),
    "annotables": (
        "a table of genes",
        "ensgene symbol chr start end strand",
        "{5} {3} 1 {2} {1} {6}",
        True,
    ),
    "gtfparse": (
        "a table of genes",
        "seqname feature start end strand gene_id gene_name",
        "chr1 gene {2} {1} {4} {5} {3}",
        True,
    ),
}

# start, end, 1-based start, strand, score, the factor, its JASPAR id
SITE_ROWS = [
    (1000, 1019, 1001, "+", 20, "CTCF", "MA0139.1"),
    (2000, 2010, 2001, "+", 9, "CTCFL", "MA1102.2"),
    (3000, 3019, 3001, "-", 15, "CTCF", "MA0139.1"),
]
_FIMO = (
    "motif_id motif_alt_id sequence_name start stop strand score p-value q-value matched_sequence"
)
SITES = {
    "BED": ("BED", "", "chr1 {0} {1} {5} {4} {3}"),
    "HOCOMOCO": ("BED", "", "chr1 {0} {1} {5}_HUMAN.H11MO.0.A {4} {3}"),
    "scanMotifGenomeWide": ("HOMER's sites", "", "{5}(Zf)/Homer-1 chr1 {2} {1} {3} {4} ACGT"),
    "JASPAR's ids": ("BED", "", "chr1 {0} {1} {6} {4} {3}"),
    "JASPAR's track": ("JASPAR's track", "", "chr1 {0} {1} {6} {4} {3} {5}"),
    "FIMO": ("FIMO's table", _FIMO, "M{0} {5} chr1 {2} {1} {3} {4} 1e-8 0.01 ACGT"),
    "FIMO on cut sequences": (
        "FIMO's table",
        _FIMO,
        "{6} {5} chr1:{0}-9000 1 19 {3} {4} 1e-8 0.01 ACGT",
    ),
    "FIMO 4": (
        "FIMO's table",
        "#pattern~name sequence~name start stop strand score",
        "{6} chr1 {2} {1} {3} {4}",
    ),
    "FIMO's GFF": (
        "GFF",
        "##gff-version~3",
        "chr1 fimo nucleotide_motif {2} {1} {4} {3} . Name={6}_chr1+;Alias={5}",
    ),
    "R": ("BED", "seqnames start end width strand name score", "chr1 {2} {1} 19 {3} {5} {4}"),
}

# both anchors' starts and ends, 1-based starts, midpoints, q, label, CHiCAGO's score
LOOP_ROWS = [
    (100000, 105000, 300000, 305000, 100001, 300001, 102500, 302500, 1e-6, 1, 9.5),
    (200000, 205000, 505000, 510000, 200001, 505001, 202500, 507500, 0.7, 0, 2.5),
]
_BEDPE = "chr1 {0} {1} chr1 {2} {3}"
_FROM_ONE = "chr1 {4} {1} chr1 {5} {3}"
_NAMES = "chrom1 start1 end1 chrom2 start2 end2"
# By tool: the expected schema, the header, the row template, and whether row 2 is filtered out.
LOOPS = {
    "BEDPE": ("BEDPE", "", _BEDPE, False),
    "ChIA-PIPE": ("BEDPE", "", _BEDPE + " 12", False),
    "BEDPE with labels": ("BEDPE", "", _BEDPE + " . {9}", True),
    "labels": ("BEDPE", _NAMES + " label", _BEDPE + " {9}", True),
    "pairs": (
        "a table of pairs",
        "enhancer_chrom enhancer_start enhancer_end promoter_chrom promoter_start promoter_end "
        "label",
        _BEDPE + " {9}",
        True,
    ),
    "CRISPR": (
        "a CRISPR benchmark",
        "chrom chromStart chromEnd chrTSS startTSS endTSS Regulated",
        _BEDPE + " {9}",
        True,
    ),
    "HiCCUPS": (
        "loops from Juicer or SIP",
        "#chr1 x1 x2 chr2 y1 y2 name fdrDonut\n#~juicer_tools~version~2.20.00",
        _BEDPE + " . 0.09",
        False,
    ),
    "SIP": (
        "loops from Juicer or SIP",
        "chromosome1 x1 x2 chromosome2 y1 y2 color APScoreAvg",
        _BEDPE + " 0,0,0 3.2",
        False,
    ),
    "cooltools": (
        "cooltools' dots",
        _NAMES + " count la_exp.donut.qval",
        _BEDPE + " 50 0.09",
        False,
    ),
    "Mustache": (
        "Mustache's loops",
        "BIN1_CHR BIN1_START BIN1_END BIN2_CHROMOSOME BIN2_START BIN2_END FDR DETECTION_SCALE",
        _BEDPE + " 0.15 2.1",
        False,
    ),
    "FitHiChIP": (
        "a table of two intervals",
        "chr1 s1 e1 chr2 s2 e2 cc p P-Value_Bias Q-Value_Bias",
        _BEDPE + " 25 1e-7 1e-9 {8}",
        True,
    ),
    "FitHiChIP through R": (
        "a table of two intervals",
        "chr1 s1 e1 chr2 s2 e2 Q.Value_Bias",
        _BEDPE + " {8}",
        True,
    ),
    "Fit-Hi-C": (
        "Fit-Hi-C's table",
        "chr1 fragmentMid1 chr2 fragmentMid2 contactCount p-value q-value",
        "chr1 {6} chr1 {7} 12 1e-9 {8}",
        True,
    ),
    "MAPS": (
        "BEDPE",
        "chr1 start1 end1 chr2 start2 end2 count expected fdr",
        _BEDPE + " 20 3.5 {8}",
        True,
    ),
    "HiC-DC+": (
        "a table of two intervals",
        "chrI startI endI chrJ startJ endJ pvalue qvalue",
        _BEDPE + " 1e-9 {8}",
        True,
    ),
    "cLoops2": (
        "a table of two intervals",
        "loopId chrA startA endA chrB startB endB significant",
        "loop_1 " + _BEDPE + " {9}",
        True,
    ),
    "CHiCAGO": (
        "CHiCAGO's table",
        "bait_chr bait_start bait_end bait_name otherEnd_chr otherEnd_start otherEnd_end "
        "otherEnd_name N_reads score",
        "chr1 {5} {3} GA chr1 {4} {1} . 12 {10}",
        True,
    ),
    "peak matrix": (
        "CHiCAGO's peak matrix",
        "baitChr baitStart baitEnd baitID baitName oeChr oeStart oeEnd oeID oeName dist Mon",
        "1 {5} {3} 1 GA 1 {4} {1} 2 . 200000 {10}",
        True,
    ),
    "ChIA-PET Tool": (
        "ChIA-PET Tool's clusters",
        "",
        _BEDPE + " 2 1 200000 3 9 7.11e-11 {8} 10.15 9.7",
        True,
    ),
    "GenomicInteractions": (
        "a table of two intervals",
        "seqnames1 start1 end1 seqnames2 start2 end2",
        _FROM_ONE,
        False,
    ),
    "interact": (
        "UCSC's interact",
        "track~type=interact",
        "chr1 {0} {3} . 0 1.5 . 0 chr1 {0} {1} e . chr1 {2} {3} GA +",
        False,
    ),
    "interact with a header": (
        "UCSC's interact",
        "#chrom chromStart chromEnd sourceChrom sourceStart sourceEnd targetChrom targetStart "
        "targetEnd",
        "chr1 {0} {3} " + _BEDPE,
        False,
    ),
    "longrange": ("a table of two intervals", "", "chr1 {0} {1} chr1:{2}-{3},5.5 1 .", False),
    "CHiCAGO's text": ("CHiCAGO's text for WashU", "", "chr1,{5},{3} chr1,{4},{1} 6.1", False),
    "WashU's text": ("a table of two intervals", "", "chr1:{0}-{1} chr1:{2}-{3} 6.1", False),
}
