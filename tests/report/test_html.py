import re
import shutil

import pytest

from gm.key import Key
from gm.report.html import DESCRIBED, PLOTTED, html_page
from gm.result import Diagnosis, Difference, Layer, Result
from gm.workflows.plots import EQUAL, UNLIMITED, Box, Boxes, Group, HeatMap, Plot, Plots

pytestmark = pytest.mark.extras

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
CPU = Key(backend="cpu", arch="x86_64", torch="2.11.0", precision="fp32")
GPU = Key(backend="cuda", arch="sm_86", torch="1.13.1", runtime="11.6", cudnn="8.3.2", precision="fp32")
DETECTOR = """
@gm.case
def detector():
    rows = torch.tensor({rows})
    return (lambda x: dict(boxes=x[rows, :4].cumsum(1), scores=x[rows, 4], labels=rows)), gm.rand(5, 5)
"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page. Whatever the test does, the page may ask for nothing, and may log no error or breach of policy."""
    pages, requests, complaints, file = [], [], [], tmp_path / "page.html"

    def open_page(html, **options):
        file.write_bytes(html)
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.goto(file.as_uri())
        return page

    open_page.complaints = complaints
    yield open_page
    for page in pages:
        page.close()
    assert {url for url in requests if not url.startswith("data:")} == {file.as_uri()}
    assert complaints == []


def failed(case, cause="model", text="text", **fields):
    layers = tuple(Layer(f"{text}.{n}", text, 1e-3, n * 10.0) for n in range(400))
    return Result(
        case=case,
        precision="fp32",
        status="fail",
        cause=cause,
        where=f"{text}.1",
        differences=(Difference(path=text, kind="values", ratio=9, detail=text),),
        diagnosis=Diagnosis(cause="model", summary=text, layers=layers),
        **{"key": CPU, "golden": f"goldens/{case}/baseline.safetensors", "match": "exact"} | fields,
    )


def passed(case, **fields):
    return Result(case=case, precision="fp32", status="pass", **{"match": "exact", "key": CPU} | fields)


def largest_plots(result):
    path, levels = result.differences[0].path, range(EQUAL, UNLIMITED + 1)
    cells = tuple(tuple(levels[(i * 128 + j) ** 3 % 8191 % len(levels)] for j in range(128)) for i in range(64))
    group, counts = (
        Group(500, tuple(Box((n, n, 2.0 * n, 150), path, 0.5) for n in range(100))),
        dict.fromkeys(levels, 9),
    )
    heat_map, boxes = HeatMap(cells, "dim 0", "dim 1", 1), Boxes(group, group, group)
    return Plots((Plot(path, (64, 128), counts, heat_map), Plot(path, (500, 4), counts, boxes=boxes)))


def shown(page, selector):
    return page.locator(f"{selector}:visible").all_inner_texts()


def test_real_failures_show_their_cause_their_plots_and_the_next_step(project, visit):
    project.net(), project.net("fine"), project.cases(DETECTOR.format(rows=[0, 1, 2]))
    project.gm("regenerate").expect(0)
    project.net(activation="GELU()"), project.cases(DETECTOR.format(rows=[4, 3, 1, 0]))
    done = project.gm("verify", "--html", "out/report.html", "--junit", "out/junit.xml", "--json").expect(1)
    assert len(done.results) == (project.root / "out/junit.xml").read_text().count("<testcase") == 3
    page = visit((project.root / "out/report.html").read_bytes())
    assert shown(page, "tbody th") == ["detector", "net", "fine"]
    detector, net = page.locator(".failure").all()
    assert [detector.locator(f"rect.{kind}").count() for kind in ("matched", "gone", "new")] == [2, 1, 2]
    assert "The first module that differs is act (GELU)" in net.inner_text()
    assert net.locator("kbd").inner_text() == 'gm regenerate net -m "why"'
    assert net.locator(".drift text.strong").text_content() == "act"
    assert [net.locator(f".drift rect.{kind}").count() for kind in ("under", "over")] == [1, 3]
    limit = net.locator(".histogram .limit").bounding_box()["x"]
    assert min(bar.bounding_box()["x"] for bar in net.locator(".histogram .over").all()) >= limit
    size = (
        "async (e) => { const i = new Image(); i.src = e.href.baseVal; await i.decode(); return [i.height, i.width] }"
    )
    assert net.locator(".heat-map image").evaluate(size) == [32, 4]


