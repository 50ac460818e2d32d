"""The live page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs
from tests.support.models import random_prompt

pytestmark = pytest.mark.runs_on("mooncake")

MARKUP = "<img src=x onerror=document.title='run'>"
# The browser may look up no name, and so reaches nothing but this machine.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture
def page(cluster):
    """It must raise nothing, break no policy of its own, and load nothing from elsewhere."""
    needs.program("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page, faults, urls = browser.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "net::" in line.text or faults.append(line.text))
        page.on("request", lambda request: urls.add(request.url.partition("?")[0]))
        yield page
        browser.close()
    assert (faults, urls) == ([], {f"{cluster.url}/dashboard", f"{cluster.url}/dashboard/data"})


def test_it_follows_live_traffic_and_shows_no_users_text(cluster, page):
    page.goto(f"{cluster.url}/dashboard")
    expect(page.locator("#health")).to_have_text("healthy")
    expect(page.locator(".card b")).to_have_text(["router", "prefill-0", "prefill-1", "decode-0"])
    cluster.tokens_at_once([(random_prompt(100, f"page {i}"), 20) for i in range(4)])
    request_id = cluster.complete(MARKUP, 7, n=2, user=MARKUP)["id"].removeprefix("cmpl-")

    for name in ("prefill-0", "prefill-1"):
        expect(page.locator(f"[data-link='{name} decode-0']")).to_have_text(
            re.compile(r"\d [kM]B/s")
        )
    row = page.locator(f"tr[data-id='{request_id}']")
    expect(row).to_contain_text(re.compile(rf"prefill-\d → decode-0{len(MARKUP) + 1}14 in 2"))
    stages = row.locator(".track i").evaluate_all("bars => bars.map(bar => bar.className)")
    assert stages == ["queue", "prefill", "transfer", "decode"]
    for series in ("first_token_p50_s", "gap_p99_s", "output_tokens_per_s"):
        expect(page.locator(f"[data-series={series}]")).to_have_attribute("d", re.compile(r"^M\d"))
    expect(page.locator("[data-tile='Gap between tokens, p50'] b")).to_contain_text(" ms")
    page.get_by_role("button", name="Pause").click()
    row.get_by_role("button").click()
    expect(page.locator("#selected code")).to_have_text(f"cluster logs --request {request_id}")
    assert "onerror" not in cluster.http.get("/dashboard/data").text


def test_it_shows_what_moves_between_the_roles(cluster, page):
    data = cluster.http.get("/dashboard/data").json()
    prefill, leaving, decode = data["workers"]
    prefill["borrowed_cores"], decode["offloaded_tokens_per_s"] = 1.5, 80
    leaving["state"], data["totals"]["role_switches"] = "changing role", 2
    data["role_loads"]["decode"] = 0.9
    page.route("**/dashboard/data*", lambda route: route.fulfill(json=data))
    page.goto(f"{cluster.url}/dashboard")
    expect(page.locator("[data-elastic=prefill-0]")).to_have_text("borrows 1.5 cores")
    expect(page.locator("[data-elastic=decode-0]")).to_contain_text("prefills 80")
    expect(page.locator("[data-load=decode]")).to_have_text("decode load 90%")
    expect(page.locator("[data-name=router]")).to_contain_text("2 role changes")
    expect(page.locator("[data-name=prefill-1]")).to_contain_text("changing role")
    expect(page.locator("#health")).to_have_text("healthy")


def test_it_shows_trouble_and_takes_every_name_as_text(cluster, page):
    data = cluster.http.get("/dashboard/data").json()
    template = data["workers"][0]
    data["workers"] += [template | {"name": f"prefill-{i}"} for i in range(2, 40)]
    data["workers"].append(template | {"name": MARKUP, "role": "decode", "state": "restarting"})
    data |= {
        "name": MARKUP,
        "model": MARKUP,
        "notices": [{"at": 0, "worker": MARKUP, "state": "failed"}],
    }
    page.route("**/dashboard/data*", lambda route: route.fulfill(json=data))
    page.goto(f"{cluster.url}/dashboard")
    expect(page.locator("#health")).to_have_text("degraded")
    for place in ("#name", "#about", "#banner", "#notices", ".card.down"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert (page.locator("img").count(), page.locator(".card").count()) == (0, 43)
    expect(page.locator("#banner code")).to_have_text("cluster status")
    assert "`" not in page.locator("body").inner_text()

    page.set_viewport_size({"width": 390, "height": 800})
    rights = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.locator(".card, .panel, #banner").evaluate_all(rights)) <= 390

    page.route("**/dashboard/data*", lambda route: route.abort())
    expect(page.locator("#health")).to_have_text("unreachable")
    page.unroute("**/dashboard/data*")
    expect(page.locator("#health")).to_have_text("healthy")
