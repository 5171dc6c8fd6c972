"""What `make docs` adds to MkDocs: the repository's other pages, and an API page for each public module."""

import logging
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\]\((?!https?:)([^)#]+)")
DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1\S.*|\n\1 +\S.*)*", re.MULTILINE)
log = logging.getLogger("mkdocs.ffbjax")  # with --strict, a warning fails the build


class AsMarkdown(griffe.Extension):
    """Fences doctests, and makes the comment after a field its docstring."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.is_attribute and not obj.docstring and "  # " in (line := "".join(obj.lines[-1:])):
            obj.docstring = griffe.Docstring(line.partition("  # ")[2], parent=obj)
        if obj.docstring:
            text, header, examples = re.sub(r"::$", ":", obj.docstring.value, flags=re.MULTILINE).partition(
                "\nExamples:\n"  # griffe fences these itself
            )
            text = DOCTEST.sub(lambda test: f"{test[1]}```pycon\n{test[0]}\n{test[1]}```", text)
            obj.docstring.value = text + header + examples


def public_modules() -> dict[str, dict[str, Any]]:
    """What each public module's `__all__` holds, less the modules in it."""
    package: Any = griffe.load("ffbjax", search_paths=[ROOT], extensions=griffe.load_extensions(AsMarkdown))
    modules = [package, *(package[name] for name in package.exports if package[name].is_module)]
    return {m.path: {name: m[name] for name in m.exports if not m[name].is_module} for m in modules}


def undocumented(path: str, value: Any) -> Iterator[str]:
    if not value.docstring:
        yield path
    for name, member in value.members.items() if value.is_class else ():
        if not (name.startswith("_") or member.is_alias or member.is_attribute):
            bases = [base[name] for base in value.mro() if name in base.members]
            if not any(inherited.docstring for inherited in bases):
                yield from undocumented(f"{path}.{name}", member)


def api_page(module: str, members: dict[str, Any]) -> str:
    page = textwrap.dedent(f"""
        # `{module}`

        ::: {module}
            options: {{members: false, show_root_heading: false, show_root_toc_entry: false}}
    """)
    for name, value in members.items():
        for path in undocumented(f"{module}.{name}", value):
            log.warning(f"{path} is public, and has no docstring")
        page += f"\n::: {module}.{name}\n"
    return page


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """The site has the repository's layout, so one link works both there and in the plain Markdown."""
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"), *ROOT.glob("kernels/*.md")]
    linked = [(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text())]
    site = [file for file in files if file.src_dir != config.docs_dir]  # the theme's
    for path in sorted({path for path in pages + linked if path.is_file()}):
        site.append(
            File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, use_directory_urls=False)
        )

    reference = []
    for module, members in public_modules().items():
        site.append(File(f"api/{module}.md", None, config.site_dir, use_directory_urls=False))
        site[-1].content_string = api_page(module, members)
        reference.append({module: site[-1].src_uri})
    config.nav.insert(2, {"API reference": reference})
    return Files(site)
