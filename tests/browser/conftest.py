import pytest

import explorer
from tests.browser.lab import Tab, chromium, find_chromium, jupyterlab


@pytest.fixture(scope="session")
def browser():
    if find_chromium() is None:
        pytest.skip("needs chromium on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    with jupyterlab(browser, tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def offline(browser, tmp_path):
    """Opens a report's HTML file, and afterwards checks that it logged no error and made no request."""
    path = tmp_path / "report.html"
    tab = Tab(browser, origin=path.as_uri())

    def open_page(report):
        explorer.save_html(report, path)
        tab.page.goto(path.as_uri())
        tab.page.wait_for_selector(".cx-body > *")
        return tab.page

    yield open_page
    tab.close()
    assert tab.errors == []
    assert tab.foreign_requests == []
