"""The page of `numflow trace --html`, in the Chromium that is on PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import classifier
from traces import ODD_NAMES, write_odd_trace

import numflow as nf
from numflow.cli.main import main


@pytest.fixture
def visit():
    """Opens a trace's page. The test fails if it logs an error or loads anything."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(offline=True)
        complaints, requests = [], []
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.append(request.url))

        def open_page(trace):
            assert main(["trace", str(trace), "--html", f"{trace}.html"]) == 0
            page.goto(trace.with_name(f"{trace.name}.html").as_uri())
            return page

        yield open_page
        assert (complaints, requests) == ([], [page.url])


def test_the_page_draws_zooms_and_picks_out_a_kernel(visit, tmp_path):
    job = classifier(rows=512, batch=128, widths=(784, 256, 10))
    profiler = nf.hooks.Profiler(tmp_path, nf.hooks.StepHookTrigger(10), steps=2)
    with nf.MonitoredSession(job.graph, [profiler], threads=1) as session:
        session.loop(job.train, 11)
    [stats] = nf.RunMetadata.FromString(
        (tmp_path / "trace-10.pb").read_bytes()
    ).step_stats.dev_stats
    page = visit(tmp_path / "trace-10.pb")
    assert page.locator(".lane div").count() == len(stats.node_stats)
    assert page.locator("tbody tr").count() == len(stats.node_stats) // 2
    assert page.locator("svg path").bounding_box()["height"] > 80

    longest, last = page.locator(".lane div").first, stats.node_stats[-1]
    span = last.all_start_nanos + last.all_end_rel_nanos - stats.node_stats[0].all_start_nanos
    share = max(node.all_end_rel_nanos for node in stats.node_stats) / span
    width = longest.bounding_box()["width"]
    assert width == pytest.approx(share * page.locator(".lane").bounding_box()["width"], abs=1)
    page.locator("#zoom").fill("2")
    assert longest.bounding_box()["width"] == pytest.approx(4 * width, abs=1)

    row = page.locator("tbody tr").first
    row.click()
    assert (
        page.locator(".lane .chosen").all_inner_texts()
        == [row.locator("td").nth(4).inner_text()] * 2
    )
    row.click()
    assert page.locator(".chosen").count() == 0


def test_odd_names_stay_text(visit, tmp_path):
    page = visit(write_odd_trace(tmp_path / "odd.pb"))
    for bar in page.locator(".lane div").all():
        bar.hover()
    assert page.locator(".lane div").all_text_contents() == list(ODD_NAMES.values())
    assert set(page.locator("td:nth-child(5)").all_text_contents()) == set(ODD_NAMES.values())
    assert (page.title(), page.locator("img, script, [onmouseover]").count()) == ("odd.pb", 1)
