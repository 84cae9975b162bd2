import os
import re
import signal

import live
import pytest
from live import go, region
from playwright.sync_api import Browser, Page, expect

MARKUP = '<img src=x onerror="document.title=1">\'&amp;'


@pytest.fixture(scope="module")
def cluster():
    with live.cluster("--simulate=2xH100", "--simulate=2xT4") as cluster:
        yield cluster


def stored_secret(page: Page) -> str:
    return page.evaluate("localStorage.getItem('gpulease-token')")


def test_the_link_from_up_signs_in_once_and_signing_out_ends_the_session(
    browser: Browser, cluster: live.Cluster, page: Page
) -> None:
    assert cluster.token not in cluster.first_link
    page.goto(cluster.first_link)
    expect(region(page, "Totals")).to_be_visible()
    session = stored_secret(page)
    assert page.url.endswith("/#/") and session != cluster.token and session not in cluster.first_link

    with browser.new_context() as other_browser:
        second = other_browser.new_page()
        second.goto(cluster.first_link)
        expect(second.get_by_role("alert")).to_contain_text("the link has been used")
        assert stored_secret(second) is None

    assert cluster.call("WhoAmI", session)["user"] == "admin"
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Link or token")).to_be_visible()
    live.until(lambda: [it["revoked"] for it in cluster.run("token list") if it["session_of"]] == [True])


def test_a_preemption_appears_and_the_job_page_follows_it(cluster, page):
    page.goto(cluster.link())
    expect(region(page, "4 GPUs on 2 nodes")).to_be_visible()
    script = r"""trap '' TERM; printf '\033[31m%s\033[m\033]0;x\n' "$0"; until rm go 2>&-; do sleep 0.1; done"""
    weak = cluster.run("submit --model H100 --gpus 2 --grace 10m --name", MARKUP, "--", "sh", "-c", script, MARKUP)[
        "id"
    ]
    expect(region(page, "Totals")).to_contain_text("50%, to 1 job")
    live.until(lambda: cluster.call("Relay", id=weak, attempt=1, errand={"read": {}})["output"])

    strong = cluster.run("submit --model H100 --priority 5 --name urgent -- true")["id"]
    expect(region(page, "Under notice")).to_contain_text(MARKUP)
    expect(region(page, "Waiting")).to_contain_text(re.compile(rf"urgent.*in (9m|10m).*waiting for job {weak}"))

    region(page, "Under notice").get_by_role("link").click()
    timer = page.get_by_role("timer")
    expect(region(page, "Grace")).to_be_visible()
    expect(timer).not_to_have_text(timer.inner_text())
    expect(page.locator("pre")).to_have_text(f"attempt 1{MARKUP}\\u{{1b}}]0;x")
    assert page.locator("main img").count() == 0

    (cluster.home / "go").touch()
    cluster.run(f"wait {strong}")
    expect(page.locator("pre")).to_contain_text(f"attempt 2{MARKUP}")
    expect(region(page, "Attempts")).to_contain_text(re.compile("under notice.*preempted"))
    page.get_by_role("button", name="Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel the job").click()
    expect(region(page, "Grace")).to_be_visible()
    (cluster.home / "go").touch()
    expect(page.locator(".title")).to_contain_text("cancelled")
    go(page, "#/jobs?status=ended")
    expect(page.get_by_role("row").filter(has_text="urgent")).to_contain_text("succeeded")


def test_a_long_log_is_shown_from_its_end(cluster, page):
    job = cluster.run("submit --wait -- seq 1000000")["id"]
    page.goto(cluster.link())
    expect(region(page, "Totals")).to_be_visible()
    reads = []
    page.on("request", lambda it: it.url.endswith("Relay") and reads.append(it))
    go(page, f"#/job/{job}")
    expect(page.locator("pre")).to_contain_text("999999\n1000000")
    assert len(reads) <= 3


