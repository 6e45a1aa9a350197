"""Every link in the manual, and every path into it from elsewhere, leads somewhere."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = [".ci", ".github", "benches", "docs", "examples", "hack", "manifests", "proto", "src"]
FENCED_CODE = re.compile(r"(?ms)^ *```.*?^ *```")
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
# What follows a slash or a word belongs to another site's URL.
DOCS_PATH = re.compile(r"(?<![\w/.-])(?:\.\./)*(docs/[\w./-]*\w(?:#[\w-]+)?)")


def project_files():
    nested = (path for folder in [*FOLDERS, "tests"] for path in (ROOT / folder).rglob("*"))
    files = (path for path in [*ROOT.iterdir(), *nested] if path.is_file())
    return [path for path in files if path.suffix != ".pyc"]


def prose(page):
    return FENCED_CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The ids that GitHub gives a page's headings."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_between_pages_resolve():
    pages = [path for path in project_files() if path.suffix == ".md"]
    links = [(page, link) for page in pages for link in RELATIVE_LINK.findall(prose(page))]
    assert links
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page, link in links
        if not resolves(link, page.parent, page)
    ]
    assert not broken, "\n".join(broken)


def test_paths_into_the_manual_resolve():
    named = [
        (file, path)
        for file in project_files()
        for path in DOCS_PATH.findall(file.read_text(encoding="utf-8", errors="replace"))
    ]
    assert named
    broken = [
        f"{file.relative_to(ROOT)}: {path}" for file, path in named if not resolves(path, ROOT)
    ]
    assert not broken, "\n".join(broken)


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text("# `--policy=usher`\n## Twice\n## Twice\n```\n# Comment\n```\n")
    assert all(resolves(f"a.md#{name}", tmp_path) for name in ["--policyusher", "twice-1"])
    assert not any(resolves(link, tmp_path) for link in ["b.md", "a.md#comment", "a.md#twice-2"])
