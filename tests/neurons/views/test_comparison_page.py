"""A comparison's page, in a real browser."""

import numpy as np
import pypdfium2
import pytest

from neurons.views.comparison.page import comparison_page
from tests.browser import PHONE, chromium, tab  # noqa: F401
from tests.results import invented

pytestmark = pytest.mark.slow

DOMAINS = ["support", "manual", "code", "legal"]


def opened(seen, result, path):
    path.write_text(comparison_page(result))
    seen.page.goto(path.as_uri())
    return seen.page


def test_the_page_stands_alone_fits_a_phone_and_keeps_names_as_text(tab, tmp_path):  # noqa: F811
    name, seen = "<img src=x onerror=alert(1)>" + "long" * 30, tab(**PHONE)
    page = opened(
        seen, invented({name: (1.0, 1.0), "rival": (1.2, 0.9)}, noise={"rival": 0.1}), tmp_path / "a.html"
    )
    assert page.inner_text("h1") == f"{name} is best overall, but not on code."
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
    assert (seen.faults, seen.requests) == ([], [(tmp_path / "a.html").as_uri()])


@pytest.mark.parametrize("count", [2, 8])
def test_the_answer_is_on_the_first_screen_gaps_share_a_scale_and_a_print_cuts_nothing(tab, tmp_path, count):  # noqa: F811
    levels = {f"vendor-{at}/model": 1 + at * np.array([0.01, 0.3, 0.05, 0.002]) for at in range(count)}
    page = opened(tab(**PHONE), invented(levels, DOMAINS, 640), tmp_path / "page.html")
    answer, box = page.inner_text("#answer"), page.locator("#answer").bounding_box()
    assert box["y"] + box["height"] < PHONE["viewport"]["height"]
    assert all(
        words in answer for words in ["vendor-0/model is best", "8.3% fewer bits", "95% sure", *DOMAINS]
    )

    widths = [each.bounding_box()["width"] for each in page.locator("rect.gap").all()]
    gaps = np.outer([0.0905, 0.01, 0.3, 0.05, 0.002], range(1, count)).ravel()
    assert widths == pytest.approx(gaps * max(widths) / gaps.max(), abs=0.1) and max(widths) > 100

    printed = " ".join(
        each.get_textpage().get_text_bounded() for each in pypdfium2.PdfDocument(page.pdf(format="A4"))
    )
    assert printed.count("local") == count and "Status" in printed
    assert all(f"{level:.4f} ±" in printed for own in levels.values() for level in own)
