from collections.abc import Iterator

import live
import pytest
from playwright.sync_api import Browser, Page, expect

expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    if not live.CHROMIUM:
        pytest.skip("no Chromium is on PATH, or named by CHROMIUM")
    with live.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser: Browser, cluster: live.Cluster) -> Iterator[Page]:
    """It must throw nothing, break no content policy, ask no other host, and be loaded only once."""
    context, faults, loads = browser.new_context(locale="en-US"), [], []
    page = context.new_page()
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("load", loads.append)
    page.on("console", lambda it: "Content Security Policy" in it.text and faults.append(it.text))
    page.on("request", lambda it: it.url.split("/")[2] in cluster.endpoints or faults.append(it.url))
    yield page
    context.close()
    assert (faults, len(loads)) == ([], 1)
