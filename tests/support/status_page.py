"""The daemon's own page, with a clock that moves only when a test says so."""

from contextlib import contextmanager
from datetime import UTC, datetime

from playwright.sync_api import expect

from support.browser import page_in

HOSTILE = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}
#: It gives what reaches past the screen's edge, is in small type, or has to be scrolled within the page.
UNREADABLE = """() => [...document.querySelectorAll("body *")].filter((each) => each.checkVisibility()).filter((each) =>
    each.getBoundingClientRect().right > document.documentElement.clientWidth
    || parseFloat(getComputedStyle(each).fontSize) * (each.getScreenCTM?.().a ?? 1) < 12
    || (getComputedStyle(each).overflowY !== "visible" && each.scrollHeight > each.clientHeight + 1)
).map((each) => each.outerHTML.slice(0, 80))"""


@contextmanager
def status_page(browser, daemon, **options):
    """Its clock stands at 10:00:00. It may ask nothing but the daemon, and may put nothing into a query."""
    address, asked = f"http://127.0.0.1:{daemon.port}/", []
    with page_in(browser, locale="en-GB", timezone_id="UTC", **options) as page:
        page.on("request", lambda request: asked.append(request.url))
        page.clock.install(time=datetime(2030, 1, 1, 9, tzinfo=UTC))
        page.clock.pause_at(datetime(2030, 1, 1, 10, tzinfo=UTC))
        page.goto(address)
        page.evaluate("polling")
        yield page
    assert all(url.removeprefix("blob:").startswith(address) and "?" not in url for url in asked)


def tick(page, seconds=1):
    """Lets the page poll once for each second, and waits until it shows each answer."""
    for _ in range(seconds):
        page.clock.run_for(1000)
        page.evaluate("polling")


def button_of(page, name):
    return page.get_by_role("button", name=name, exact=True)


def try_photo(page, content):
    """Gives the outcome, once the result is drawn."""
    page.set_input_files("#file", {"name": "photo", "mimeType": "application/octet-stream", "buffer": content})
    expect(page.locator("#outcome")).not_to_have_text("Running…")
    return page.inner_text("#outcome")
