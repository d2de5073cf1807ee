"""Debian's Chromium, driven by Playwright, with every complaint and request of a page noted."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.jobs import DEADLINE_SECONDS, need

expect.set_options(timeout=1000 * DEADLINE_SECONDS)


@contextmanager
def chromium():
    program = need("chromium", "chromium")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


class Tab:
    def __init__(self, browser):
        self.page = browser.new_page(viewport={"width": 1280, "height": 900}, color_scheme="light")
        self.page.set_default_timeout(1000 * DEADLINE_SECONDS)
        self.errors, self.requests = [], []
        self.page.on("console", lambda message: self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(f"uncaught: {error}"))
        self.page.on("request", lambda request: self.requests.append(request.url))

    def shows(self, selector, text):
        expect(self.page.locator(selector).first).to_contain_text(text, use_inner_text=True)
        expect(self.page.locator(selector).first).to_be_visible()

    def column(self, selector, index=1):
        return self.page.locator(f"{selector} tbody td:nth-child({index})").all_inner_texts()
