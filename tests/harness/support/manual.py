"""Reads the examples out of the manual's pages."""

import re

from support.data import CHECKOUT

DOCS = CHECKOUT / "docs"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def saved_files(page):
    """The name and text of each file that the page has its reader save."""
    return re.findall(r"\sas\s+`([\w.]+\.yaml)`.*?```yaml\n(.*?)```", page.read_text(), re.DOTALL)
