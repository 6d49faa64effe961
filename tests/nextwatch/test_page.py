"""The operator's page in a real browser, `status`, and the evaluation report."""

import contextlib
import os
import re
import shutil
import signal
import time
from pathlib import Path

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from harness.helpers import (
    FEW_STEPS,
    as_flags,
    background,
    configured,
    event,
    nextwatch,
    simulated,
    wait_for,
    watch,
)
from nextwatch import Trainer
from nextwatch.storage import status as status_file
from tests.conftest import unavailable
from tests.nextwatch.test_server import serving

MARKUP = "<img src=x onerror=alert(1)>"
TOKEN, DASH, PHONE = "8675309", "\N{EN DASH}", {"width": 360, "height": 740}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        unavailable("the page's tests need Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, feed = tmp_path_factory.mktemp("site"), f'feeds={{"{MARKUP}"={{only={{tags="jazz"}}, k=3}}}}'
    titles = pl.when(type="item").then("Film " + pl.col("item_id").str.to_uppercase())
    with (
        serving(folder, *as_flags(feed), env=os.environ | {"NEXTWATCH_SERVING__TOKEN": TOKEN}) as client,
        Trainer(configured(*FEW_STEPS, "publish.every=1d"), folder / "model") as trainer,
    ):
        trainer.feed(simulated(8000).with_columns(title=titles))
        happen(trainer)
        wait_for(lambda: client.health() == 200)
        yield client, trainer


@pytest.fixture
def trainer(site):
    return site[1]


@pytest.fixture
def page(site, browser):
    """Logged in. It must raise no error, and ask no other host."""
    page, requests, errors, address = browser.new_page(), [], [], f"http://127.0.0.1:{site[0].port}/"
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(address)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_contain_text("serving version")
    yield page
    page.close()
    assert not errors and all(url.startswith(address) for url in requests)


def happen(trainer, *events):
    if events:
        trainer.feed([one | {"ts": trainer.pipeline.clock.now // 1000 + 1 + n} for n, one in enumerate(events)])
    trainer.publish()
    trainer.jobs.report()


def look_up(page, name, kind="user"):
    page.get_by_label("What to look up").select_option(kind)
    page.get_by_label("Id", exact=True).fill(name)
    page.get_by_role("button", name="Show").click()
    return page.locator("#found")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_list_has_titles_and_reasons_and_leads_to_its_items(page, trainer):
    expect(page.locator("#state")).to_contain_text("trainer running")
    expect(page.locator("#fates tr").first).to_contain_text(f"{trainer.jobs.reported['accepted']:,}")
    expect(page.locator("#charts polyline").nth(2)).to_have_attribute("points", re.compile(","))
    happen(trainer, watch(0, "fan", "jazz-2"))
    found = look_up(page, "fan")
    expect(found).to_contain_text("Watched, newest first: Film JAZZ-2")
    [best, *_] = items = trainer.recommender().recommend(["fan"])["item_id"].to_list()
    expected = [f"Film {item.upper()}{item} · most like Film JAZZ-2" for item in items]
    expect(found.locator("tbody td:first-child")).to_have_text(expected)

    found.locator("tbody a").first.click()
    expect(page.locator("#attributes")).to_contain_text(f"item_id{best}")
    similar = [f"Film {item.upper()}" for item in trainer.recommender().similar(best)["item_id"]]
    expect(found.locator("a")).to_have_text(similar)
    happen(trainer, event("item", 0, None, best, available=False))
    expect(found).to_contain_text("is withdrawn")
    page.go_back()
    page.get_by_label("Feed").select_option(MARKUP)
    expect(found.locator("tbody td:first-child")).to_have_text([re.compile("^Film JAZZ")] * 3)


def test_what_is_unknown_is_told_from_what_has_no_watches(page, trainer):
    happen(trainer, event("user", 0, "idle", None, geo="SE"))
    expect(look_up(page, "idle")).to_contain_text("knows this user, but no watch")
    expect(look_up(page, "stranger")).to_contain_text("knows nothing of this user")
    expect(page.locator("#found tbody tr").first).to_contain_text("without any watch to go by")
    expect(look_up(page, "stranger", "item")).to_contain_text("knows no item")


def test_a_long_history_unfolds_and_its_text_stays_selected(page, trainer):
    happen(trainer, *(watch(0, "keen", f"item-{n}") for n in range(15)))
    found = look_up(page, "keen")
    found.get_by_text("3 earlier").click()
    (earlier := found.locator("details p")).select_text()
    for _ in range(2):
        with page.expect_response("**/page/user?*"):
            pass
    assert page.evaluate("getSelection().toString()").strip() == earlier.inner_text() == "item-2 · item-1 · item-0"


def test_users_text_stays_text_and_fits_a_phone(page, trainer):
    odd, long = f'{MARKUP}"&item_id=#', "x" * 300
    rejected = watch(0, "u", "a", watch_seconds="private")
    happen(trainer, event("item", 0, None, odd, title=f"<b>{MARKUP}{long}", tags=MARKUP), watch(0, odd, odd), rejected)
    page.set_viewport_size(PHONE)
    expect(page.locator("#rejections tbody td")).to_have_text(["watch_seconds is not a number", "1"])
    assert "watch_seconds is not a number (1)" in nextwatch("status", "-m", trainer.directory.path).out
    status_file.write_status(trainer.directory, trainer.status() | {"rejections": {MARKUP: 1}, "alerts": {"x": MARKUP}})
    for part in ("#rejections", "#alerts"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    found = look_up(page, odd)
    expect(found).to_contain_text(f"first: <b>{MARKUP}")
    assert page.locator("img, #found b").count() == 0 and fits(page)
    found.locator("a").first.click()
    expect(page.locator("#attributes")).to_contain_text(f"item_id{odd}")
    assert page.locator("img, #found b").count() == 0 and fits(page)
    happen(trainer)


def test_an_old_report_is_not_shown_as_the_present(page, trainer):
    rate = {"events_per_second": 43, "lag": 0}
    for age, shown, state, alert in [
        (0, "43", "running", "^$"),
        (60, DASH, "silent", "^$"),
        (400, DASH, "silent", "moved"),
    ]:
        status_file.write_status(trainer.directory, trainer.status() | rate | {"reported_at": time.time() - age})
        expect(page.locator("#charts b").first).to_have_text(shown)
        expect(page.locator("#state")).to_contain_text(f"trainer {state}")
        expect(page.locator("#alerts")).to_have_text(re.compile(alert))
    happen(trainer)


def test_a_frozen_server_leaves_no_history_under_another_id(page, site):
    expect(look_up(page, "u1").locator("tbody tr")).to_have_count(10)
    site[0].process.send_signal(signal.SIGSTOP)
    try:
        assert "Film" not in look_up(page, "u2").inner_text()
        expect(page.locator("#alerts")).to_contain_text("does not answer. What is shown is")
    finally:
        site[0].process.send_signal(signal.SIGCONT)


def test_a_wrong_token_is_named(site, browser):
    assert [site[0].ask(f"/page/{kind}", **{f"{kind}_id": "a"})[0] for kind in ("user", "item")] == [401, 401]
    with contextlib.closing(browser.new_page()) as page:
        page.goto(f"http://127.0.0.1:{site[0].port}/")
        for token, words in {"867": "token is wrong", f"\N{LEFT DOUBLE QUOTATION MARK}{TOKEN}": "curly quote"}.items():
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("#alerts")).to_contain_text(words)


def test_a_stopped_trainer_and_a_moved_directory_raise_alerts(page, trainer):
    """It is the last to use the trainer."""
    trainer.close()
    model = trainer.directory.path
    expect(page.locator("#alerts")).to_contain_text("No trainer is running")
    assert "No trainer is running" in nextwatch("status", "-m", model).out
    model.rename(model.with_name("moved"))
    try:
        expect(page.locator("#alerts")).to_contain_text("holds no model")
    finally:
        model.with_name("moved").rename(model)


def test_a_daemon_whose_write_is_blocked_has_stalled(broker, new_topic, monkeypatch):
    def status():
        result = nextwatch("status", "-m", "model", "--json")
        return {} if result.status else result.json

    def block():
        with contextlib.suppress(FileExistsError):  # A report may be under way, which then also removes the FIFO.
            os.mkfifo("model/.status.json.unfinished")
        return "stalled" in status()["alerts"]

    kafka = "--brokers", broker.address, "--topic", new_topic(1)
    with background("run", "-m", "model", *kafka, *as_flags(*FEW_STEPS, "metrics.port=0")):
        assert not wait_for(lambda: "lag" in (found := status()) and found)["alerts"]
        monkeypatch.setattr(status_file, "OLD_AFTER", 1)
        monkeypatch.setattr(status_file, "STALLED_AFTER", 3)
        wait_for(block, 30)
        assert Path("model/.status.json.unfinished").is_fifo() and status()["running"] and status()["lag"] is None


def test_the_report_explains_each_measure_and_empty_cell_and_fits_a_phone(browser):
    simulated(3000).write_parquet("log.parquet")
    rules = as_flags(*FEW_STEPS, f'objectives={{"{MARKUP}"=1}}', "evaluate.lists=0", "evaluate.step=1h")
    nextwatch("evaluate", "log.parquet", "-o", "report.html", "--map", "incumbent_score=1", *rules)
    with contextlib.closing(browser.new_page(viewport=PHONE)) as page:
        page.goto(Path("report.html").absolute().as_uri())

        def reason(measure, model):
            cell = page.locator("tr", has=page.get_by_text(measure, exact=True)).first.locator(f"td.{model}")
            notes = cell.locator("xpath=ancestor::table/following-sibling::ol[1]/li")
            return notes.nth(int(cell.inner_text().removeprefix("note")) - 1).inner_text()

        assert "evaluate.lists is 0" in reason("Served recall@20", "online")
        assert "no ranker" in reason("AUC", "trending") and "in order" in reason("PCOC, time", "incumbent")
        assert f"{MARKUP} followed" in reason(f"AUC of {MARKUP}", "online")
        assert page.locator("td.online").count() == page.locator(".measures b + small").count() == 16
        assert fits(page) and page.locator("img[src=x]").count() == 0
