"""A FAISS index of item vectors, searched by inner product."""

import faiss
import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.state import State, Stateful


class ItemIndex(Stateful):
    """Exact search. Item `n` of the index is `keys[n]`."""

    def __init__(self, dimension: int) -> None:
        self._index = faiss.IndexFlatIP(dimension)
        self.keys = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self.keys)

    def refresh(self, keys: Array, vectors: Array) -> None:
        """Make these the items of the index."""
        self._index.reset()
        self._index.add(vectors)
        self.keys = keys.copy()

    def search(self, queries: Array, k: int, allowed: Array | None = None) -> tuple[Array, Array]:
        """The scores and numbers of the best `k` items for each query, among those that the mask allows."""
        k = min(k, len(self) if allowed is None else int(allowed.sum()))
        if not k or not len(queries):
            return np.zeros((len(queries), k), np.float32), np.zeros((len(queries), k), np.int64)
        options = None
        if allowed is not None:
            bits = np.packbits(allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))
            options = faiss.SearchParameters(sel=selector)
        scores, numbers = self._index.search(queries, k, params=options)
        return scores, numbers

    def state(self) -> State:
        return {"keys": self.keys, "vectors": self._index.reconstruct_n(0, len(self))}

    def restore(self, state: State) -> None:
        self.refresh(state["keys"], state["vectors"])
