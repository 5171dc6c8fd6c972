"""Every Python example in the README and under docs/ runs, top to bottom, a page at a time."""

import re
import sys
import types
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.optimised
ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DATA = "/usr/share/datasets/fashion-mnist"


def pages_with_examples():
    """The README's run with every `make test`, and the others with `make test-docs`."""
    pages = [page for page in PAGES if EXAMPLE.search(page.read_text())]
    return [pytest.param(p, id=p.name, marks=() if p.parent == ROOT else pytest.mark.slow) for p in pages]


@pytest.mark.parametrize("page", pages_with_examples())
def test_examples_run(page, tmp_path, monkeypatch):
    examples = EXAMPLE.findall(page.read_text())
    if DATA in "".join(examples) and not Path(DATA).is_dir():
        pytest.skip(f"{page.name} reads {DATA}; apt-get install dataset-fashion-mnist")
    if "import gymnax" in "".join(examples):
        pytest.importorskip("gymnax", reason="gymnax has no release for Python 3.15")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for example in examples:
            exec(compile(example, page.name, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
