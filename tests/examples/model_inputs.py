"""Datasets whose row ids can be recovered from a model's input, and a report_ids that observes that input."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch

from tests.support.datasets import publish_tables

_ID_SCALE = 1024
_VOCABULARY_SIZE = 50257


def publish_vectors(url, ids):
    """Publish embeddings whose first component encodes the row's id."""
    vectors = np.random.default_rng(0).normal(size=(len(ids), 32)).astype(np.float32)
    vectors[:, 0] = np.array(ids) / _ID_SCALE
    embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)
    return publish_tables(url, {"embedding": embeddings, "label": np.array(ids) % 10}, block_bytes=2048)


def publish_tokens(url, ids):
    """Publish documents of 7 tokens, in which each id is one token."""
    documents = [list(ids[start : start + 7]) for start in range(0, len(ids), 7)]
    return publish_tables(url, {"tokens": documents}, block_bytes=512)


@contextmanager
def watch_model_inputs(on_batch):
    """Call `on_batch` with the ids in each batch that reaches a model's first layer."""

    def report_ids(layer, inputs):
        if type(layer) is torch.nn.Linear and (layer.in_features, layer.out_features) == (32, 10):
            on_batch((inputs[0][:, 0] * _ID_SCALE).int().tolist())
        elif type(layer) is torch.nn.Embedding and layer.num_embeddings == _VOCABULARY_SIZE:
            on_batch(inputs[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(report_ids):
        yield
