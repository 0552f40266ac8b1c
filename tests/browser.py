"""Drive a headless Chromium through chromedriver's WebDriver protocol, with the network switched off."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx

from tests.support import unavailable

QUIET = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]


class Browser:
    def __init__(self, client):
        self._client = client

    def _post(self, path, **body):
        answer = self._client.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()["value"]

    def _devtools(self, command, **parameters):
        return self._post("goog/cdp/execute", cmd=command, params=parameters)

    def open(self, page, width, height):
        """Load a file. Below 500 pixels, the browser acts as a phone's does."""
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        self._devtools("Emulation.setDeviceMetricsOverride", **screen)
        network = {"offline": True, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self._devtools("Network.emulateNetworkConditions", **network)
        self._post("url", url="about:blank")
        self.requests()
        self._post("url", url=page.as_uri())

    def requests(self):
        """Return the URLs that were asked for since the last call, also those that were blocked."""
        events = [json.loads(entry["message"])["message"] for entry in self._post("se/log", type="performance")]
        return [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]

    def evaluate(self, expression, *arguments):
        return self._post("execute/sync", script=f"return {expression}", args=arguments)

    def click(self, xpath):
        (element,) = self._post("element", using="xpath", value=xpath).values()
        self._post(f"element/{element}/click")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._devtools("Page.captureScreenshot")["data"]))


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not (program and shutil.which("chromedriver")):
        unavailable("this needs Chromium and chromedriver on PATH: in Debian, `apt install chromium chromium-driver`")
    options = {"binary": program, "args": [*QUIET, "--no-sandbox"] if os.geteuid() == 0 else QUIET}
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"performance": "ALL"}}
    with subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
                started = client.post("session", json={"capabilities": {"alwaysMatch": wanted}})
                assert started.is_success, started.text
                session = client.base_url.join(f"session/{started.json()['value']['sessionId']}")
                client.base_url = session
                try:
                    yield Browser(client)
                finally:
                    client.delete(session)
        finally:
            driver.terminate()
