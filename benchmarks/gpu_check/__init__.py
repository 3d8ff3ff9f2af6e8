"""The program behind launch/gpu_check.sh.

The supervising process runs on the machine's own Python, and imports only the standard library and `packaging`.
The modules in `jobs` run as its children, in the scratch environment.
"""


class SetupError(Exception):
    """The check cannot start on this machine; the message says what to do."""
