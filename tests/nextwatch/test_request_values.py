"""Booleans and numbers in a request find what they find in an event, from Python and over HTTP."""

from pathlib import Path

import numpy as np
import pytest

from harness.helpers import SMALL, START, configured, wait_for
from nextwatch import InputError, Trainer
from tests.nextwatch.test_server import serving


def test_a_filter_finds_booleans_and_numbers_as_a_spreadsheet_saved_them(tmp_path):
    Path("items.csv").write_text("item_id,premium\na,FALSE\nb,TRUE\nc,2.0\nd,0.5\n")
    Path("log.csv").write_text(f"ts,user_id,item_id\n{START},bo,a\n")
    config = configured(*SMALL, "features.premium.kind=category", "features.premium.owner=item")
    with Trainer(config, tmp_path / "model") as trainer:
        trainer.replay(["log.csv"], items=["items.csv"])
        assert trainer.recommender().recommend(["ann"], only={"premium": np.False_})["item_id"].to_list() == ["a"]
    with serving(tmp_path, "--workers", 1) as client:
        wait_for(lambda: client.health() == 200)
        for wanted, expected in [(False, {"a"}), ([True, 2], {"b", "c"}), ([0.5, "false"], {"a", "d"})]:
            [result] = client.ok("/recommend", {"user_ids": ["ann"], "only": {"premium": wanted}})["results"]
            assert {item["item_id"] for item in result["items"]} == expected


def test_an_id_is_read_alike_in_a_list_and_in_any_other_collection():
    with Trainer(configured(*SMALL), "model") as trainer:
        read = trainer.recommender().user_ids
        for one in ("u1", "007", "-4", "4.0", "1e5", "NaNa", "nan", "true", "a b", "\N{SNOWMAN}", "NaN\n"):
            assert read([one]) == read((one,))
        for one in ("NaN", "", "1.2E+15"):
            with pytest.raises(InputError):
                read([one])
