"""Lightning, on a dataset with the columns `embedding` (32 floats) and `label` (0 to 9).

torchrun --nproc-per-node 2 examples/with_lightning.py DATASET OUTPUT [CHECKPOINT]
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from shardmill.loaders import StreamingDataLoader, StreamingDataset


class Data(lightning.LightningDataModule):
    """Checkpoints the loader, and so its dataset version. Lightning omits a loader's state between epochs."""

    def __init__(self, dataset_path):
        super().__init__()
        self.loader = StreamingDataLoader(StreamingDataset(dataset_path, shuffle=True), batch_size=16)

    def train_dataloader(self):
        """Return the loader, which shards the rows among the ranks."""
        return self.loader

    def state_dict(self):
        """Return the loader's state."""
        return self.loader.state_dict()

    def load_state_dict(self, state):
        """Restore the loader's state."""
        self.loader.load_state_dict(state)


class Probe(lightning.LightningModule):
    """A linear classifier of embeddings."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 10)

    def training_step(self, batch):
        """Return the loss of a batch."""
        return nn.functional.cross_entropy(self.linear(batch["embedding"]), batch["label"])

    def configure_optimizers(self):
        """Return the optimizer."""
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def train(dataset_path, output_directory, checkpoint=None):
    """Train from the start or from `checkpoint`, and return the model."""
    torch.manual_seed(0)
    callbacks = [
        ModelCheckpoint(output_directory, "{step}", every_n_train_steps=5, save_top_k=-1),
        ModelCheckpoint(output_directory, "{epoch}", every_n_epochs=1, save_top_k=-1),
    ]
    trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=3, callbacks=callbacks, logger=False)
    model = Probe()
    trainer.fit(model, Data(dataset_path), ckpt_path=checkpoint)
    return model


if __name__ == "__main__":
    train(*sys.argv[1:])
