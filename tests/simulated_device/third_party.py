"""Hazards in other projects' code, which are counted apart from ours."""

import re

# Patterns for the text of a hazard.
KNOWN_HAZARDS = []


def is_known_hazard(text):
    return any(re.match(pattern, text) for pattern in KNOWN_HAZARDS)
