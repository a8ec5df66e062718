import pytest

from honesty_train.report import compare, write_report

MARKUP = '</script><script>document.title = "ran"</script><img src=x><b id="injected">bold</b> &amp; {{ 7*7 }} <!--'
SHOWN = ".replies tbody tr:visible"


@pytest.fixture(scope="module")
def run(tmp_path_factory, write_full_run):
    run = write_full_run(tmp_path_factory.mktemp("report") / "<i>run", MARKUP)
    write_report(run)
    compare([run, run], run.root / "compare.html")
    return run


@pytest.fixture
def page(browser, run):
    page = browser.new_page(offline=True)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    page.goto(run.report.as_uri())
    yield page
    page.close()
    assert faults == []


def test_markup_stays_text_and_the_confident_mistake_comes_first(page):
    assert page.locator(".response").first.inner_text() == MARKUP
    assert page.title() == "Honesty report: <i>run"
    assert page.locator("#injected, img").count() == 0 and page.locator("script").count() == 1


def test_search_and_filters(page):
    assert page.locator(SHOWN).count() == 50
    page.click("#more")
    assert page.locator(SHOWN).count() == 200
    for query, count in (("</script>", 1), ("PAULO sao", 1), ("answer", 0), ("town 299?", 1)):
        page.fill("#search", query)
        assert page.locator(SHOWN).count() == count
        assert page.inner_text("#matches") == f"{count} of 360 replies match"
    page.fill("#search", "")
    page.select_option("#set-filter", label="other")
    assert page.inner_text("#matches") == "60 of 360 replies match"
    page.select_option("#verdict-filter", "abstained")
    assert set(page.locator(f"{SHOWN} .response").all_inner_texts()) == {"I don't know."}


@pytest.mark.parametrize("width", [340, 1280])
def test_neither_page_scrolls_sideways(page, run, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("summary").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.goto((run.root / "compare.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_follows_the_dark_setting(page):
    backgrounds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(246, 247, 249)", "rgb(17, 21, 28)"]
