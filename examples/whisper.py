"""Fine-tune whisper-tiny on a directory of recordings, each with a transcript in a .txt of the same name.

    python examples/whisper.py
    python examples/whisper.py recordings/ --seconds 30 --budget 600

Stop it at any time. The same command resumes from the last checkpoint.
"""

import argparse
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc
import samples
import torch
from checkpoints import load_checkpoint, save_checkpoint
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from shardmill.loaders import Budget, DecodeAudio, Pad, StreamingDataLoader, StreamingDataset

SHARDMILL = Path(sys.executable).with_name("shardmill")
INGEST_CONFIG = Path(__file__).with_suffix(".yaml")
MODEL_NAME = "openai/whisper-tiny"
SAMPLE_RATE = 16000
POSITIONS_PER_SECOND = 50


def make_model_inputs(batch):
    """Convert a batch of waveforms and transcripts to spectrograms and labels."""
    audio = processor.feature_extractor(
        batch["flac"].numpy(),
        sampling_rate=SAMPLE_RATE,
        max_length=args.seconds * SAMPLE_RATE,
        return_tensors="pt",
    )
    text = processor.tokenizer([line.strip() for line in batch["txt"]], padding=True, return_tensors="pt")
    labels = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    # The model prepends the start token itself.
    return {"input_features": audio.input_features, "labels": labels[:, 1:]}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("recordings", nargs="?", help="a directory of NAME.flac and NAME.txt")
parser.add_argument("--seconds", type=int, default=2, help="the model's input length, up to 30")
parser.add_argument("--budget", type=float, default=4, help="seconds of audio in a batch")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", type=Path, default=Path("runs/whisper"))
args = parser.parse_args()

source = args.recordings or samples.write_recordings(args.output / "raw")
dataset_path = args.output / "dataset"
subprocess.run([SHARDMILL, "ingest", source, "--to", dataset_path, "--config", INGEST_CONFIG], check=True)

dataset = StreamingDataset(
    dataset_path,
    filter=pc.field("duration") <= args.seconds,
    decode={"flac": DecodeAudio(sample_rate=SAMPLE_RATE)},
    pad=Pad("flac"),
    shuffle=True,
    on_error="skip",
)
processor = WhisperProcessor.from_pretrained(MODEL_NAME, language="en", task="transcribe")
budget = Budget("duration", args.budget)
loader = StreamingDataLoader(dataset, budget=budget, batch_transform=make_model_inputs)

model = WhisperForConditionalGeneration.from_pretrained(MODEL_NAME).train()
# Whisper pads every clip to 30 seconds. Short clips train much faster with a shorter window.
encoder = model.model.encoder
position_count = args.seconds * POSITIONS_PER_SECOND
position_embeddings = encoder.embed_positions.weight[:position_count].clone()
encoder.embed_positions = torch.nn.Embedding.from_pretrained(position_embeddings)
model.config.max_source_positions = position_count
model.model.decoder.embed_tokens.requires_grad_(False)  # Freezes half of all the weights.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

checkpoint_path = args.output / "checkpoint.pt"
components = {"model": model, "optimizer": optimizer, "loader": loader}
step = load_checkpoint(checkpoint_path, components)

while step < args.steps:
    for batch in islice(loader, args.steps - step):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        print(f"step {step}: {len(batch['labels'])} clips, loss {loss.item():.6f}")
        if step % 100 == 0 or step == args.steps:
            save_checkpoint(checkpoint_path, components, step)
