"""Drives a real Chromium through its DevTools protocol, on loopback. It can resolve no host."""

import base64
import itertools
import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

CHROMIUM = shutil.which("chromium")
_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--disable-breakpad", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-port=0"),
)


class Page:
    def __init__(self, socket):
        self._socket = socket
        self._numbers = itertools.count(1)
        self._session = {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params, **self._session}))
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        message = json.loads(self._socket.recv(timeout=120))
        if "method" in message:
            self.events.append(message)
        return message

    def open(self, path, width=1280, height=900):
        self.events.clear()
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Page.navigate", url=Path(path).absolute().as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.wait_for("document.querySelector('.main-svg')")

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def run(self, script):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not self.run(f"Boolean({condition})"):
            assert time.monotonic() < deadline and not self.problems, (condition, self.problems)
            time.sleep(0.05)

    def text(self, selector):
        return self.run(f"document.querySelector({selector!r}).innerText")

    @property
    def problems(self):
        """Errors, whatever the content security policy has blocked, and any request for something outside the page."""
        urls = [event["request"]["url"] for event in self.seen("Network.requestWillBeSent")]
        logged = [event["entry"] for event in self.seen("Log.entryAdded") if event["entry"]["level"] == "error"]
        return [*self.seen("Runtime.exceptionThrown"), *logged, *(url for url in urls[1:] if url[:5] != "data:")]

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def chromium(profile):
    command = [CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            address = Path(profile, "DevToolsActivePort")
            while not (address.exists() and len(lines := address.read_text().split()) == 2):
                assert process.poll() is None, "Chromium did not start"
                time.sleep(0.05)
            with connect(f"ws://127.0.0.1:{lines[0]}{lines[1]}", max_size=None, proxy=None) as socket:
                yield Page(socket)
        finally:
            process.terminate()
