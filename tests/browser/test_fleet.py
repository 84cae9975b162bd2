"""The fleet's page: shared GPUs, reservations, node labels, why it is idle, and what agents measure."""

import itertools
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import live
import pytest
from live import fact, go, region
from playwright.sync_api import Page, expect

# Keeps the labels of the last painting of the map, each with its left edge, its baseline and its width.
RECORD_LABELS = """{
  const { fillText, scale } = CanvasRenderingContext2D.prototype;
  Object.assign(CanvasRenderingContext2D.prototype, {
    scale(...by) { window.labels = []; scale.apply(this, by); },
    fillText(text, x, y) { labels.push([text, x, y, this.measureText(text).width]); fillText.call(this, text, x, y); },
  });
}"""
# The colour at a point of the GPU under the map's cursor, given as a part of its height from the top.
COLOUR_AT = """part => {
  const [canvas, cursor] = [document.querySelector("canvas"), document.querySelector(".cursor").style];
  const side = parseFloat(cursor.getPropertyValue("--cell")) - 3;
  const [x, y] = [parseFloat(cursor.left) + side / 2, parseFloat(cursor.top) + side * part];
  return `rgb(${canvas.getContext("2d").getImageData(x, y, 1, 1).data.slice(0, 3).join(", ")})`;
}"""


@pytest.fixture(scope="module")
def cluster() -> Iterator[live.Cluster]:
    with live.cluster("--coordinators=1", "--simulate=4xH100") as cluster:
        yield cluster


def point_at_first_gpu(page: Page, node: str) -> None:
    page.get_by_label("Find nodes").fill(node)
    live.until(lambda: page.evaluate("window.labels?.map(([text]) => text)") == [node])
    page.get_by_role("application").press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text(f"{node}/0")


def swatch(page: Page, text: str) -> str:
    item = page.locator(".legend li").filter(has_text=re.compile(f"^{text}"))
    return item.locator(".swatch").evaluate("swatch => getComputedStyle(swatch).backgroundColor")


def test_an_idle_fleet_is_explained_until_the_remedy_is_applied(cluster: live.Cluster, page: Page) -> None:
    user = cluster.as_user(live.ACCOUNT)
    user.run("submit --name notebook -- sleep 600")
    large = user.run("submit --gpus 4 --name pretrain -- true")["id"]
    user.run("submit --array 1-3 --name small --time 12h -- true")
    page.goto(user.link())
    why = region(page, "Why GPUs are idle while jobs wait")
    expect(why).to_contain_text("3 of 4 GPUs not leased")
    small = why.locator(".group").filter(has_text=f"outside the backfill reservation of job {large}")
    expect(small.get_by_role("link")).to_contain_text(["3 jobs", "pretrain", "notebook"])
    expect(small).to_contain_text(f"gpulease pause {large}")
    user.run(f"cancel {large}")
    expect(why).to_be_hidden()
    user.run("cancel --name notebook")


def test_the_map_shows_sharers_and_reservations_and_keeps_labels_apart(cluster: live.Cluster, page: Page) -> None:
    nodes = "name,gpus,model\nshared,1,T4\nWWWW-MMMM-WWWW-MMMM-west-wing-[001-012],1,T4\n"
    start, end = (f"{datetime.now(UTC) + timedelta(days=days):%Y-%m-%d %H:%M}" for days in (1, 2))
    policy = f"[reservations.course]\nstart = '{start}'\nend = '{end}'\nnodes = ['shared']\nusers = ['ada', 'bob']"
    (cluster.home / "nodes.csv").write_text(nodes)
    (cluster.home / "policy.toml").write_text(policy)
    cluster.run("node import nodes.csv")
    cluster.run("policy apply policy.toml")
    for name, part in (("ada", 0.5), ("bob", 0.3)):
        cluster.as_user(name).run(f"acquire --node shared --gpus {part} --ttl 10m")
    page.add_init_script(RECORD_LABELS)
    page.goto(cluster.link())
    expect(region(page, "Reservations").locator("tbody tr")).to_have_text(re.compile("courseshared.*ada, bob"))

    for width in (1280, 420):
        page.evaluate("window.labels = []")
        page.set_viewport_size({"width": width, "height": 800})
        labels = live.until(lambda: page.evaluate("labels.length === 14 && labels"))
        assert len({text for text, *_ in labels}) == 14
        for (_, x, y, wide), (_, next_x, next_y, _) in itertools.pairwise(labels):
            assert next_y > y or x + wide < next_x

    page.set_viewport_size({"width": 1280, "height": 800})
    point_at_first_gpu(page, "shared")
    readout = "shared by 2 jobs: ada in default 50%, bob in default 30% · 80% leased · reservation course from"
    expect(page.locator(".readout")).to_contain_text(readout)
    painted = [page.evaluate(COLOUR_AT, part) for part in (0.1, 0.35, 0.75, 1.09)]
    assert painted == [swatch(page, text) for text in ("free", "bob", "ada", "node in a reservation")]
    assert len(set(painted)) == 4

    page.get_by_label("Find nodes").fill("east")
    expect(page.get_by_text("No node with GPUs has “east” in its name.")).to_be_visible()
    cluster.run("policy reset")


def test_measured_use_idle_gpus_and_a_jobs_plots(cluster: live.Cluster, page: Page) -> None:
    with live.measuring_agent(cluster, "real"):
        submit = "submit --node real --memory 1GiB --name {} -- sh -c"
        script = "echo $$ {} >> gpu{}.processes; until test -e stop; do sleep 0.1; done"
        busy = cluster.run(submit.format("busy"), script.format("20480 80", 0))
        live.until(lambda: cluster.run(f"show {busy['id']}")["status"] == "running")
        cluster.run(submit.format("lazy"), script.format("1024 0", 1))
        page.add_init_script(RECORD_LABELS)
        page.goto(cluster.link())
        expect(fact(page, "Leased and idle").locator("strong")).to_have_text("1")
        page.get_by_role("link", name="use", exact=True).click()
        point_at_first_gpu(page, "real")
        expect(page.locator(".readout")).to_contain_text("80% busy")
        assert page.evaluate(COLOUR_AT, 0.5) == swatch(page, "70 to 90%")
        page.get_by_role("application").press("ArrowRight")
        expect(page.locator(".readout")).to_contain_text(re.compile("leased and idle.* 0% busy"))

        go(page, "#/jobs?q=busy")
        expect(page.locator("tbody tr")).to_contain_text(["80%"])
        page.get_by_role("link", name="busy").click()
        expect(region(page, "GPU use").locator(".legend")).to_have_text("latest80%")
        expect(region(page, "GPU memory").locator(".legend")).to_have_text("latest20 GiB")
        line = region(page, "GPU use").locator("polyline").last
        assert line.get_attribute("points").split()[-1].endswith(",40.0"), "a fifth of the way down from 100%"

        (cluster.home / "stop").touch()
        expect(fact(page, "Most GPU memory")).to_have_text("20 GiB of 78.1 GiB")
        expect(fact(page, "Mean GPU use")).to_have_text(re.compile(r"^[1-8]\d%$"))
        expect(fact(page, "Most memory")).to_have_text(re.compile(r"^\d+ MiB of 1 GiB$"))
        expect(fact(page, "CPU time")).to_have_text(re.compile(r"^\d+s of .* CPU"))
