"""A user tower and a ranker of one's own. With this folder on PYTHONPATH:

nextwatch demo --set retrieval.module=my_models:Tower --set ranker.module=my_models:Ranker
"""

import torch
from torch import nn


class Tower(nn.Module):
    """Attention over the watch history, with a learned weight for each position in it."""

    sequences = ("history",)  # the inputs that are wanted unpooled

    def __init__(self, shapes, settings):
        super().__init__()
        length, dimension = shapes["history.sequence"]
        self.position = nn.Parameter(torch.zeros(length))
        self.attention = nn.Linear(dimension, 1)
        self.output = nn.Sequential(nn.Dropout(0.1), nn.Linear(dimension + shapes["scene"][0], settings.outputs))

    def forward(self, batch):
        history, mask = batch.sequence("history")  # [batch, length, dimension] and [batch, length], newest first
        scores = self.attention(history).squeeze(2) + self.position
        weights = scores.masked_fill(~mask, -1e4).softmax(dim=1)  # With -inf, an empty history would give NaN.
        pooled = (weights.unsqueeze(2) * history).sum(dim=1)
        return self.output(torch.cat([pooled, batch["scene"]], dim=1))


class Ranker(nn.Module):
    """A small network over a few chosen inputs."""

    inputs = ("item_id", "channel", "history", "item_watch_lift", "user_topic_watch_lift", "duration_seconds")

    def __init__(self, shapes, settings):
        super().__init__()
        width = sum(shapes[name][0] for name in self.inputs)
        self.layers = nn.Sequential(
            nn.Linear(width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, settings.outputs)
        )

    def forward(self, batch):
        return self.layers(torch.cat([batch[name] for name in self.inputs], dim=1))
