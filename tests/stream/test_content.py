"""Text and vectors become keys, the same ones from every format."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from harness.helpers import KEEP_ALL, clean, configured, event, sample, shown
from nextwatch import ConfigError
from nextwatch.stream.formats.batch import Payloads
from nextwatch.stream.formats.decoder import Decoder
from nextwatch.stream.formats.frames import decode_frame
from nextwatch.stream.normalise.encode import Encoder
from nextwatch.stream.normalise.normaliser import Normaliser
from nextwatch.stream.normalise.requests import RequestReader
from nextwatch.stream.normalise.serialise import as_json
from nextwatch.stream.normalise.tokens import hash_vectors
from nextwatch.stream.schema import ACCEPTED, REJECTED, Schema
from nextwatch.stream.settings import SourceSettings
from nextwatch.stream.sources.files.replay import Replay, find_logs

FEATURES = 'features.v={kind="vector", owner="item"}', 'features.plot={kind="text", owner="item"}'
CONFIG = configured(*FEATURES)
VECTOR = [0.25, -1.5, 3e-05, 2]


def keys_of(events, name, config=CONFIG):
    schema = Schema(config)
    (span,) = (span for attribute, span in schema.spans.items() if attribute.name == name)
    return [
        [key for key in row if key] for row in Encoder(schema, config).encode(events).keys[:, slice(*span)].tolist()
    ]


def all_accepted(events):
    return (events["_fate"] == ACCEPTED).all()


def items(name, cells):
    return [event("item", n, None, f"i{n}", **{name: cell}) for n, cell in enumerate(cells)]


def from_kafka(messages, config=CONFIG):
    normaliser = Normaliser(config, "topic", SourceSettings(), live=True)
    lines, decoder = Payloads.of([text.encode() for text in messages]), Decoder(config.input, normaliser.projection)
    return normaliser.normalise(decoder.decode_messages(lines, np.arange(len(lines))))


def from_file(name):
    with Replay(CONFIG, find_logs(CONFIG, [name], (), ())) as frames:
        return pl.concat(frames)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Amélie, in PARIS!", "ame\u0301lie in paris"),
        ("\uff2a\uff41\uff5a\uff5a \uff12", "jazz 2"),
        ("ПРИВЕТ МИР", "привет мир"),
        ("ｶﾀｶﾅ", "カタカナ"),
        (1917, "1917"),
    ],
)
def test_case_punctuation_and_unicode_forms_change_no_key(one, other):
    first, second = keys_of(clean(items("title", [one, other]), CONFIG), "title")
    assert first == second != []


@pytest.mark.parametrize(
    "texts", [("今晚足球比赛", "足球", "钢琴"), ("ดูฟุตบอลสด", "บอล", "เพลง"), ("हिंदी गाने", "गाने", "खबर")]
)
def test_a_word_is_found_within_a_title_in_any_script(texts):
    title, within, other = map(set, keys_of(clean(items("title", texts), CONFIG), "title"))
    assert within & title and not other & title


def test_only_the_first_words_count_and_a_text_without_any_is_absent():
    texts = [" ".join(f"w{n}" for n in range(100)), "?!", " ", None, {"en": "a"}, "last"]
    for name, width in (("title", 12), ("plot", 64)):
        events = clean(items(name, texts), CONFIG)
        assert list(map(len, keys_of(events, name))) == [width, 0, 0, 0, 0, 1] and all_accepted(events)


@pytest.mark.parametrize("title", ["[REC]", "{Proof}", "None", "NaN", "1984", "007", "true", "a, b; c | d", "<b>&"])
def test_a_title_stays_as_it_was_written(title):
    rows = items("title", [title])
    pl.DataFrame(rows).write_csv("log.csv")
    for events in (clean(rows, CONFIG), from_kafka(map(json.dumps, rows)), from_file("log.csv")):
        assert events["title"].to_list() == [title]


def test_a_new_title_replaces_the_whole_of_the_old_one():
    events = [shown(0, title="The long goodbye"), shown(1), shown(2, title="Hello"), shown(3)]
    titles = sample(events, KEEP_ALL).samples["title"].to_list()
    assert titles == [["the", "long", "goodbye"]] * 2 + [["hello"]] * 2


def test_a_feature_called_title_takes_the_place_of_the_built_in_one():
    own = 'features.title={kind="category", owner="user"}'
    assert sample([shown(0, title="Dr No"), shown(1, item="b")], own).samples["title"].to_list() == ["Dr No"] * 2


def test_with_no_title_words_a_title_takes_no_room():
    config = configured("title_words=0")
    assert Schema(config).offsets.user_keys == Schema(configured()).offsets.user_keys - 12
    assert "title" not in sample([shown(0, title="Dr No")], "title_words=0").samples.columns


def test_a_vector_gives_the_same_keys_however_it_is_written():
    rows, array = items("v", [VECTOR, None]), np.array(VECTOR, np.float32)
    texts = str(VECTOR), str(array), "0.25,-1.5,3e-05,2", "0.25|-1.5|0.00003|2", "{0.25,-1.5,3e-05,2}"
    cells = VECTOR, tuple(VECTOR), array, 4 * array, list(map(str, VECTOR)), *texts
    found = [clean(make(items("v", [cell, None])), CONFIG) for cell in cells for make in (list, pd.DataFrame)]
    found += [from_kafka(map(json.dumps, rows)), from_kafka(as_json(found[0]))]
    frame = pl.DataFrame(rows, strict=False)
    frame.write_parquet("list.parquet"), frame.cast({"v": pl.Array(pl.Float32, 4)}).write_parquet("array.parquet")
    frame.write_ndjson("log.jsonl"), pd.DataFrame(rows).to_csv("log.csv")
    found += [from_file(path.name) for path in Path().iterdir()]
    expected = keys_of(found[0], "v")
    assert list(map(len, expected)) == [64, 0]
    for events in found:
        assert keys_of(events, "v") == expected and all_accepted(events)


def test_the_tokens_of_a_vector_never_change():
    """Stored models have learned these."""
    assert hash_vectors(pl.Series([VECTOR], strict=False))[0][:4].to_list() == ["4-432", "4-359", "4+196", "4+263"]


def test_vectors_share_more_tokens_the_closer_they_are():
    first, second = np.linalg.qr(np.random.default_rng(0).normal(size=(384, 2)))[0].T
    vectors = [(cosine * first + (1 - cosine**2) ** 0.5 * second).tolist() for cosine in (1, 0.95, 0.8, 0.5, 0, -1)]
    tokens = hash_vectors(pl.Series([*vectors, first[:-1].tolist()])).to_list()
    *shared, shorter = (len({*tokens[0]} & {*other}) for other in tokens)
    assert shared == sorted(set(shared), reverse=True) and shared[1] > 40 and shared[-1] == shorter == 0


def test_a_vector_has_the_same_tokens_in_any_batch():
    vectors = pl.Series(np.random.default_rng(0).normal(size=(2100, 8))).arr.to_list()
    together = hash_vectors(vectors)
    for row in (0, 1023, 1024, 2099):
        assert together[row].to_list() == hash_vectors(vectors[row : row + 1])[0].to_list()


def test_a_vector_can_be_mapped_from_a_path():
    config = configured(*FEATURES, "map.v=model.embedding")
    rows = items("model", [{"embedding": VECTOR}, {"embedding": None}])
    for events in (clean(rows, config), from_kafka(map(json.dumps, rows), config)):
        assert keys_of(events, "v") == keys_of(clean(items("v", [VECTOR, None]), CONFIG), "v")


@pytest.mark.parametrize(
    "bad",
    [
        *([1, wrong, 2, 3] for wrong in (float("nan"), float("inf"), 1e60, None, "x", [1])),
        *([[1, 2], [3, 4]], {"values": VECTOR}, [1.0] * 4097, 0.5, "0,5;1,5", "0,5 1,5", "[0.1 0.2 ... 0.3]"),
    ],
)
def test_a_bad_vector_costs_only_its_own_row(bad):
    rows = items("v", [VECTOR, bad, VECTOR])
    for events in (clean(rows, CONFIG), from_kafka(map(json.dumps, rows))):
        assert events["_fate"].to_list() == [ACCEPTED, REJECTED, ACCEPTED]
        assert list(map(len, keys_of(events, "v"))) == [64, 0, 64]
    for events in (clean(rows[1:2], CONFIG), clean(rows, CONFIG)[1]):
        assert events["_problem"][0].startswith("v is not a list of 2 to 4096 finite numbers")


@pytest.mark.parametrize("absent", [[0, 0, 0, 0], [], "", "[]", "null", float("nan")])
def test_a_vector_with_no_direction_is_absent(absent):
    for cells in ([absent], [absent, VECTOR]):
        events = clean(items("v", cells), CONFIG)
        assert keys_of(events, "v")[0] == [] and all_accepted(events)


def test_a_vector_of_an_unusual_length_is_rejected_also_in_a_later_frame():
    normaliser = Normaliser(CONFIG, "test", SourceSettings())
    first, later = (normaliser.normalise(decode_frame(items("v", x))) for x in ([[1, 2], VECTOR, VECTOR], [[1, 2, 3]]))
    assert first["_problem"].to_list() == ["the length of v is not the usual 4: 2", None, None]
    assert later["_fate"].to_list() == [REJECTED]


def test_only_a_dimension_rejects_a_message_for_its_length(caplog):
    messages = list(map(json.dumps, items("v", [VECTOR, [1, 2], VECTOR])))
    assert all_accepted(from_kafka(messages)) and "set features.v.dimension" in caplog.text
    events = from_kafka(messages, configured(*FEATURES, "features.v.dimension=2"))
    assert events["_fate"].to_list() == [REJECTED, ACCEPTED, REJECTED]
    assert events["_problem"][0] == "the length of v is not features.v.dimension, 2: 4"
    with pytest.raises(ConfigError, match=r"features\.plot: only a vector has a dimension"):
        configured(*FEATURES, "features.plot.dimension=2")


@pytest.mark.parametrize("owner", ["user", "context"])
@pytest.mark.parametrize(("kind", "value"), [("text", "Loves jazz"), ("vector", VECTOR), ("vector", np.array(VECTOR))])
def test_a_request_gives_the_keys_of_an_event(owner, kind, value):
    config = configured(f'features.x={{kind="{kind}", owner="{owner}"}}')
    (expected,), requests = (
        keys_of(clean([shown(0, x=value)], config), "x", config),
        RequestReader(config, Schema(config)),
    )
    pair = decode_frame([{"user_id": "u", "item_id": "a", "x": value}])
    for keys in (requests.context({"x": value}).keys, requests.pairs(pair).keys):
        assert keys[keys != 0].tolist() == expected != []