def test_a_viewer_cannot_cancel_and_a_shared_link_opens_after_signing_in(cluster, page):
    job = cluster.run("submit --model T4 -- sleep 600")["id"]
    viewer = cluster.run("token create --user vi --role viewer")
    page.goto(f"http://{cluster.endpoints[0]}/#/job/{job}")
    page.get_by_label("Link or token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not known")
    page.get_by_label("Link or token").fill(viewer["token"])
    page.keyboard.press("Enter")

    expect(region(page, "Output")).to_contain_text("Only its owner")
    assert stored_secret(page) != viewer["token"]
    assert page.locator("main button").count() == 0
    forced = "id => import('/api.js').then(api => api.call('Cancel', {id})).catch(error => error.kind)"
    assert page.evaluate(forced, job) == "forbidden"
    region(page, "GPUs").get_by_role("link", name="sim-2").click()
    expect(page.get_by_role("heading", name="sim-2")).to_be_visible()
    assert page.locator("main button").count() == 0
    assert cluster.run(f"show {job}")["status"] == "running"

    cluster.run(f"token revoke {viewer['id']}")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    cluster.run(f"cancel {job}")


def test_the_keyboard_alone_takes_a_gpu_offline_and_drains_a_node(cluster, page):
    def press(name):
        target = page.get_by_role("button", name=name, exact=True)
        expect(target).to_be_visible()
        live.until(lambda: page.keyboard.press("Tab") or target.evaluate("it => it === document.activeElement"))
        page.keyboard.press("Enter")

    page.goto(cluster.link())
    page.get_by_role("application").focus()
    for _ in range(4):
        page.keyboard.press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text("sim-2/1")
    page.keyboard.press("Enter")
    press("Take sim-2/1 offline")
    page.keyboard.type(MARKUP + "\n")
    expect(region(page, "GPUs")).to_contain_text(MARKUP)
    assert cluster.run("gpus")[3]["offline_mark"]["reason"] == MARKUP
    press("Drain")
    page.keyboard.press("Enter")
    expect(page.locator(".title")).to_contain_text("drained")
    assert cluster.run("nodes")[1]["drain"]["by"] == "admin"
    cluster.run("node resume sim-2")
    cluster.run("gpu online sim-2/1")


def test_queues_and_usage_are_shown_in_light_and_dark(cluster, page):
    (cluster.home / "policy.toml").write_text(
        "[queues.lab]\nguarantee = 1\n[queues.vision]\nparent = 'lab'\nguarantee = 1"
    )
    cluster.run("policy apply policy.toml")
    lease = cluster.run("acquire --queue vision --gpus 2 --model H100 --ttl 10m")["id"]
    page.goto(cluster.link())
    page.get_by_role("link", name="Queues").click()
    expect(page.get_by_role("row").filter(has_text="vision").locator(".number")).to_contain_text(["2", "1", "1"])
    page.get_by_role("link", name="Usage").click()
    expect(region(page, "GPUs leased, by queue")).to_contain_text("lab2")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
    page.get_by_role("button", name="Use the light theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    cluster.run(f"release {lease}")


# The last, since it leaves the cluster without a quorum.
def test_the_page_goes_on_when_the_leader_that_served_it_is_killed(cluster, page):
    def kill(coordinator):
        # So that it cannot be started again, and answer for itself.
        (cluster.home / f"cluster/coordinator-{coordinator}/coordinator.toml").unlink()
        os.kill(cluster.pid(coordinator), signal.SIGKILL)

    leader = live.until(lambda: cluster.run("status")["leader"])
    page.goto(f"http://{cluster.endpoints[leader - 1]}/#{cluster.link().split('#')[1]}")
    page.get_by_role("link", name="Coordinators").click()
    expect(page.get_by_role("row").nth(leader)).to_contain_text("leader")
    kill(leader)

    expect(page.get_by_role("row").nth(leader)).to_contain_text("unreachable")
    expect(page.get_by_role("row").filter(has_text="leader")).to_have_count(1)
    page.get_by_role("link", name="Jobs").click()
    cluster.run("acquire --name afterwards")
    expect(page.get_by_role("row").filter(has_text="afterwards")).to_contain_text("running")
    expect(page.locator(".pulse")).to_have_text("Live")

    last, other = {1, 2, 3} - {leader}
    kill(other)
    expect(page.get_by_role("alert")).to_contain_text("This is as of")
    fresh = page.context.new_page()
    fresh.goto(f"http://{cluster.endpoints[last - 1]}/#/members")
    fresh.evaluate("token => { localStorage.setItem('gpulease-token', token) }", cluster.token)
    fresh.reload()
    expect(fresh.get_by_role("alert")).to_contain_text("There is no leader")
