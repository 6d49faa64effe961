"""Decodes Parquet files. Columns keep their own types."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet

from nextwatch.stream.formats.batch import DecodedBatch


def read_parquet(content: pa.NativeFile) -> Iterator[DecodedBatch]:
    """Parquet is read from its end, so a stream that cannot seek, such as a gzipped one, is first loaded whole."""
    row, seekable = 1, content if content.seekable() else pa.BufferReader(content.read())
    # In nanoseconds, a date after 2262 would wrap round. With `pre_buffer`, the whole file would be loaded first.
    file = pyarrow.parquet.ParquetFile(seekable, coerce_int96_timestamp_unit="us", pre_buffer=False)
    for batch in file.iter_batches(131072):
        yield DecodedBatch(pl.DataFrame(batch), np.arange(row, row + len(batch)))
        row += len(batch)
