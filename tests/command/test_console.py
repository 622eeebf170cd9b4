"""The web console, in Chromium. Every test also checks that the page logs no error and asks no other origin."""

import re
import shutil

import pytest
from conftest import DEADLINE_SECONDS
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
ENDLESS = "CREATE TABLE endless (n BIGINT) WITH (connector = 'generator', 'rows-per-second' = 1000)"
ORDERS = "CREATE TABLE orders (id BIGINT PRIMARY KEY, customer TEXT, total BIGINT)"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=DEADLINE_SECONDS * 1000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "chromium is missing"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """A blank page, so that a test can fill the server before it opens the console."""
    errors, addresses = [], []
    with browser.new_context(viewport={"width": 1360, "height": 860}, locale="en-US", color_scheme="light") as context:
        page = context.new_page()
        page.set_default_timeout(DEADLINE_SECONDS * 1000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
    assert [error for error in errors if "net::ERR_INTERNET_DISCONNECTED" not in error] == []
    assert [address for address in addresses if not address.startswith((server.url, "data:"))] == []


def editor(page):
    return page.get_by_role("textbox", name="SQL")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def cells(page):
    return page.get_by_role("gridcell")


def write_sql(page, sql):
    editor(page).press("ControlOrMeta+a")
    page.keyboard.insert_text(sql)


def run(page, sql):
    write_sql(page, sql)
    page.keyboard.press("ControlOrMeta+Enter")


def tab_to(page, target, key="Tab"):
    expect(target).to_be_visible()
    for _ in range(30):
        page.keyboard.press(key)
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{key} never reaches {target}")


def test_the_example_gives_rows_and_a_chart_and_runs_again(page, server):
    page.goto(server.url)
    button(page, "Run the example").click()
    for _ in range(2):
        expect(cells(page).filter(has_text="turbine").nth(1)).to_be_visible()
        expect(page.locator("#plot canvas")).to_be_visible()
        expect(page.locator("#legend button")).to_have_count(3)
        expect(page.locator("#legend")).to_contain_text(re.compile(r"inlet\d"))
        button(page, "Stop").click()
        expect(page.locator("#state")).to_have_text("Stopped")
        button(page, "Run").click()
    expect(button(page, "Preview example_readings")).to_be_visible()


@pytest.mark.parametrize(
    ("typed", "offered", "completed"),
    [
        ("subsc", "SUBSCRIBE", "SUBSCRIBE"),
        ("SELECT * FROM orde", "orders", "SELECT * FROM orders"),
        ("SELECT custo", "customer", "SELECT customer"),
        ("SELECT 1 FROM orders AS o WHERE o.to", "total", "SELECT 1 FROM orders AS o WHERE o.total"),
        ("SELECT * FROM two", "two words", 'SELECT * FROM "two words"'),
    ],
)
def test_keywords_tables_and_columns_are_completed(page, server, db, typed, offered, completed):
    db.execute(f'{ORDERS}; CREATE TABLE "two words" (today DATE)')
    page.goto(server.url)
    expect(button(page, "Preview orders")).to_be_visible()
    editor(page).press_sequentially(typed)
    page.get_by_role("option").filter(has=page.get_by_text(offered, exact=True)).click()
    expect(editor(page)).to_have_text(completed)


def test_an_error_is_marked_while_typing_until_it_is_mended(page, server, db):
    db.execute(ORDERS)
    page.goto(server.url)
    write_sql(page, "SELECT id,\n'🌊🌊', totl FROM orders")
    expect(page.locator(".cm-lintRange-error")).to_have_text("totl")
    expect(page.locator("#problem")).to_contain_text(re.compile("Line 2: .*totl"))
    write_sql(page, "SELECT total FROM orders")
    expect(page.locator("#problem")).to_be_empty()
    expect(page.locator(".cm-lintRange-error")).to_have_count(0)


def test_a_selection_runs_alone_and_its_error_is_marked_in_place(page, server, db):
    db.execute(ORDERS)
    page.goto(server.url)
    write_sql(page, "DROP TABLE orders;\nSELECT totl FROM orders")
    page.keyboard.press("Shift+Home")
    page.keyboard.press("ControlOrMeta+Enter")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("totl.*42703.*total"))
    expect(page.locator(".cm-lintRange-error")).to_have_text("totl")
    assert db.execute("SELECT count(*) FROM orders").fetchall() == [(0,)]


def test_the_example_is_offered_for_as_long_as_the_server_is_empty(page, server):
    page.goto(server.url)
    run(page, "SELECT 1")
    expect(cells(page)).to_have_text(["1"])
    expect(button(page, "Run the example")).to_be_visible()
    run(page, ORDERS)
    expect(button(page, "Run the example")).to_have_count(0)


