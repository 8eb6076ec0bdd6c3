"""nbval compares the text of each output. The HTML and the explorer's payload hold timings and ids."""

UNCOMPARED = ("text/html", "application/vnd.compile-explorer.v1+json")


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += UNCOMPARED
