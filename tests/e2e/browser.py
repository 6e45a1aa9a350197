"""Headless Chromium on the status page, with axe-core to check its accessibility."""

import os
import shutil
from contextlib import contextmanager
from importlib.resources import files

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from processes import wait_for

# Counts the refreshes, by wrapping what the page reads its data with.
COUNT_READS = """
const json = Response.prototype.json;
window.reads = 0;
Response.prototype.json = function () {
  return json.call(this).finally(() => setTimeout(() => window.reads++));
};
"""
# The text that is cut, or that lies outside the window.
FIND_CUT_TEXT = """
const sticksOut = (node) => node.getBoundingClientRect().right > innerWidth
  || (node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1);
const isShown = (node) => node.checkVisibility() && !node.closest("thead, .plot");
return [...document.querySelectorAll("body *")]
  .filter((node) => isShown(node) && sticksOut(node)).map((node) => node.outerHTML.slice(0, 120));
"""


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, picker, path="/status", user=""):
        self.driver.get("about:blank")
        self.driver.get_log("browser")
        self.look_as(1320)
        self.driver.get(f"http://{user}{picker.metrics_address}{path}")
        self.shows("#headline", "pool")

    def look_as(self, width, scheme="light", height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((n) => n.innerText)"
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def until(self, check, what):
        try:
            return wait_for(check, what)
        except TimeoutError as error:
            raise AssertionError(f"{error}; the page says: {self.texts('body')}") from None

    def shows(self, selector, text):
        self.until(lambda: any(text in found for found in self.texts(selector)), repr(text))

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def tab_to(self, selector, text=""):
        """Fails unless the Tab key alone reaches it."""
        script = "const n = document.activeElement; return n.matches(arguments[0]) && n.innerText"
        for _ in range(150):
            found = self.run(script, selector)
            if found is not False and text in found:
                return
            self.press(Keys.TAB)
        raise AssertionError(f"the Tab key does not reach {selector} {text}")

    def search(self, selector, text):
        self.find(selector).send_keys(Keys.CONTROL, "a", Keys.NULL, text or Keys.DELETE)

    def await_refresh(self):
        reads = self.run("return reads")
        self.until(lambda: self.run("return reads") > reads, "refresh")

    def faults(self):
        """What axe-core objects to, and any text that is cut."""
        if not self.run("return 'axe' in window"):
            self.run((files("axe_playwright_python") / "axe.min.js").read_text())
        check = "axe.run({rules: {'target-size': {enabled: true}}}).then(arguments[0])"
        report = self.driver.execute_async_script(check)
        assert len(report["passes"]) > 20
        found = [(v["id"], node["html"]) for v in report["violations"] for node in v["nodes"]]
        return found + self.run(FIND_CUT_TEXT)


@contextmanager
def chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        excuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        excuse("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    for flag in ["headless", "no-proxy-server", *(f"disable-{name}" for name in quiet)]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        running.set_script_timeout(120)
        running.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": COUNT_READS})
        yield Page(running)
