"""The manual's speeds are those of the stored runs. If not, run `python -m benchmarks --pages`."""

import pytest

pages = pytest.importorskip("benchmarks.pages", reason="the hub's copy has no benchmarks")


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_tables(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- benchmarks: " in text
    assert text == pages.current_text(text)


def test_the_chart():
    assert pages.chart_digest().encode() in pages.CHART.read_bytes()
