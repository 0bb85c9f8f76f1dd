"""Debian's Chromium, driven by Playwright."""

import csv
import io
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.servers import program

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
PATIENCE = 120_000  # milliseconds, for what waits on a process
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.locator("[role=tabpanel]:visible")


@contextmanager
def chromium():
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=path, args=_QUIET))
        browser.close()


def drop(page, name, content, on=None):
    """As a file from the desktop would be. It lands on the training file's place, unless `on` is another."""
    carried = page.evaluate_handle(
        """([name, bytes]) => {
            const carried = new DataTransfer();
            carried.items.add(new File([new Uint8Array(bytes)], name));
            return carried;
        }""",
        [name, list(content)],
    )
    (on or page.get_by_text("Drop a file here")).dispatch_event("drop", {"dataTransfer": carried})
