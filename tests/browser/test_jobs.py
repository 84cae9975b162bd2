"""Finding jobs and acting on them, as an ordinary user."""

import re
from collections.abc import Iterator

import live
import pytest
from live import fact, go, region
from playwright.sync_api import Locator, Page, expect

LONG = "resnet50-imagenet-with-label-smoothing-and-mixup-and-a-cosine-schedule-and-warm-up-seed-"


@pytest.fixture(scope="module")
def cluster() -> Iterator[live.Cluster]:
    with live.cluster("--coordinators=1", "--simulate=4xH100") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def user(cluster: live.Cluster) -> live.Cluster:
    return cluster.as_user(live.ACCOUNT)


def rows(page: Page) -> Locator:
    return page.locator("tbody tr")


def confirm(page: Page, button: str, verb: str) -> None:
    page.locator("main").get_by_role("button", name=button, exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_one_failure_in_an_array_of_200_is_a_click_away(user: live.Cluster, page: Page) -> None:
    array = user.run("submit --gpus 0.1 --array 1-200 --name Sweep-LR -- sh -c", "test $GPULEASE_ARRAY_INDEX != 137")[
        "id"
    ]
    user.run("submit --name other -- true")
    page.goto(user.link())
    page.get_by_role("link", name="Jobs").click()
    expect(rows(page)).to_have_count(2)
    search = page.get_by_label("Search by name, user or id")
    search.press_sequentially("eep-lr")
    expect(rows(page)).to_have_text([re.compile(r"Sweep-LR \(array of 200\)199 succeeded1 failed")])
    expect(search).to_be_focused()
    assert page.url.endswith("#/jobs?q=eep-lr")

    page.get_by_role("link", name="1 failed").click()
    expect(rows(page)).to_have_text([re.compile(rf"{array}_137 Sweep-LR.*(\d\d:\d\d:\d\d.*){{2}}exited with code 1")])
    rows(page).get_by_role("link", name="Sweep-LR").click()
    expect(page.locator(".title")).to_contain_text(f"{array}_137 Sweep-LRfailed")
    page.get_by_role("link", name="← Jobs").click()
    expect(page.get_by_label("Outcome")).to_have_value("failed")
    page.go_back(), page.go_back(), page.go_back()
    expect(search).to_have_value("eep-lr")

    search.fill(f"{array}_[3-5]")
    expect(rows(page)).to_have_count(3)
    search.fill(f"{live.ACCOUNT.upper()} oTH")
    expect(rows(page)).to_have_text([re.compile("other")])
    search.fill("nothing-like-it")
    expect(page.get_by_text("No job matches.")).to_be_visible()
    search.fill("a b c d e f g h i")
    expect(page.get_by_role("alert")).to_contain_text("number of words")
    expect(search).to_be_focused()


def test_long_names_are_whole_and_pages_lead_back(cluster: live.Cluster, user: live.Cluster, page: Page) -> None:
    owner = cluster.as_user("pager")
    for seed in range(101):
        owner.call("Acquire", request={"name": f"{LONG}{seed}", "gpus": 0.001, "ttl_ms": 600_000})
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto(user.link())
    expect(region(page, "Totals")).to_be_visible()
    go(page, "#/jobs?user=pager")
    expect(rows(page)).to_have_count(100)
    is_whole = "link => link.scrollWidth <= link.clientWidth && link.clientWidth <= link.parentNode.clientWidth"
    assert page.get_by_role("link", name=f"{LONG}100").evaluate(is_whole)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.get_by_role("checkbox").count() == 0, "they are another user's"
    page.get_by_role("link", name="Next page").click()
    expect(rows(page)).to_have_text([re.compile(f"{LONG}0")])
    page.get_by_role("link", name="Previous page").click()
    expect(rows(page)).to_have_count(100)
    cluster.run("user disable pager --now")


def test_ticked_arrays_and_jobs_are_paused_resumed_and_cancelled(user: live.Cluster, page: Page) -> None:
    array = user.run("submit --array 0-5%2 --name many -- sleep 600")["id"]
    single = user.run("submit --name many-more -- sleep 600")["id"]
    page.goto(user.link())
    expect(region(page, "Totals")).to_be_visible()
    go(page, "#/jobs?q=many&status=queued")
    expect(rows(page)).to_have_text([re.compile(r"4 of an array of 6\)2 running4 queued")])
    assert page.get_by_role("checkbox").count() == 0, "an action on the array would reach its running jobs too"

    page.get_by_role("link", name="all", exact=True).click()
    expect(rows(page)).to_have_count(2)
    page.get_by_label("Tick all").check()
    confirm(page, "Pause", "Pause 7 jobs")
    expect(rows(page)).to_contain_text(["paused", "6 paused"])
    page.get_by_label(f"Tick job {single}").check()
    confirm(page, "Cancel", "Cancel the job")
    expect(rows(page)).to_contain_text(["6 paused", "cancelled"])

    page.get_by_role("link", name="(array of 6)").click()
    expect(rows(page)).to_have_count(6)
    confirm(page, "Resume", "Resume 6 jobs")
    expect(region(page, f"Array {array}")).to_contain_text("2 running4 queued")
    confirm(page, "Cancel", "Cancel 6 jobs")
    expect(region(page, f"Array {array}")).to_contain_text("6 cancelled")


def test_only_the_failed_members_of_an_array_run_again(user: live.Cluster, page: Page) -> None:
    script = "test $GPULEASE_ARRAY_INDEX = 0 || test $GPULEASE_ATTEMPT -gt 1"
    array = user.run("submit --array 0-2 --name flaky -- sh -c", script)["id"]
    page.goto(user.link())
    expect(region(page, "Totals")).to_be_visible()
    go(page, "#/jobs?q=flaky")
    expect(rows(page)).to_contain_text(["1 succeeded2 failed"])
    page.get_by_label(f"Tick array {array}").check()
    confirm(page, "Requeue failed", "Requeue 2 jobs")
    expect(rows(page)).to_have_text([re.compile(r"\(array of 3\)3 succeeded")])
    assert [user.call("GetLease", id=array + index)["attempt"] for index in range(3)] == [1, 2, 2]

    # The history has a row for each end, and the search lists a job as it is now.
    page.get_by_label("Outcome").select_option("failed")
    expect(page.get_by_text("No job matches.")).to_be_visible()


def test_a_held_job_is_updated_released_and_requeued_from_its_page(user: live.Cluster, page: Page) -> None:
    job = user.run("submit --hold --begin now+2h --time 1h -- sleep 600")["id"]
    page.goto(user.link())
    expect(region(page, "Totals")).to_be_visible()
    go(page, f"#/job/{job}")
    expect(fact(page, "Begins")).to_contain_text("no sooner than")
    page.get_by_role("button", name="Update").click()
    dialog = page.get_by_role("dialog")
    for label, text in (("Name", "renamed"), ("GPUs on each node", "2"), ("Time limit", "soon"), ("Priority", "9999")):
        dialog.get_by_label(label, exact=True).fill(text)
    dialog.get_by_label("Do not wait for").check()
    for label, fault, text in (("Time limit", "is not a duration", "1d 12h"), ("Priority", "9999", "-3")):
        dialog.get_by_role("button", name="Update the job").click()
        expect(dialog.get_by_role("alert")).to_contain_text(fault)
        dialog.get_by_label(label).fill(text)
    dialog.get_by_role("button", name="Update the job").click()
    expect(page.locator(".title")).to_contain_text("renamedpaused")
    for name, value in (("Time limit", "1d 12h"), ("Asks for", "2 GPUs"), ("Priority", "-3")):
        expect(fact(page, name)).to_have_text(value)

    confirm(page, "Resume", "Resume the job")
    expect(page.locator(".title")).to_contain_text("running")
    confirm(page, "Requeue", "Requeue the job")
    expect(region(page, "Attempts").locator("tbody tr")).to_have_count(2)
    user.run(f"cancel {job}")


def test_a_jobs_page_has_its_gpus_its_command_and_its_times(user: live.Cluster, page: Page) -> None:
    job = user.run("submit --wait --gpus 2 -- sh -c", 'echo "it\'s $0"', "a  b", "")
    page.goto(user.link())
    expect(region(page, "Totals")).to_be_visible()
    go(page, f"#/job/{job['id']}")
    assert fact(page, "Command").inner_text() == r"""sh -c 'echo "it'\''s $0"' 'a  b' ''"""
    expect(region(page, "GPUs").locator("tbody tr")).to_have_text([re.compile(r"sim-1\dH100whole80 GiB")] * 2)
    expect(region(page, "GPUs").locator("code")).to_have_text([device["uuid"] for device in job["devices"]])
    lease = user.call("GetLease", id=job["id"])
    in_words = "unixMs => new Date(unixMs).toTimeString().slice(0, 8)"
    for name in ("Started", "Ended"):
        expect(fact(page, name)).to_contain_text(page.evaluate(in_words, lease[f"{name.lower()}_unix_ms"]))


def test_a_revoked_token_is_named_in_every_tab_and_in_an_open_dialog(cluster: live.Cluster, page: Page) -> None:
    leaver = cluster.as_user("leaver")
    lease = leaver.run("acquire --gpus 0.01 --ttl 10m")["id"]
    page.goto(leaver.link())
    expect(region(page, "Totals")).to_be_visible()
    tabs = [page.context.new_page() for _ in range(2)]
    for tab, place in zip(tabs, ("usage", f"job/{lease}"), strict=True):
        tab.goto(page.url + place)
        expect(tab.locator(".pulse")).to_have_text("Live")
    tabs[1].get_by_role("button", name="Cancel", exact=True).click()

    cluster.run(f"token revoke {leaver.call('WhoAmI')['id']}")
    words = "Your token or this session has been revoked, so you are signed out"
    expect(tabs[1].get_by_role("dialog")).to_contain_text(words)
    assert tabs[1].get_by_role("dialog").get_by_role("button").all_inner_texts() == ["Close"]
    tabs[1].get_by_role("button", name="Close").click()
    expect(tabs[1].get_by_role("dialog")).to_be_hidden()
    for tab in (page, *tabs):
        expect(tab.locator("main").get_by_role("alert")).to_contain_text(words)
        expect(tab.get_by_label("Link or token")).to_be_visible()
