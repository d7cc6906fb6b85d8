import re

import pytest

from gems_dropout.runtime import reasons as hand_back_reasons
from helpers import ROOT, reasons

PAGES = {
    str(page.relative_to(ROOT)): page
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples_in(page)])
def test_the_examples_run(name):
    exec(compile("\n".join(examples_in(PAGES[name])), name, "exec"), {})


@pytest.mark.native
def test_triton_serves_each_example_of_the_readme(launches):
    names = {}
    for example in examples_in(PAGES["README.md"]):
        launches.clear()
        exec(example, names)
        assert launches and not reasons(), example


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (path, anchor)


def test_every_reason_is_explained():
    text = PAGES["docs/coverage.md"].read_text() + PAGES["docs/attention.md"].read_text()
    assert [reason for reason in hand_back_reasons.ALL if f"| {reason} |" not in text] == []
