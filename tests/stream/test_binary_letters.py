"""A forget must also find its user in the dead letter of a binary message."""

import base64
import json

import numpy as np
import polars as pl
import pytest

from nextwatch.core.hashing import hash_text
from nextwatch.stream.screening.dead_letters import mentions
from tests.stream.test_avro import encoded


def as_protobuf(user):
    """A number or a length is the varint that Avro writes for half of it."""
    number = user if isinstance(user, int) else len(user.encode())
    varint = encoded("long", -(number + 1) // 2 if number % 2 else number // 2)
    return b"\x08" + varint if isinstance(user, int) else b"\x0a" + varint + user.encode()


@pytest.mark.parametrize("user", ["ann", "7f9c24e5-0a1b-4c2d-8e3f-123456789abc", "\u00e5sa b", "x" * 200, 2**60 + 1])
@pytest.mark.parametrize(
    "write", [lambda user: encoded(["string", "long"], user), as_protobuf, lambda user: json.dumps([user]).encode()]
)
def test_an_id_is_found_between_any_bytes(user, write):
    other = user + (1 if isinstance(user, int) else "e")
    letters = [f"base64:{base64.b64encode(b'\0\0\0\0\1Hi' + write(one) + b'Ho\xff').decode()}" for one in (user, other)]
    wanted = hash_text(pl.Series([str(user)]))
    found = mentions(pl.Series([*letters, "base64: not so", None]), lambda keys: np.isin(keys, wanted))
    assert found.tolist() == [True, False, False, False]
