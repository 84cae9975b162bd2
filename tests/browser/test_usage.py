"""GPU-hours, on a cluster whose wall clock is put just before the end of a month."""

import csv
import os
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import live
import pytest
from live import fact, go, region
from playwright.sync_api import Page, expect

FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
ZONE = ZoneInfo("Asia/Tokyo")
USERS = [f"user-{number:03}" for number in range(104)] + ["=cmd,x"]


@pytest.fixture(scope="module")
def clock() -> Iterator[Path]:
    """The file that says how far the cluster's wall clock is ahead."""
    if not FAKETIME:
        pytest.skip("libfaketime is not installed")
    with tempfile.TemporaryDirectory() as directory:
        (clock := Path(directory, "ahead")).write_text("+0")
        yield clock


@pytest.fixture(scope="module")
def cluster(clock: Path) -> Iterator[live.Cluster]:
    variables = {"FAKETIME_TIMESTAMP_FILE": str(clock), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    with live.cluster(
        "--coordinators=1", "--no-agent", env={**os.environ, **variables, "LD_PRELOAD": str(FAKETIME)}
    ) as cluster:
        (cluster.home / "nodes.csv").write_text("name,gpus,model\nn[1-20],64,H100\n")
        (cluster.home / "policy.toml").write_text(f"time_zone = '{ZONE}'\n[queues.lab]\nmembers = ['ada']")
        cluster.run("node import nodes.csv")
        cluster.run("policy apply policy.toml")
        yield cluster


def hold_across_midnight(ada: live.Cluster, clock: Path) -> datetime:
    """Holds 1,024 GPUs over the end of a month, and returns that end. A machine that is too slow gets another month."""
    midnight, lead = datetime.now(ZONE) + timedelta(days=1), timedelta(seconds=2)
    while True:
        midnight = (midnight.replace(day=1, hour=0, minute=0, second=0, microsecond=0) + timedelta(days=32)).replace(
            day=1
        )
        clock.with_name("next").write_text(f"+{(midnight - lead - datetime.now(ZONE)).total_seconds():.0f}")
        clock.with_name("next").replace(clock)
        lease = ada.call("Acquire", request={"gpus": 64, "nodes": 16, "project": "grant-7", "ttl_ms": 600_000})
        end_ms = midnight.timestamp() * 1000
        live.until(lambda end_ms=end_ms: ada.call("GetOverview")["unix_ms"] > end_ms + 1000)
        ada.call("Release", id=lease["id"])
        if lease["started_unix_ms"] < end_ms - 500:
            return midnight
        lead *= 2


def test_use_is_split_at_the_end_of_a_day_and_a_month(cluster: live.Cluster, clock: Path, page: Page) -> None:
    ada = cluster.as_user("ada")
    midnight = hold_across_midnight(ada, clock)
    eve, first = f"{midnight - timedelta(days=1):%Y-%m-%d}", f"{midnight:%Y-%m-%d}"
    days = {row["day"]: row["gpu_hours"] for row in ada.call("SumUsage", since=eve, by=["day"])["rows"]}
    assert list(days) == [eve, first] and min(days.values()) > 0.1

    page.goto(f"http://{cluster.endpoints[0]}/#/usage?by=day")
    page.get_by_label("Link or token").fill(ada.token)
    page.keyboard.press("Enter")
    rows = region(page, "GPU-hours").locator("tbody tr")
    for name, day in (("this month", first), ("yesterday", eve), ("today", first), ("last month", eve)):
        page.get_by_role("link", name=name).click()
        expect(rows.last).to_contain_text(f"{day}{days[day]:.2f}")
        expect(rows.filter(has_text=first if day == eve else eve)).to_have_count(0)
    expect(fact(page, "Range")).to_have_text(f"{eve[:8]}01 through {eve} (Asia/Tokyo)")

    page.get_by_label("From", exact=True).fill(eve)
    page.get_by_label("Through").fill(first)
    expect(fact(page, "Range")).to_contain_text(f"{eve} through {first}")
    total = f"{sum(days.values()):.2f}"
    for by, names in (("month", [eve[:7], first[:7]]), ("queue", ["lab"]), ("project", ["grant-7"])):
        page.get_by_role("link", name=by, exact=True).click()
        expect(rows.locator(".name")).to_have_text(names)
        expect(fact(page, "Total")).to_have_text(total)
    page.get_by_label("Through").fill(f"{midnight - timedelta(days=9):%Y-%m-%d}")
    expect(page.get_by_role("alert")).to_contain_text("must be earlier")


def test_totals_and_the_csv_have_every_user(cluster: live.Cluster, page: Page) -> None:
    users = [cluster.as_user(name) for name in USERS]
    leases = [user.call("Acquire", request={"gpus": 8, "project": "course", "ttl_ms": 600_000}) for user in users]
    live.until(lambda: cluster.call("SumUsage", user=USERS[-1])["gpu_hours"] > 0)
    for user, lease in zip(users, leases, strict=True):
        user.call("Release", id=lease["id"])
    sums = cluster.call("SumUsage", project="course", by=["user"])
    hours = {row["user"]: row["gpu_hours"] for row in sums["rows"]}
    assert set(hours) == set(USERS)

    page.goto(f"http://{cluster.endpoints[0]}/#/")
    page.get_by_label("Link or token").fill(users[0].token)
    page.keyboard.press("Enter")
    expect(region(page, "Totals")).to_be_visible()
    go(page, "#/usage?project=course&range=all+time")
    rows = region(page, "GPU-hours").locator("tbody tr")
    expect(fact(page, "Total")).to_have_text(f"{sums['gpu_hours']:.2f}")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    saved = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert {row["user"]: float(row["gpu_hours"]) for row in saved} == {
        name.replace("=", "'="): used for name, used in hours.items()
    }
    page.get_by_role("button", name="Show 5 more users").click()
    expect(rows).to_have_count(len(USERS))
    page.get_by_role("link", name="Only mine").click()
    expect(rows.locator(".name")).to_have_text([USERS[0]])
    expect(fact(page, "Yours")).to_have_text(f"{hours[USERS[0]]:.2f}")
