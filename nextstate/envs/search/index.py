"""A tantivy index of a folder of HTML, Markdown and text files, built once and kept in the user's cache folder.

Each file becomes a page of Markdown, and is indexed in sections, split at its headings.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from random import Random
from urllib.parse import quote

import tantivy
from bs4 import BeautifulSoup
from filelock import FileLock
from markdownify import MarkdownConverter

from nextstate.atomic import atomic_path
from nextstate.envs.search.tools import Hit
from nextstate.errors import UserError
from nextstate.machine import cache_folder
from nextstate.progress import progress

SITE = "https://docs.test/"
LAYOUT = 1
SNIPPET_CHARACTERS = 160
HTML = {".html", ".htm"}
SUFFIXES = HTML | {".md", ".markdown", ".rst", ".txt"}
SECTION_CHARACTERS = 3000
_GENERATED = re.compile(r"(^|/)([_.][^/]*/|(genindex[^/]*|py-modindex|contents|search|changelog)\.html$)")


def _build(folder: Path, paths: list[Path], target: Path) -> None:
    schema = tantivy.SchemaBuilder()
    for name in ("page", "url"):
        schema.add_text_field(name, stored=True, tokenizer_name="raw")
    for name in ("title", "text"):
        schema.add_text_field(name, stored=True, tokenizer_name="en_stem")
    with atomic_path(target) as scratch, progress("index documents", len(paths)) as advance:
        scratch.mkdir()
        # One thread and one segment keep the sections in order, which also decides between equal scores.
        writer = tantivy.Index(schema.build(), str(scratch)).writer(1 << 30, num_threads=1)
        for path in paths:
            page = SITE + quote(path.relative_to(folder).as_posix())
            for section in read_sections(path):
                url = f"{page}#{section.anchor}" if section.anchor else page
                writer.add_document(tantivy.Document(page=page, url=url, title=section.title, text=section.text))
            advance()
        writer.commit()
        writer.wait_merging_threads()


class Index:
    def __init__(self, folder: Path) -> None:
        if not (paths := document_paths(folder)):
            raise UserError(f"{folder} has no documents; it needs files that end in {', '.join(sorted(SUFFIXES))}")
        listing = [(str(path.relative_to(folder)), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        self.version = version("tantivy")
        self.digest = hashlib.sha256(repr([LAYOUT, self.version, listing]).encode()).hexdigest()[:16]
        self.pages = len(paths)
        cache = cache_folder() / "search"
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{self.digest}.lock"):
            if not (cache / self.digest).exists():
                _build(folder, paths, cache / self.digest)
        self._index = tantivy.Index.open(str(cache / self.digest))
        self._searcher = self._index.searcher()
        if not self._searcher.num_docs:
            raise UserError(f"the documents in {folder} are all empty")

    def search(self, text: str, count: int) -> list[Hit]:
        # Keep only words, so that punctuation is never parsed as query syntax.
        words = " ".join(re.findall(r"[^\W_]+", text.lower()))
        query, _ = self._index.parse_query_lenient(words, ["title", "text"], field_boosts={"title": 2.0})
        snippets = tantivy.SnippetGenerator.create(self._searcher, query, self._index.schema, "text")
        snippets.set_max_num_chars(SNIPPET_CHARACTERS)
        hits = []
        for _, address in self._searcher.search(query, count).hits:
            document = self._searcher.doc(address)
            snippet = snippets.snippet_from_doc(document).fragment() or document["text"][0][:SNIPPET_CHARACTERS]
            hits.append(Hit(document["url"][0], document["title"][0], " ".join(snippet.split())))
        return hits

    def sections(self, page: str) -> dict[str, str]:
        """The text of a page by the URLs of its sections, in order."""
        query = tantivy.Query.term_query(self._index.schema, "page", page)
        addresses = [address for _, address in self._searcher.search(query, self._searcher.num_docs).hits]
        documents = map(self._searcher.doc, sorted(addresses, key=lambda address: address.doc))
        return {document["url"][0]: document["text"][0] for document in documents}

    def random_title(self, random: Random) -> str:
        hits = self._searcher.search(
            tantivy.Query.all_query(), 1, offset=random.randrange(self._searcher.num_docs)
        ).hits
        return self._searcher.doc(hits[0][1])["title"][0]


@dataclass(frozen=True)
class Section:
    anchor: str
    """Empty for the first section of a page."""
    title: str
    text: str


def document_paths(folder: Path) -> list[Path]:
    """List the documents, except those in hidden folders and the copies and indexes that Sphinx generates."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(path for path in found if not _GENERATED.search(path.relative_to(folder).as_posix()))


def _markdown(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if path.suffix.lower() not in HTML:
        return text
    page = BeautifulSoup(text, "lxml")
    main = page.select_one("[role=main], main") or page.body or page
    for clutter in [*main.find_all(["script", "style", "nav"]), *main.find_all("a", class_="headerlink")]:
        clutter.extract()
    converter = MarkdownConverter(
        heading_style="ATX", strip=["a", "img"], escape_underscores=False, wrap=True, wrap_width=None
    )
    return converter.convert_soup(main)


def _parts(markdown: str, title: str) -> Iterator[tuple[str, str]]:
    lines: list[str] = []
    size, fenced = 0, False
    for line in markdown.split("\n"):
        fenced ^= line.lstrip().startswith("```")
        heading = None if fenced else re.match(r"#{1,6} +(.+)", line)
        if heading or (size > SECTION_CHARACTERS and not line.strip() and not fenced):
            yield title, "\n".join(lines).strip()
            lines, size, title = [], 0, heading[1].replace("`", "").strip() if heading else title
        lines.append(line)
        size += len(line)
    yield title, "\n".join(lines).strip()


def read_sections(path: Path) -> list[Section]:
    sections: dict[str, Section] = {}
    for title, text in _parts(_markdown(path), path.stem):
        if text:
            anchor = "-".join(re.findall(r"\w+", title.lower())[:6]) if sections else ""
            anchor = f"{anchor}-{len(sections)}" if anchor in sections else anchor
            sections[anchor] = Section(anchor, title, text)
    return list(sections.values())
