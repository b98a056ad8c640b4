"""The picker and the main forms in a real browser, on one server, with every request taking 700 ms."""

from itertools import count

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, chromium, serious_findings, sign_in
from tests.support.driver import run_event
from tests.support.server import Server
from tests.support.volume import add_rule, add_warehouse, size

pytestmark = pytest.mark.system
LATENCY_MS = 700
JOBS = {"alpha": ["a"], "bravo": ["b"], "charlie": ["c"], "delta": []}
_numbers = count(1)


@pytest.fixture(scope="module")
def site(tmp_path_factory, new_install):
    running = Server(tmp_path_factory.mktemp("home"), copy_of=new_install)
    try:
        yield running.start()
    finally:
        running.discard()


@pytest.fixture(scope="module")
def context(site):
    with chromium() as browser, browser.new_context(base_url=site.url) as own:
        page = own.new_page()
        page.goto("/profile/")
        sign_in(page)
        page.wait_for_url("/profile/")
        page.close()
        yield own


@pytest.fixture
def page(context):
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def etl(site):
    integration = site.api.integration()
    assets = [
        {"job_source_id": name, "name": name, "properties": [{"key": tag} for tag in tags]}
        for name, tags in JOBS.items()
    ]
    site.api.push(integration, "/ingest/v1/etl/metadata", {"events": [{"etl_asset": own} for own in assets]})
    return integration


@pytest.fixture
def alert(site):
    integration, job = site.api.integration(), f"job-{next(_numbers)}"
    site.api.monitor(integration)
    site.api.push_runs(integration, run_event(job))
    return next(own["id"] for own in site.api.list("alerts/") if own["job_names"] == [job])


def slow_down(page, latency=LATENCY_MS):
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    limits = {"offline": False, "latency": latency, "downloadThroughput": -1, "uploadThroughput": -1}
    session.send("Network.emulateNetworkConditions", limits)


def open_picker(page, etl, title):
    page.goto(f"/monitors/add/job/?integration={etl['id']}")
    page.get_by_label("Title").fill(title)
    page.get_by_label("Choose jobs and rules").check()
    expect(available(page, "alpha")).to_be_visible()


def available(page, job):
    return page.get_by_role("region", name="Available jobs").get_by_role("checkbox", name=job)


def settled(page):
    expect(page.locator(".is-waiting")).to_have_count(0)


def add(page):
    return page.get_by_role("button", name="Add", exact=True)


def monitors_named(site, title):
    return [own for own in site.api.list("monitors/") if own["name"] == title]


def covered(site, title):
    [monitor] = monitors_named(site, title)
    return sorted(job["name"] for job in site.api.list(f"monitors/{monitor['id']}/jobs/"))


def saved(page, title):
    expect(page.get_by_role("heading", level=1)).to_contain_text(title)


