"""nbval compares the text of each output.

The HTML and the explorer's payload hold timings and ids, and
stderr holds torch's own logs, which depend on the machine.
"""

UNCOMPARED = ("stderr", "text/html", "application/vnd.compile-explorer.v1+json")


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += UNCOMPARED
