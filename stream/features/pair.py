"""What the ranker's groups of features have in common."""

from typing import NamedTuple

from nextwatch.core.jit import Array
from nextwatch.core.settings import SECOND
from nextwatch.stream.features.counters import Engagement

DAY = 86400 * SECOND


class Pair(NamedTuple):
    """What the groups know of an impression, or of a user and a candidate item."""

    ts: int
    item: int
    tokens: Array  # the item's categories
    duration: float
    published: int  # 0 if unknown
    age: int  # see `factors.age_of`
    user_language: int
    scene: int
    own_watch: float  # what its own watch has added to popularity, if that arrived first
    baseline: Engagement  # of an average impression in this scene
