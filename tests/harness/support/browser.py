"""A real, headless Chromium for the report page. It is never downloaded, and resolves no host."""

import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.support.wait import WebDriverWait
from urllib3.exceptions import ReadTimeoutError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
MISSING = None if CHROMIUM and DRIVER else "needs chromium and chromedriver on the PATH"
PATIENCE = 600
"""Seconds for any one step: only a page that is broken, not a busy machine, should run out of them."""
_ARGUMENTS = (
    "--headless=new",
    # Chromium refuses to start as root with its sandbox, and containers have little /dev/shm.
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, page, *, width=1280, height=900, dark=False):
        self.driver.get("about:blank")
        self.errors(), self.requests()
        self.resize(width, height)
        self.theme(dark=dark)
        self.driver.get(Path(page).resolve().as_uri())

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def theme(self, *, dark):
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})

    def value(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def until(self, expression):
        WebDriverWait(self.driver, PATIENCE, 0.2).until(lambda _: self.value(expression), expression)

    def text(self, selector):
        return self.driver.find_element("css selector", selector).text

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def show_all(self):
        """Make the window as tall as the page, and wait for every chart."""
        self.resize(self.value("innerWidth"), self.value("document.documentElement.scrollHeight"))
        self.until("[...document.querySelectorAll('.chart')].every(chart => chart.querySelector('.xtick'))")

    def errors(self):
        """The console's errors and warnings since the last call."""
        entries = self.driver.get_log("browser")
        return [entry["message"] for entry in entries if entry["level"] in ("SEVERE", "WARNING")]

    def requests(self):
        """The addresses asked for since the last call, but for inline data."""
        events = [json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance")]
        urls = [
            each["params"]["request"]["url"]
            for each in events
            if each["method"] == "Network.requestWillBeSent"
        ]
        return [url for url in urls if not url.startswith("data:")]


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for argument in _ARGUMENTS:
        options.add_argument(argument)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    options.timeouts = {"script": 1000 * PATIENCE, "pageLoad": 1000 * PATIENCE}
    driver = _start(options)
    try:
        driver.command_executor.client_config.timeout = 2 * PATIENCE
        yield Browser(driver)
    finally:
        driver.quit()


def _start(options):
    """Selenium and chromedriver have short limits of their own on a start."""
    for _ in range(3):
        with suppress(WebDriverException, ReadTimeoutError):
            return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def screenshot(page, picture, *, width=1280, height=None, dark=False):
    """Save the page as a PNG: all of it, or its top `height` pixels."""
    with chromium() as browser:
        browser.open(page, width=width, dark=dark)
        browser.show_all()
        if height:
            browser.resize(width, height)
        browser.driver.save_screenshot(str(picture))
