"""The tutorial docs/tutorials/train-my-own-model.md. Run it in an empty directory, or by cells."""

# %% Simulate two cell lines. A pair is positive if each of its elements has its motif.
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

import epitool

MOTIFS = {"enhancer": "TGACGTCATGCA", "promoter": "GGGCCATTAGCC"}
rng = np.random.default_rng(0)
genome = {f"chr{number}": rng.choice(list("ACGT"), 220_000) for number in range(1, 16)}
rows = []
for slot in range(1, 216):
    for chrom, bases in genome.items():
        row = {"cell": "large" if slot <= 200 else "small", "label": 1}
        for middle, (element, motif) in zip([1000 * slot, 1000 * slot + 500], MOTIFS.items()):
            row[f"{element}_chrom"] = chrom
            row[f"{element}_start"] = middle - 50
            row[f"{element}_end"] = middle + 50
            if rng.random() < 0.55:
                start = middle + rng.integers(-40, 28)
                bases[start : start + len(motif)] = list(motif)
            else:
                row["label"] = 0
        rows.append(row)
pairs = pd.DataFrame(rows)
Path("genome.fa").write_text("".join(f">{name}\n{''.join(b)}\n" for name, b in genome.items()))
epitool.convert(pairs, genome="genome.fa", enhancer_length=200, promoter_length=200)

# %% Look at a batch.
dataset = epitool.PairDataset(cells="large", split="chromosome", fold=0, subset="train")
enhancer, promoter, label = next(iter(DataLoader(dataset, batch_size=64, shuffle=True)))
print(len(dataset), enhancer.shape, promoter.shape, label.shape)


# %% Define a network, train it and audit it.
class MyNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Conv1d(4, 32, 12), nn.Conv1d(4, 32, 12)])
        self.head = nn.Sequential(
            nn.BatchNorm1d(64), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, enhancer, promoter):
        motifs = [self.branches[0](enhancer).amax(2), self.branches[1](promoter).amax(2)]
        return self.head(torch.cat(motifs, 1)).squeeze(1)


settings = epitool.NetworkSettings(epochs=8, learning_rate=5e-3)
[first] = epitool.train(MyNetwork, epitool.Training(cells="large"), network=settings)
print(f"{first['run']}: AUPRC {first['auprc']:.2f}, chance {first['chance']:.2f}")
print(epitool.audit(first["run"])[0]["verdict"])

# %% Fine-tune it on the small cell line, and compare that with training from scratch.
small = epitool.Training(cells="small")
[scratch] = epitool.train(MyNetwork, small, network=settings)
[tuned] = epitool.train(MyNetwork, small, network=settings, init=first["run"], freeze=True)
print(f"AUPRC from scratch {scratch['auprc']:.2f}, fine-tuned {tuned['auprc']:.2f}")

# %% Hold out a fold that the first network was trained on. The audit reports the leak.
[leaky] = epitool.train(
    MyNetwork, epitool.Training(cells="large", fold=1), network=settings, init=first["run"]
)
print(epitool.audit(leaky["run"])[0]["split_verdict"])

# %% Find the bases that the network uses in a held-out positive pair.
test = epitool.PairDataset(cells="large", fold=0, subset="test")
number = int(test.rows[test.labels == 1][0]) + 1
effects = epitool.compute_attributions(
    first["run"], pair=number, model=MyNetwork, plot="effects.png"
).to_pandas()
effects["lowest"] = effects[["A", "C", "G", "T"]].min(axis=1)
print(effects.nsmallest(5, "lowest"))

# %% Score a variant at the most important base.
base = effects.loc[effects["lowest"].idxmin()]
alt = min("ACGT", key=base.get)
variants = pd.DataFrame(
    [{"chrom": base["chrom"], "pos": base["position"], "ref": base["ref"], "alt": alt}]
)
scored = epitool.predict(
    first["run"], pairs, genome="genome.fa", variants=variants, model=MyNetwork
).to_pandas()
print(scored[["variant", "ref_score", "alt_score", "delta"]])

# %% Load the trained network, for your own analysis.
module = epitool.load_torch_module(first["run"], model=MyNetwork)
print(module(enhancer, promoter).sigmoid().shape)
