import fcntl
import itertools
import json
import os
import select
import shutil
import signal

import pytest


@pytest.fixture
def render(assay, save, tmp_path):
    """Renders the reports, and returns the path of the result."""

    def render(form, *reports, **options):
        out = tmp_path / f"rendered.{form}"
        named = [word for name, value in options.items() for word in (f"--{name}", save(value))]
        assert (
            assay("render", *map(save, reports), *named, "--format", form, "--out", out).code == 0
        )
        return out

    return render


class Browser:
    """One tab of headless Chromium, driven over the DevTools protocol on a pair of pipes."""

    def __init__(self, program, folder):
        (commands, self.commands), (self.replies, replies) = os.pipe(), os.pipe()
        # Chromium wants them as 3 and 4, so they must not be those to begin with.
        theirs = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in (commands, replies)]
        options = [
            "--headless",
            "--remote-debugging-pipe",
            f"--user-data-dir={folder}",
            "--no-sandbox",  # It cannot start as root with one, and opens only our own pages.
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        actions = [(os.POSIX_SPAWN_DUP2, end, 3 + index) for index, end in enumerate(theirs)]
        self.pid = os.posix_spawn(
            program, [program, *options], os.environ, file_actions=actions, setpgroup=0
        )
        for end in (commands, replies, *theirs):
            os.close(end)
        self.unread, self.events, self.session, self.numbers = b"", [], {}, itertools.count(1)

    def attach(self):
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self.commands)
        os.close(self.replies)

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.replies], [], [], 120)[0], "Chromium does not answer"
            block = os.read(self.replies, 1 << 20)
            assert block, "Chromium exited"
            self.unread += block
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **parameters):
        request = {"id": next(self.numbers), "method": method, "params": parameters} | self.session
        os.write(self.commands, json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1280, scheme="light", scripts=True):
        """Loads the page, which must raise no error and ask for nothing but itself."""
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        media = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=media)
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        self.events.clear()
        load = self.call("Page.navigate", url=path.as_uri())["loaderId"]
        while load not in [
            event["frame"]["loaderId"] for event in self.seen("Page.frameNavigated")
        ]:
            self.receive()
        while self.value("document.readyState") != "complete":
            pass
        assert self.seen("Runtime.exceptionThrown") + self.seen("Log.entryAdded") == []
        requests = self.seen("Network.requestWillBeSent")
        assert [request["request"]["url"] for request in requests] == [path.as_uri()]

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})"
        )

    def type(self, selector, text):
        self.each(selector, "(e.focus(), e.select())")
        self.call("Input.insertText", text=text)

    def press_enter(self, selector):
        self.each(selector, "e.focus()")
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def choose(self, selector, label):
        index = f"[...e.options].findIndex(option => option.text === {json.dumps(label)})"
        self.each(selector, f"(e.selectedIndex = {index}, e.dispatchEvent(new Event('input')))")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("chromium is not installed")
    browser = Browser(program, tmp_path_factory.mktemp("chromium"))
    try:
        browser.attach()
        yield browser
    finally:
        browser.close()
