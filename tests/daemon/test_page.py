"""The status page, as an operator uses it."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.daemon import eventually, put, serving
from support.models import ROOT, adder
from support.status_page import HOSTILE, PHONE, UNREADABLE, button_of, status_page, tick, try_photo
from support.vision import colour_classifier, onnx_detector, picture, saved

LONG = "a_name_with_no_place_to_break_" * 4


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = (scratch := tmp_path_factory.mktemp("page")) / "models"
    files = {"adder/1/model": adder(1), "adder/2/model": adder(2), "camera/model": onnx_detector(), LONG: adder(1)}
    for name, content in (files | {HOSTILE: b"no model"}).items():
        put(models / f"{name}.onnx", content)
    shutil.copy(ROOT / "examples/models/digits.onnx", models)
    with serving(models, scratch) as running:
        yield running


@pytest.fixture
def page(browser, daemon):
    with status_page(browser, daemon) as opened:
        yield opened


def row_of(page, name):
    return page.locator("tbody tr").filter(has=button_of(page, name))


def colour(locator):
    return locator.evaluate("(element) => getComputedStyle(element).color")


def test_a_frozen_daemon_is_not_shown_as_live(daemon, page):
    tick(page)
    cells = row_of(page, "adder").first.locator("td")
    assert re.fullmatch(r"\d+\.\d", cells.nth(7).inner_text())
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(5000)
        assert re.fullmatch(r"Not answering since 10:00:02\. .*stale.* 10:00:01\.", page.inner_text("#alarm"))
        assert (cells.nth(2).inner_text(), cells.nth(7).inner_text()) == ("was READY", "?")
        assert "ready" not in page.inner_text("#summary")
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#alarm")).to_be_hidden()
    assert cells.nth(2).inner_text() == "READY"


def test_a_proxy_s_error_page_counts_as_no_answer(page):
    page.route("**/v1/status", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    tick(page, 2)
    assert page.inner_text("#alarm").startswith("Not answering since 10:00:01.")


def test_new_files_bring_their_plan_and_end_the_old_result(daemon, page):
    def found():
        return daemon.predict("camera", photo).json.get("predictions", [{}])

    photo = saved(picture())
    button_of(page, "camera").click()
    expect(page.locator("#plan")).to_contain_text("fully_connected")
    assert try_photo(page, photo).startswith("2 found")
    tick(page)
    assert page.locator("#found li").count() == 2

    metadata = {"author": "Ultralytics", "task": "classify", "stride": 1, "names": dict(enumerate("rgb"))}
    put(daemon.models / "camera/model.onnx", colour_classifier(metadata))
    eventually(lambda: len(found()) == 3)
    tick(page)
    expect(page.locator("#plan")).to_contain_text("mean")
    assert "fully_connected" not in page.text_content("#plan")
    assert (page.locator("#found li").count(), page.is_visible("#picture")) == (0, False)
    assert "Try the photo again" in page.inner_text("#outcome")

    assert try_photo(page, photo).startswith("3 found")
    put(daemon.models / "camera/labels.txt", b"red\ngreen\nblue\n")
    eventually(lambda: found()[0].get("label") in ("red", "green", "blue"))
    tick(page)
    assert page.locator("#found li").count() == 0


def test_the_plot_has_a_gap_for_a_pause_and_bars_for_failures(daemon, page):
    button_of(page, "adder").first.click()
    assert "No requests since 10:00:00" in page.text_content("#plot")
    for _ in range(2):
        assert daemon.infer("adder", {"inputs": []}).status == 400
        tick(page)
    assert "Only failures since 10:00:00" in page.text_content("#plot")
    for is_busy in (True, True, True, False, False, False, True, True, False):
        if is_busy:
            daemon.amount("adder")
        tick(page)
    for rank in ("p50", "p99"):
        assert re.findall("[ML]", page.get_attribute(f"#plot .{rank}", "d")) == [*"MLLML"]
    assert page.locator("#plot .failures").count() == 2

    page.clock.fast_forward(121_000)
    page.evaluate("polling")
    assert (page.get_attribute("#plot .p50", "d"), page.locator("#plot .failures").count()) == ("", 0)


def test_a_phone_shows_everything_and_opens_reasons_by_touch(browser, daemon):
    tensor = {"name": "n" * 400, "datatype": "FP32", "shape": [1], "data": [0]}
    _, error = daemon.infer(LONG, {"inputs": [tensor]}).error
    with status_page(browser, daemon, **PHONE) as page:
        button_of(page, HOSTILE).tap()
        expect(page.locator("#reason")).to_have_text(daemon.entry(HOSTILE, "UNAVAILABLE")["reason"])
        expect(page.locator("#reason")).to_be_in_viewport(ratio=0.9)

        button_of(page, "digits").tap()
        step = page.locator("#plan li", has_text="reference")
        expect(step.locator("dd")).to_have_text(re.compile("xnnpack.*arg_max"))
        assert not step.locator("dd").is_visible()
        step.tap()
        assert step.locator("dd").is_visible()
        assert page.evaluate(UNREADABLE) == []

        button_of(page, LONG).tap()
        assert page.inner_text("#last-error").endswith(error)
        for width in (320, 390, 801, 1101, 1400):
            page.set_viewport_size({"width": width, "height": 700})
            tick(page)
            assert page.evaluate(UNREADABLE) == [], width


def test_the_keyboard_keeps_its_place_and_opens_reasons(daemon, page):
    button_of(page, "digits").press("Enter")
    put(daemon.models / "added.onnx", adder(1))
    daemon.entry("added", "READY")
    tick(page)
    assert "READY" in row_of(page, "added").inner_text()
    assert page.evaluate("document.activeElement.textContent") == "digits"

    expect(page.locator("#plan")).to_contain_text("reference")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    tick(page)
    assert page.locator("#plan li", has_text="reference").locator("dd").is_visible()
    assert page.evaluate("document.activeElement.tagName") == "SUMMARY"


def test_a_superseded_version_is_no_fault(page):
    old, broken = row_of(page, "adder").last, row_of(page, HOSTILE)
    assert re.search(r"INACTIVE\s+superseded by version 2", old.inner_text())
    assert "UNAVAILABLE" in broken.inner_text()
    assert "served, 1 failed" in page.inner_text("#summary")
    for cell in (".state", ".note"):
        assert colour(old.locator(cell)) == colour(page.locator("#summary")) != colour(broken.locator(cell))


def test_the_policy_lets_only_the_page_s_own_code_run(daemon):
    reply = daemon.get("/")
    policy = dict(each.split(" ", 1) for each in reply.headers["Content-Security-Policy"].split("; "))
    assert {policy[name] for name in ("default-src", "form-action", "base-uri", "frame-ancestors")} == {"'none'"}
    assert policy["media-src"] == "blob:"
    assert all(each.startswith("'sha256-") for each in f"{policy['script-src']} {policy['style-src']}".split())


def test_from_the_token_to_an_empty_directory_the_metrics_and_a_stop(browser, models, tmp_path):
    def enter(token):
        page.fill("#token", token)
        with page.expect_response("**/v1/status"):
            page.keyboard.press("Enter")
        page.evaluate("polling")

    put(tmp_path / "token", b"sesame")
    with serving(models, tmp_path, "server.token_file=token") as daemon, status_page(browser, daemon) as page:
        assert (page.is_visible("#login"), page.is_visible("#alarm")) == (True, False)
        for token in ("barley", "x" * 40_000, "sésame", "“sesame”"):
            enter(token)
            assert page.inner_text("#alarm").startswith("That token is wrong")
        page.reload()
        expect(page.locator("#alarm")).to_contain_text("That token is wrong")
        enter(" sesame\N{NO-BREAK SPACE}")
        assert (page.is_visible("#login"), page.is_visible("#alarm"), page.is_visible("table")) == (False,) * 3
        assert f".onnx file into {models}." in page.inner_text("#empty")

        page.get_by_role("link", name="metrics").click()
        expect(page.locator("#metrics")).to_contain_text("# TYPE inferd_", use_inner_text=True)
        page.reload()
        expect(page.locator("#metrics")).to_contain_text("# TYPE inferd_", use_inner_text=True)
        assert (page.is_visible("#metrics"), "sesame" in page.url) == (True, False)
        page.go_back()
        expect(page.locator("#empty")).to_be_visible()

        daemon.process.terminate()
        daemon.process.wait()
        tick(page, 2)
        assert page.inner_text("#alarm").startswith("Not answering since 10:00:01.")
