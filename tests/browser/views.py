"""Steps through the explorer. `scope` is a page, or the cell that holds one explorer."""

from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import PATIENCE_MS

TABS = ("Explore", "Findings", "Fusions", "Kernels", "Memory", "Recompiles", "Guards", "Breaks", "Tables")

expect.set_options(timeout=PATIENCE_MS / 6)


def open_tab(scope, name):
    """Open a tab, wait for all of it, and see that it shows no error."""
    scope.locator(f"[data-tab={name}]").click()
    settle(scope)
    expect(scope.locator(".cx-body")).to_have_attribute("data-view", name)
    assert scope.locator(".cx-problem").all_inner_texts() == []


def settle(scope):
    expect(scope.locator(".cx [aria-busy=true]")).to_have_count(0, timeout=PATIENCE_MS)


def downloaded(page, button, scope=None):
    with page.expect_download() as download:
        (scope or page).get_by_role("button", name=button).click()
    return Path(download.value.path()).read_text(encoding="utf-8")
