"""Reads what a report has packed."""

import base64
import gzip
import html
import json
import re


def unpacked(page, name):
    text = re.search(f'id="packed-{name}">([^<]*)', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(text)))


def table_rows(page, css_class):
    """The text of the data cells in each row of the first table with that class."""
    table = re.search(f'<table class="[^"]*{css_class}.*?</table>', page, re.DOTALL)[0]
    rows = [re.findall("<td[^>]*>(.*?)</td>", row, re.DOTALL) for row in table.split("</tr>")]
    return [[_text(cell) for cell in row] for row in rows if row]


def _text(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup)).strip()


def trial_html(page):
    return "".join(trial["html"] for trial in unpacked(page, "trials"))
