"""Adds a sentence model's vector of each title to a table of items. It needs `pip install '.[examples]'`.

python examples/embed_titles.py videos.csv videos.parquet
nextwatch replay log.csv --items videos.parquet -m model --set 'features.embedding={kind="vector", owner="item"}'
"""

import sys

import numpy as np
import onnxruntime
import polars as pl
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"  # for English; 90 MB, Apache-2.0
BATCH, TRUNCATION = 32, Truncation(max_length=128)


def embed(texts: list[str]) -> np.ndarray:
    """[texts, 384]: the mean of each text's token vectors. Only the direction counts, so they need no scaling."""
    tokenizer = Tokenizer.from_pretrained(MODEL).compile()
    session, means = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx")), []
    for start in range(0, len(texts), BATCH):
        batch = tokenizer.encode_batch(texts[start : start + BATCH], padding=Padding(), truncation=TRUNCATION)
        ids, mask = np.array([one.ids for one in batch]), np.array([one.attention_mask for one in batch])
        (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        means.append(tokens.mean(axis=1, where=mask[:, :, None] == 1))
    return np.concatenate(means)


def main(source: str, target: str) -> None:
    items = pl.read_csv(source, infer_schema=False)  # An id such as 007 stays text.
    titles = items["title"].drop_nulls().unique(maintain_order=True)
    vectors = pl.DataFrame({"title": titles, "embedding": embed(titles.to_list())})
    items.join(vectors, on="title", how="left").write_parquet(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
