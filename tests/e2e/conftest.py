import pytest


@pytest.fixture(scope="module")
def browser():
    from support.browser import chromium  # Only the page's tests need Playwright.

    with chromium() as launched:
        yield launched


@pytest.fixture
def tab(browser):
    from support.browser import Tab

    yield (opened := Tab(browser))
    opened.page.close()
    assert [error for error in opened.errors if error.startswith("uncaught")] == []
