"""The page, in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="Needs Chromium.")]


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # As root, it would not start.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


def test_the_page_asks_for_the_key_and_shows_the_answers_side_by_side(browser, serving, folders, tiny, says):
    def find(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [element.text for element in find(selector)]

    def wait_until(holds):
        WebDriverWait(browser, 120, 0.05).until(lambda _: holds())

    with serving(folders["sorter"], folders["poet"], api_key="sesame") as running:
        browser.set_window_size(1200, 800)
        browser.get(running.url)
        [key], [prompt] = find("#key"), find("#prompt")
        wait_until(key.is_displayed)
        key.send_keys("wrong", Keys.ENTER)
        wait_until(lambda: texts("#problem") == ["That is not the key."])
        key.clear()
        key.send_keys("sesame", Keys.ENTER)
        wait_until(prompt.is_displayed)
        assert texts("section h2") == ["sorter", "poet", Path(tiny).name]

        says(markup := "<img src=x onerror=alert(1)> <b>Zoë</b>", "poet")
        prompt.send_keys("11 fox fox", Keys.ENTER)
        wait_until(lambda: all(note.endswith(" s") for note in texts(".note")))
        label, *others = texts(".content")
        assert label in ("fox", "dog") and others == [markup] * 2
        assert ["confidence" in note for note in texts(".note")] == [True, False, False]
        assert not find("main img, main b")
        assert len({section.rect["y"] for section in find("section")}) == 1

        narrow = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", narrow)
        assert len({section.rect["x"] for section in find("section")}) == 1
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 340
        assert [line for line in browser.get_log("browser") if "401" not in line["message"]] == []

        browser.execute_script("arguments[0].value = 'fox '.repeat(200)", prompt)
        find("#ask button")[0].click()
        wait_until(lambda: all("maximum context length" in error for error in texts("section .error")))

        # The policy lets no other script run.
        browser.execute_script(
            "document.body.appendChild(document.createElement('script')).text = 'document.title = 1'"
        )
        assert browser.title == "lorakit"
