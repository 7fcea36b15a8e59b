"""Every link, anchor and source path in the README, the docs and the examples leads somewhere."""

import functools
import re

from markdown_it import MarkdownIt

from tests.examples.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
SCRIPTS = sorted(path for path in ROOT.glob("examples/**/*") if path.suffix in (".sh", ".py"))
PACKAGE = ROOT / "swift_megatron"
_FROM_ROOT = re.compile(r"(?<![\w/.-])(?:swift_megatron|tests|examples|benchmarks|docs|requirements)/[\w./*-]*[\w*]")
# In ms-swift's repository.
_ELSEWHERE = {"eaft.sh", "grpo/multi_turn/frozen_lake_server.sh", "examples/megatron", "examples/megatron/multimodal"}
_ELSEWHERE |= {"grpo/dense_colocate.sh", "grpo/dense_server.sh", "grpo/sapo.sh", "rlhf/rm/dense.sh"}
_ELSEWHERE |= {"seq_cls/full.sh", "fp8/vlm.sh"}


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def _anchors(page):
    """As GitHub makes them."""
    tokens, anchors = _tokens(page), []
    for opening, heading in zip(tokens, tokens[1:], strict=False):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", "".join(child.content for child in heading.children).lower())
            anchors.append(name.replace(" ", "-"))
    return {*anchors, *(f"{name}-{n}" for name in anchors for n in range(1, anchors.count(name)))}


def test_every_relative_link_and_anchor_resolves():
    links = [(page, each.attrs.get("href") or each.attrs.get("src")) for page in PAGES for each in _inline(page)]
    links = [(page, link) for page, link in links if link and "://" not in link]
    assert len(links) > 100
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)


def _exists(path):
    """A path may start at the repository's root, or be the end of one in the source, the tests or the examples."""
    folders = (PACKAGE, ROOT / "tests", ROOT / "examples", ROOT / "benchmarks")
    return any(ROOT.glob(path)) or any(any(folder.rglob(path)) for folder in folders)


def test_every_source_path_exists():
    named = {(file, path) for file in PAGES + SCRIPTS for path in _FROM_ROOT.findall(file.read_text())}
    for page in PAGES:
        spans = [each.content for each in _inline(page) if each.type == "code_inline"]
        # A tutorial has the reader write files, whose names start with "my_".
        named |= {(page, span) for span in spans if re.fullmatch(r"(?!my_)[\w/]+\.(py|sh)", span)}
    assert len(named) > 50
    missing = [
        f"{file.relative_to(ROOT)}: {path}" for file, path in named if path not in _ELSEWHERE and not _exists(path)
    ]
    assert not missing, "\n".join(sorted(missing))
