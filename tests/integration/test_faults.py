"""A slice of benchmarks/faults.py."""

import re
import sys

import launching


def test_a_sample_of_the_campaign_loses_nothing():
    script = launching.CHECKOUT / "benchmarks" / "faults.py"
    result = launching.run([sys.executable, script, "--sample=14", "--state-faults=3", "--workers=2"])
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) faults struck, \d+ missed, and 0 failed", result.stdout)[1]) >= 16
    for fault in ("state write +I/O error", "state read +kill", "worker, update +exception"):
        assert re.search(f"{fault} +0 on one rank +1 on two", result.stdout)
