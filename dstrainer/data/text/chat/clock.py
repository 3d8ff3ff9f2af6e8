"""A fixed date for chat templates.

Some templates print today's date, but the tokens must be the same on the day that a run resumes. transformers passes no
functions to a template, so a macro shadows its clock.
"""

import datetime


def _fixed_clock_macro() -> str:
    date = datetime.date(2025, 1, 1)
    codes = [*"YymdbBaAHMSIpF", "-d"]
    filters = "".join(f" | replace('%{code}', '{date:%{code}}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


# Jinja source to put before a template's own.
FIXED_CLOCK = _fixed_clock_macro()
