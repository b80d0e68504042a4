"""Reads what a report has packed."""

import base64
import gzip
import json
import re


def unpacked(page, name):
    text = re.search(f'id="packed-{name}">([^<]*)', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(text)))


def trial_html(page):
    return "".join(trial["html"] for trial in unpacked(page, "trials"))
