"""MkDocs hooks that keep each page readable both in the repository and on the site.

A ``math`` block becomes MathML, which browsers draw without scripts. A line that is only a link to a file that is
no page of the site, such as a table of results or a model card, becomes that file's text.
"""

import re
from pathlib import Path

from latex2mathml.converter import convert


def on_page_markdown(markdown, page, files, **_):
    pages = {Path(file.abs_src_path).resolve() for file in files.documentation_pages()}

    def include(link):
        path = (Path(page.file.abs_src_path).parent / link[1]).resolve()
        if path in pages:
            return link[0]
        text = re.sub(r"\A---\n.*?\n---\n", "", path.read_text("utf-8"), flags=re.DOTALL)
        level = len(re.findall(r"^(#+) ", markdown[: link.start()], re.MULTILINE)[-1])
        return re.sub(r"^(?=#+ )", "#" * level, text, flags=re.MULTILINE)

    def equation(block):
        return f"<div>{convert(block[1].strip(), display='block')}</div>"

    whole = re.sub(r"^\[[^]]+\]\(([^)]+\.md)\)$", include, markdown, flags=re.MULTILINE)
    return re.sub(r"```math\n(.*?)```", equation, whole, flags=re.DOTALL)
