"""Pretrain a small language model on a weighted mixture of corpora.

    python examples/language_model.py
    python examples/language_model.py 's3://raw/web/*.jsonl.zst' s3://raw/code --weights 0.9 0.1

Stop it at any time. The same command resumes from the last checkpoint. For a new stage, pass other weights
or corpora with --change-mixture: each corpus continues with its unread tokens. After a spike in the loss,
--trace STEP lists that step's rows, and --skip N skips the N steps after the checkpoint.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import samples
import torch
from checkpoints import save_checkpoint
from torch import nn

from shardmill.loaders import Mixture, Pack, StreamingDataLoader, StreamingDataset

SHARDMILL = Path(sys.executable).with_name("shardmill")
INGEST_CONFIG = Path(__file__).with_suffix(".yaml")
VOCABULARY_SIZE = 50257
SEQ_LEN = 32
HIDDEN_SIZE = 32


class LanguageModel(nn.Module):
    """A causal transformer with one layer."""

    def __init__(self):
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE)
        self.position_embedding = nn.Embedding(SEQ_LEN, HIDDEN_SIZE)
        self.layer = nn.TransformerEncoderLayer(
            HIDDEN_SIZE, nhead=1, dim_feedforward=4 * HIDDEN_SIZE, dropout=0.0, batch_first=True
        )
        self.head = nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)

    def forward(self, tokens, position_ids):
        """Return the next-token loss of a batch of packed sequences."""
        # Position ids restart at each document, and attention must not cross that boundary.
        document_ids = (position_ids == 0).cumsum(1)
        can_attend = (document_ids[:, :, None] == document_ids[:, None, :]).tril()
        embeddings = self.token_embedding(tokens) + self.position_embedding(position_ids)
        logits = self.head(self.layer(embeddings, ~can_attend))
        labels = tokens.masked_fill(position_ids == 0, -100)
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument(
    "corpora", nargs="*", help='shards with a "text" field: a directory or pattern for each corpus'
)
parser.add_argument(
    "--weights", nargs="+", type=float, default=[0.7, 0.3], help="each corpus's share of the tokens"
)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--change-mixture", action="store_true")
parser.add_argument("--skip", type=int, default=0)
parser.add_argument("--trace", type=int, help="a step of the checkpoint's epoch, from 0")
parser.add_argument("--output", type=Path, default=Path("runs/language_model"))
args = parser.parse_args()

datasets = []
for corpus in args.corpora or samples.write_corpora(args.output / "raw"):
    dataset_path = args.output / re.sub(r"\W+", "-", corpus).strip("-")
    command = [SHARDMILL, "ingest", corpus, "--to", dataset_path, "--config", INGEST_CONFIG]
    subprocess.run(command, check=True)  # Converts only new shards.
    datasets.append(StreamingDataset(dataset_path, pack=Pack("tokens", SEQ_LEN)))
mixture = Mixture(datasets, weights=args.weights, shuffle=True, dataset_column="corpus")
loader = StreamingDataLoader(mixture, batch_size=4)

torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

checkpoint_path = args.output / "checkpoint.pt"
components = {"model": model, "optimizer": optimizer, "loader": loader}
step = 0
if checkpoint_path.exists():
    step, states = torch.load(checkpoint_path)
    model.load_state_dict(states["model"])
    optimizer.load_state_dict(states["optimizer"])
    loader.load_state_dict(states["loader"], strict=not args.change_mixture)
if args.trace is not None:
    print(*loader.trace(args.trace), sep="\n")
loader.skip(args.skip)

while step < args.steps:
    for batch in loader:
        loss = model(batch["tokens"], batch["position_ids"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.6f} on corpora {batch['corpus'].tolist()}")
            save_checkpoint(checkpoint_path, components, step)
        if step == args.steps:
            break