def test_the_keyboard_alone_is_enough(page, server):
    page.goto(server.url)
    expect(editor(page)).to_be_focused()
    tab_to(page, button(page, "Run the example"))
    page.keyboard.press("Enter")
    expect(cells(page).first).to_be_visible()
    page.keyboard.press("ControlOrMeta+.")
    expect(page.locator("#state")).to_have_text("Stopped")

    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("SELECT 6 * 7 AS answer")
    page.keyboard.press("ControlOrMeta+Enter")
    expect(cells(page)).to_have_text(["42"])
    tab_to(page, page.get_by_role("grid"))
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("answer42")
    page.keyboard.press("Escape")

    tab_to(page, button(page, "Preview example_readings"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("columnheader")).to_contain_text(["ts", "sensor", "celsius"])
    tab_to(page, page.get_by_role("tab", name="Editor"), "Shift+Tab")
    for name in ["Queries", "Sharing", "Editor"]:
        page.keyboard.press("ArrowRight")
        expect(page.get_by_role("tab", name=name)).to_be_focused()
        expect(page.get_by_role("tabpanel", name=name)).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_toggled(page, server):
    light, dark = "rgb(255, 255, 255)", "rgb(20, 24, 29)"
    page.goto(server.url)
    body = page.locator("body")
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    button(page, "Dark theme").click()
    expect(body).to_have_css("background-color", light)
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_markup_stays_text(page, server, db):
    db.execute(f'CREATE TABLE "{MARKUP}" ("{MARKUP}" TEXT, n INT)')
    db.execute(f"INSERT INTO \"{MARKUP}\" VALUES ('{MARKUP}', NULL)")
    page.goto(server.url)
    injected = page.locator("img[onerror], b:text-is('bold')")
    button(page, MARKUP).click()
    button(page, f"Preview {MARKUP}").click()
    expect(cells(page)).to_have_text([MARKUP, "NULL"])
    expect(page.locator("#rows .null")).to_have_count(1)
    for place in ["#rows thead", "#legend", "#catalog .columns"]:
        expect(page.locator(place)).to_contain_text(MARKUP)
    for tab in ["Queries", "Sharing"]:
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(MARKUP)
    expect(injected).to_have_count(0)

    page.get_by_role("tab", name="Editor").click()
    run(page, f'SELECT "{MARKUP}"')
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(injected).to_have_count(0)


def test_a_view_updates_after_an_insert(page, server, db):
    db.execute(f"{ORDERS}; INSERT INTO orders VALUES (1, 'Ada', 30)")
    db.execute("CREATE MATERIALIZED VIEW spent AS SELECT customer, sum(total) AS total FROM orders GROUP BY customer")
    page.goto(server.url)
    button(page, "Preview spent").click()
    expect(cells(page)).to_have_text(["Ada", "30"])
    db.execute("INSERT INTO orders VALUES (2, 'Ada', 12), (3, 'Bo', 5)")
    expect(cells(page)).to_have_text(["Ada", "42", "Bo", "5"])
    expect(page.locator("#legend button")).to_have_text(["Ada42", "Bo5"])


def test_a_long_result_says_how_much_of_it_is_shown(page, server, db):
    db.execute("""CREATE TABLE many (n BIGINT) WITH (
        connector = 'generator', 'number-of-rows' = 5000, 'fields.n.kind' = 'sequence', 'fields.n.max' = 4999)""")
    page.goto(server.url)
    run(page, "SELECT n FROM many")
    expect(page.locator("#count")).to_have_text("first 1,000 of 5,000 rows")
    page.get_by_role("grid").press("End")
    expect(page.get_by_role("gridcell", name="999", exact=True)).to_be_in_viewport()


def test_a_job_shows_its_plan_and_can_be_stopped(page, server, db):
    db.execute(f"{ENDLESS}; CREATE TABLE t (n BIGINT)")
    [(job,)] = db.execute("INSERT INTO t SELECT n FROM endless WHERE n > 5")
    page.goto(server.url)
    page.get_by_role("tab", name="Queries").click()
    card = page.get_by_role("article", name=f"Job {job}", exact=True)
    expect(card.get_by_role("table")).to_contain_text("endless")
    expect(card.locator(".figures")).to_contain_text(re.compile(r"\dK?/s"))
    button(page, f"Stop job {job}").click()
    expect(card).to_have_count(0)
    assert (job,) not in db.execute("SELECT id FROM system.queries").fetchall()


def test_views_that_share_an_arrangement_are_shown(page, server, db):
    db.execute(f"{ORDERS}; CREATE TABLE customers (name TEXT PRIMARY KEY, city TEXT)")
    for view, column in [("cities", "city"), ("totals", "total")]:
        db.execute(f"CREATE MATERIALIZED VIEW {view} AS SELECT {column} FROM orders JOIN customers ON name = customer")
    page.goto(server.url)
    page.get_by_role("tab", name="Sharing").click()
    row = page.get_by_role("row").filter(has_text="customers by (name)")
    expect(row).to_contain_text("shared by 2")
    for view in ["cities", "totals"]:
        expect(row.get_by_role("img", name=f"read by {view}")).to_be_visible()


def test_a_notice_stands_while_the_server_is_out_of_reach(page, server):
    page.goto(server.url)
    notice = page.get_by_text("The server is not answering. Trying again")
    page.context.set_offline(True)
    expect(notice).to_be_visible()
    page.context.set_offline(False)
    expect(notice).to_be_hidden()
