"""A gang's page: its goodput as a timeline, its spares, and its flag when it goes quiet."""

import re
from collections.abc import Iterator

import live
import pytest
from live import fact, go, region, until
from playwright.sync_api import Page, expect

FAILS_ONCE = """
echo >> "$GPULEASE_CHECKPOINT_FILE"
[ "$GPULEASE_ATTEMPT" = 1 ] || exec sleep 600
until [ -e fail ]; do sleep 0.05; done
exit 1
"""


@pytest.fixture(scope="module")
def cluster() -> Iterator[live.Cluster]:
    with live.cluster("--coordinators=1", "--simulate=3x1xH100") as cluster:
        yield cluster


def test_a_gang_shows_its_lost_time_its_spare_and_that_it_is_quiet(cluster: live.Cluster, page: Page) -> None:
    (cluster.home / "policy.toml").write_text("[recovery]\nquiet_after = '1s'")
    cluster.run("policy apply policy.toml")
    gang = cluster.run("submit --nodes 2 --spares 1 --name train -- sh -c", FAILS_ONCE)["id"]
    page.goto(cluster.link())
    expect(region(page, "Spares").locator("tbody tr")).to_have_text([re.compile(rf"job {gang}1 of 1sim-\d")])
    go(page, "#/jobs")
    expect(page.locator("tbody .badge")).to_have_text("quiet")
    page.get_by_role("link", name="train").click()
    expect(page.locator(".title .badge").nth(1)).to_have_text("quiet")
    goodput = region(page, "Goodput")
    expect(goodput.locator("strong")).to_have_text("100.0%")

    (cluster.home / "fail").touch()
    until(lambda: cluster.run(f"show {gang}")["attempt"] == 2)
    expect(fact(page, "Restarts in place")).to_have_text("1")
    expect(goodput.locator("strong")).to_have_text(re.compile(r"^\d?\d\.\d%$"))
    drawing = goodput.get_by_role("img", name=re.compile(r"Timeline: kept work \d+s, lost work \d+s"))
    lost = drawing.locator("[title^='Lost work']")
    key = goodput.get_by_role("listitem").filter(has_text="Lost work").locator(".swatch")
    fills = set()
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        fill = key.evaluate("swatch => getComputedStyle(swatch).backgroundImage")
        expect(lost).to_have_css("background-image", fill)
        fills.add(fill)
    assert len(fills) == 2 and lost.bounding_box()["width"] > 10
    goodput.get_by_text("As a table").press("Enter")
    expect(goodput.get_by_role("cell", name="Lost work")).to_be_visible()

    fact(page, "Spares").get_by_role("link").click()
    expect(fact(page, "Spare of")).to_have_text(f"job {gang}")