def tab_to(page, control):
    for _ in range(60):
        if control.evaluate("control => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"The keyboard cannot reach {control}")


def test_typing_and_quick_removals_outlast_slow_replies(site, page, etl):
    open_picker(page, etl, "Quick")
    slow_down(page)
    tags = page.locator("#new_tags")
    tags.press_sequentially("a\nb\nc\nhalf typ")
    expect(page.locator(".picker-rule")).to_have_count(3)
    expect(tags).to_be_focused()
    expect(tags).to_have_value("half typ")
    for tag in "ab":
        page.get_by_label(f"Remove Jobs tagged {tag}").click()
    add(page).click()
    expect(page.locator(".error-summary")).to_contain_text("“half typ” is typed but not added")
    expect(page.locator(".error-summary")).to_be_focused()
    page.get_by_role("link", name="Tag rule").click()
    expect(tags).to_be_focused()
    tags.clear()
    add(page).dblclick()
    saved(page, "Quick")
    assert covered(site, "Quick") == ["charlie"]


def test_a_dropped_click_is_undone_and_said_and_holds_back_the_save(site, page, etl):
    open_picker(page, etl, "Dropped")
    held = []
    page.route("**/picker/?*", lambda route: held.append(route), times=1)
    available(page, "alpha").click()
    available(page, "bravo").click()
    add(page).click()
    held[0].abort()
    settled(page)
    expect(available(page, "alpha")).not_to_be_checked()
    expect(available(page, "bravo")).to_be_checked()
    available(page, "delta").click()
    settled(page)
    expect(page.get_by_text("Could not check alpha. Tocsin did not answer.")).to_be_in_viewport()
    assert monitors_named(site, "Dropped") == []
    page.set_viewport_size(PHONE)
    assert serious_findings(page) == []
    add(page).click()
    saved(page, "Dropped")
    assert covered(site, "Dropped") == ["bravo", "delta"]


def test_back_shows_what_was_picked_and_sending_it_again_adds_nothing(site, page, etl):
    open_picker(page, etl, "Back")
    available(page, "alpha").click()
    page.get_by_role("checkbox", name="SLA miss").uncheck()
    settled(page)
    page.get_by_role("link", name="Cancel").click()
    saved(page, "Monitors")
    slow_down(page)
    for _ in range(2):
        page.go_back()
        expect(available(page, "alpha")).to_be_checked()
        expect(page.get_by_role("checkbox", name="SLA miss")).not_to_be_checked()
        add(page).click()
        saved(page, "Back")
    expect(page.get_by_text("This form was already sent")).to_be_visible()
    assert covered(site, "Back") == ["alpha"]


def test_back_after_a_save_lets_the_user_edit_again(site, page):
    url = f"audiences/{site.api.audience(name='Before')['id']}/"
    page.goto(f"/{url}edit/")
    name, save = page.get_by_label("Name", exact=True), page.get_by_role("button", name="Save")
    name.fill("After")
    save.click()
    saved(page, "After")
    page.evaluate("history.back()")
    expect(name).to_have_attribute("value", "After")
    name.fill("Before")
    save.click()
    page.wait_for_url(f"/{url}")
    assert site.api.get(url)["name"] == "Before"


def test_alerts_that_are_still_checked_after_back_can_be_acknowledged(page, alert):
    page.goto("/alerts/")
    page.locator(f"input[value='{alert}']").check()
    page.goto("/profile/")
    page.go_back()
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.get_by_text("Updated 1 alert.")).to_be_visible()


def test_the_keyboard_alone_picks_jobs_and_a_hidden_bad_value_does_not_block_it(site, page, etl):
    page.goto(f"/monitors/add/job/?integration={etl['id']}")
    slow_down(page)
    keys = page.keyboard
    keys.press("Tab")
    keys.press("Enter")
    tab_to(page, page.get_by_role("region", name="Selected jobs").get_by_role("checkbox", name="bravo"))
    keys.press("Space")
    expect(page.get_by_text("jobs except 1")).to_be_visible()
    assert page.evaluate("Boolean(document.activeElement.closest('#selected'))")
    tab_to(page, page.get_by_role("radio", name="One alert for each job"))
    keys.press("ArrowDown")
    keys.press("Tab")
    keys.type("-5")
    expect(page.get_by_label("Group for (hours)")).to_have_value("-5")
    keys.press("Shift+Tab")
    keys.press("ArrowUp")
    tab_to(page, page.get_by_label("Title"))
    keys.type("Keyboard\n")
    saved(page, "Keyboard")
    assert covered(site, "Keyboard") == ["alpha", "charlie", "delta"]


def test_an_ended_session_returns_to_the_picker_as_it_was(site, page, etl):
    # A backtest follows each edit after a delay, and could be the first to find that the session has ended.
    page.route("**/monitors/backtest/", lambda route: route.fulfill(status=204))
    open_picker(page, etl, "Expired")
    available(page, "charlie").click()
    page.get_by_label("Notes").fill("A long runbook")
    settled(page)
    page.context.clear_cookies(name="sessionid")
    available(page, "delta").click()
    sign_in(page)
    expect(page.get_by_text("You are signed in again.")).to_be_visible()
    expect(available(page, "charlie")).to_be_checked()
    expect(available(page, "delta")).not_to_be_checked()
    expect(page.get_by_label("Notes")).to_have_value("A long runbook")
    add(page).click()
    saved(page, "Expired")
    assert covered(site, "Expired") == ["charlie"]


