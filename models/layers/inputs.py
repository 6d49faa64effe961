"""The input layer: turns the keys and numbers of samples into the named batch that a module takes."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from torch import Tensor

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.models.layers.embeddings import Bag, Bags, Embeddings, Lookup, bags
from nextwatch.models.layers.quantiles import FORMS, Quantiles
from nextwatch.models.settings import Span

Shapes = Mapping[str, tuple[int, ...]]  # of each input, without the batch axis


class Batch(Mapping[str, Tensor]):
    """A module's inputs by name: [batch, dimension] for a mean-pooled embedding, and [batch, 4] for a number.

    `flat` [batch, width] holds all of them side by side. A named input is cut from it only when it is asked for.
    """

    def __init__(self, flat: Tensor, columns: Mapping[str, Array]) -> None:
        self.flat, self._columns = flat, columns

    def __getitem__(self, name: str) -> Tensor:
        return self.flat[:, self._columns[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def sequence(self, name: str) -> tuple[Tensor, Tensor]:
        """Unpooled embeddings [batch, length, dimension], and a mask [batch, length] that is true where there is one.

        The module must list the name in its `sequences`. Padding, and a key that has no embedding yet, are zeros.
        """
        vectors = self[f"{name}.sequence"]
        return vectors, vectors.ne(0).any(dim=2)


class InputLayer:
    """Makes one float32 array [batch, width] of samples: each table's embeddings, then the numbers, then `extra`.

    `tables` says which ranges of a sample's keys are looked up in each table. Every range is mean-pooled, and those
    in `sequences` are also given key by key. `extra` has the shapes of inputs that the caller fills in.
    """

    def __init__(
        self,
        tables: Mapping[Embeddings, Mapping[str, Span | Bag]],
        quantiles: Quantiles,
        sequences: Collection[str],
        extra: Shapes,
    ) -> None:
        self._quantiles, self._bags = quantiles, dict[Embeddings, Bags]()
        self.columns: dict[str, Array] = {}
        self.labels: list[tuple[str, str, int]] = []  # They find a column's weights again when features come and go.
        for table, spans in tables.items():
            unpooled = {f"{name}.sequence": range(*span[:2]) for name, span in spans.items() if name in sequences}
            single_keys = [(slot, slot + 1) for slots in unpooled.values() for slot in slots]
            self._bags[table] = bags([*spans.values(), *single_keys])
            self._add("keys", dict.fromkeys(spans, (table.dimension,)))
            self._add("keys", {name: (len(slots), table.dimension) for name, slots in unpooled.items()})
        self._numbers_start = len(self.labels)
        self._add("values", dict.fromkeys(quantiles.names, (FORMS,)))
        self._add("extra", extra)

    def _add(self, kind: str, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            columns = len(self.labels) + np.arange(math.prod(shape)).reshape(shape)
            # An item's number also has an embedding, of its bucket. The one name gives both, side by side.
            self.columns[name] = np.append(self.columns[name], columns) if name in self.columns else columns
            self.labels += [(kind, name, place) for place in range(columns.size)]

    def __call__(self, samples: Rows) -> tuple[Array, list[Lookup]]:
        """The inputs, and the lookup in each table, through which their gradient reaches the embeddings."""
        lookups = [table.pool(samples.keys, its_bags) for table, its_bags in self._bags.items()]
        inputs = np.empty((samples.size, len(self.labels)), np.float32)
        np.concatenate([lookup.pooled for lookup in lookups], axis=1, out=inputs[:, : self._numbers_start])
        return self._quantiles(samples.values, inputs, self._numbers_start), lookups