def test_a_page_that_cannot_be_written_leaves_the_verdict(recorded):
    done = recorded.gm("verify", "--html", "goldens/net.py/report.html", "--json").expect(0)
    assert done.result["status"] == "pass"
    assert "Give --html another path." in done.err


def test_lanes_are_columns(visit):
    skipped = Result(case="b", precision="bf16", status="unsupported", message="no bf16", lane="cu116")
    broken = Result(case="b", precision=None, status="error", message="no such image", lane="docker")
    page = visit(html_page([passed("a"), passed("a", key=GPU, lane="cu116", match="fallback"), skipped, broken], None))
    assert shown(page, "thead th")[1:] == [
        "cpu x86_64 torch 2.11.0",
        "cu116: cuda sm_86 torch 1.13.1, CUDA 11.6, cuDNN 8.3.2",
        "docker: did not run",
    ]
    assert shown(page, "td") == [
        "",
        "bf16 autocast skipped",
        "error",
        "fp32 passed",
        "fp32 passed, on another environment's golden",
        "",
    ]


def test_a_thousand_cases_can_be_filtered(visit):
    results = [failed(f"net{n}") if n % 10 == 9 else passed(f"net{n}") for n in range(999)]
    page = visit(html_page([*results, failed("odd", "weights")], largest_plots))
    assert shown(page, "tbody th")[:2] == ["net9", "net19"]
    assert shown(page, "h3")[:2] == ["net9", "odd"]
    assert page.locator(".plots").count() == PLOTTED
    page.fill("#search", "NET98")
    assert (page.inner_text("#count"), shown(page, "h3")) == ("11 of 1000", ["net989"])
    page.select_option("#show", "*")
    assert shown(page, "tbody th") == ["net989"]
    page.click("a.chip:visible")
    assert "Check this case alone" in page.inner_text(".failure:target")
    page.fill("#search", "")
    page.select_option("#show", "weights")
    assert shown(page, "tbody th") == shown(page, "h3") == ["odd"]


def test_the_size_is_bounded_when_everything_fails():
    html = html_page([failed(f"net{n}") for n in range(DESCRIBED + 5)], largest_plots)
    assert len(html) < 4e6
    assert b"5 more failures are only in the table" in html


def test_names_and_reasons_stay_text(visit):
    name = "</title></svg><i id=x>\"'&amp;{{ 1 }}\x00\x1b[31m\u202e\ud800é"
    result = failed(name, name, name, lane=name, message=name, warnings=(name,), environment=(name,))
    page = visit(html_page([result, passed("a", warnings=(name,))], largest_plots))
    expected = "</title></svg><i id=x>\"'&amp;{{ 1 }}" + r"\x00\x1b[31m\u202e\ud800" + "é"
    assert shown(page, "h3") == shown(page, "pre") == shown(page, "tbody th")[:1] == [expected]
    assert page.get_attribute(".chip.exact", "title") == expected
    assert page.locator("#x").count() == 0


def test_the_policy_lets_no_other_script_run(visit):
    page = visit(html_page([passed("a")], None).replace(b"<main>", b"<script>document.title = 'ran'</script><main>"))
    assert page.title() == "gm: 1 passed"
    assert "Content Security Policy" in visit.complaints.pop()


def test_it_reads_without_scripts(visit):
    page = visit(html_page([failed("a")], largest_plots), java_script_enabled=False)
    assert page.is_visible(".heat-map") and page.is_hidden("#search")


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_it_follows_the_colour_scheme_and_fits_a_phone(visit, scheme, is_dark):
    html = html_page([failed("a" * 200, text="b" * 200)], largest_plots)
    page = visit(html, color_scheme=scheme, viewport={"width": 380, "height": 700})
    colours = page.evaluate("(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))")
    text, ground = (int(re.search(r"\d+", colour)[0]) for colour in colours)
    assert (ground < 40 < 200 < text) if is_dark else (text < 40 < 200 < ground)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