def test_secrets_are_not_kept_and_two_requests_at_once_make_one_integration(site, page):
    page.goto("/integrations/add/airflow/")
    page.get_by_label("Name", exact=True).fill("Production")
    page.locator("[name=connection-url]").fill("https://me:hunter2@airflow.invalid")
    page.get_by_label("Password").fill("hunter2")
    page.context.clear_cookies()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("nothing was saved")).to_be_visible()
    stored = page.evaluate("JSON.stringify([sessionStorage, localStorage, history.state, document.cookie])")
    assert "Production" in stored
    assert "hunter2" not in stored
    sign_in(page)
    expect(page.get_by_label("Name", exact=True)).to_have_value("Production")
    assert page.evaluate("sessionStorage.input") is None

    # As a double click does where no script runs: the first answer is never seen.
    slow_down(page)
    page.evaluate("""() => {
        const form = document.querySelector("main form");
        const body = new URLSearchParams(new FormData(form));
        fetch(location, { method: "POST", body, redirect: "manual", keepalive: true });
        form.submit();
    }""")
    expect(page.get_by_text("Copy what you need now.")).to_be_visible()
    assert [own["name"] for own in site.api.list("integrations/")].count("Production") == 1


def test_a_comment_outlasts_an_ended_session_and_assigning_and_is_sent_with_close(site, page, alert):
    page.goto(f"/alerts/{alert}/")
    comment = page.get_by_role("textbox", name="Comment")
    comment.fill("The disk was full")
    page.wait_for_load_state("networkidle")
    page.context.clear_cookies(name="sessionid")
    page.get_by_role("button", name="Acknowledge").click()
    sign_in(page)
    expect(comment).to_have_value("The disk was full")
    page.get_by_role("button", name="More").click()
    with page.expect_navigation():
        page.get_by_role("button", name="Assign to me").click()
    expect(comment).to_have_value("The disk was full")
    slow_down(page)
    page.get_by_role("button", name="Close", exact=True).click()
    page.get_by_role("button", name="Fixed").dblclick()
    expect(page.locator("p.comment")).to_have_text(["The disk was full"])
    expect(comment).to_have_value("")
    assert site.api.get(f"alerts/{alert}/")["status"] == "fixed"


def test_a_search_that_fails_says_so_and_a_slow_one_keeps_a_tick(page, etl):
    page.goto("/subscriptions/add/")
    page.route("**/interfaces/?*", lambda route: route.abort(), times=1)
    page.get_by_placeholder("Find a job, group or tag").fill("bravo")
    expect(page.get_by_text("Part of this page is out of date.")).to_be_visible()
    slow_down(page)
    page.get_by_role("button", name="Try again").click()
    page.get_by_role("checkbox", name="delta").check()
    expect(page.get_by_role("checkbox", name="alpha")).to_have_count(0)
    expect(page.get_by_role("checkbox", name="delta")).to_be_checked()
    expect(page.get_by_text("Part of this page is out of date.")).to_have_count(0)


def test_new_key_survives_a_reload_and_back_without_a_second_key(site, page):
    page.goto("/profile/")
    page.get_by_label("Name of the new key").fill("ci")
    page.get_by_role("button", name="Create key").click()
    shown = page.locator(".snippet code").first
    key = shown.inner_text()
    page.reload()
    expect(shown).to_have_text(key)
    page.go_back()
    page.get_by_role("button", name="Create key").click()
    expect(shown).to_have_text(key)
    assert [own["name"] for own in site.api.list("keys/")].count("ci") == 1


def test_a_bad_value_in_a_hidden_field_is_shown_and_can_be_corrected(site, page):
    rule = add_rule(site.api, add_warehouse(site.api), size("LT", 1))
    page.goto(f"/monitors/{rule['id']}/edit/")
    periods, save = page.get_by_label("Of this many earlier periods"), page.get_by_role("button", name="Save")
    page.get_by_label("Advanced").check()
    periods.fill("1.5")
    page.get_by_label("Table has too many rows").check()
    save.click()
    expect(page.locator(".error-summary")).to_contain_text("Enter a whole number")
    periods.fill("2")
    save.click()
    expect(page.get_by_text(f"Saved {rule['name']}.")).to_be_visible()


def test_a_refused_or_dropped_entry_goes_back_into_its_box(site, page):
    page.goto(f"/monitors/add/job/?integration={site.api.integration('dbt-core')['id']}")
    tables = page.locator("#new_tables")
    tables.press_sequentially("orders\n")
    expect(page.locator("#limits").get_by_text("Write a table as")).to_be_visible()
    expect(tables).to_have_value("orders")
    page.route("**/picker/?*", lambda route: route.fulfill(status=502), times=1)
    tables.fill("shop:core.orders")
    tables.press("Enter")
    expect(page.get_by_text("Could not add “shop:core.orders”")).to_be_in_viewport()
    expect(tables).to_have_value("shop:core.orders")
