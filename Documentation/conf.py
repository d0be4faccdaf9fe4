# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Sphinx's settings for the manual, which `make doc` builds."""

from pathlib import Path

from docutils import nodes  # type: ignore[import-untyped]
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxRole

CHECKOUT = Path(__file__).resolve().parent.parent

project = "Ferry"
highlight_language = "none"
# Options must keep their two hyphens, also in headings.
smartquotes = False

html_title = "Ferry manual"
html_show_copyright = False
html_theme_options = {"page_width": "72em", "sidebar_width": "17em"}


class SourceRole(SphinxRole):
    """:source:`PATH` shows a path in the checkout, and warns if it is gone."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        if not any(CHECKOUT.glob(self.text)):
            logging.getLogger(__name__).warning(
                "the checkout has no %s",
                self.text,
                location=self.get_location(),
            )
        return [nodes.literal(self.rawtext, self.text)], []


def setup(app: Sphinx) -> None:
    app.add_role("source", SourceRole())
