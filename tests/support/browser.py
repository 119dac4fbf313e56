"""A real, headless Chromium, driven over its DevTools pipe."""

import itertools
import json
import os
import signal
import subprocess

from tests.support.daemon import wait_until
from tests.support.requirements import require_program

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe"
)


class Browser:
    """One tab. `errors` collects its exceptions and logged errors, and `requests` every URL that it requested."""

    def __init__(self, profile_directory):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile_directory}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium reads commands from file descriptor 3 and writes responses to 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", require_program("chromium"), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._command_ids, self._buffer, self._session = itertools.count(1), b"", {}
        self.errors, self.requests = [], []
        tab = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Runtime", "Log", "Network"):
            self.send_command(f"{domain}.enable")
        self.resize_viewport(1360, 900)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def send_command(self, method, **parameters):
        """Send the DevTools command `method` and return its result, recording the events that precede it."""
        command_id = next(self._command_ids)
        command = {"id": command_id, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive_message()).get("id") != command_id:
            self._record_event(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def _receive_message(self):
        while b"\0" not in self._buffer:
            chunk = self._process.stdout.read1(1 << 20)
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)

    def _record_event(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])
        elif event == "Runtime.exceptionThrown" or (event == "Log.entryAdded" and details["entry"]["level"] == "error"):
            self.errors.append(details)

    def open_url(self, url):
        for address in ("about:blank", url):  # Changing only the URL fragment would not reload the page.
            self.send_command("Page.navigate", url=address)

    def resize_viewport(self, width, height, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **metrics)

    def evaluate_script(self, script):
        response = self.send_command("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_texts(self, selector):
        """Return the text of every visible element that matches `selector`."""
        return self.evaluate_script(
            f"[...document.querySelectorAll({json.dumps(selector)})]"
            ".filter(node => node.checkVisibility()).map(node => node.innerText)"
        )

    def wait_for_texts(self, selector, condition=bool):
        """Wait until `get_texts(selector)` is non-empty and satisfies `condition`, and return it."""
        return wait_until(
            lambda: (texts := self.get_texts(selector)) and condition(texts) and texts,
            explain=lambda: f"{selector}: {self.get_texts(selector)}\n{self.errors}",
        )

    def click_element(self, selector):
        self.wait_for_texts(selector)
        self.evaluate_script(f"document.querySelector({json.dumps(selector)}).click()")

    def send_mouse_events(self, selector, *events):
        """Dispatch real `mousePressed` or `mouseReleased` `events` at the centre of the element `selector`."""
        self.wait_for_texts(selector)
        box = self.evaluate_script(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")
        coordinates = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for event in events:
            self.send_command("Input.dispatchMouseEvent", type=event, button="left", clickCount=1, **coordinates)

    def press_escape(self):
        self.send_command("Input.dispatchKeyEvent", type="keyDown", key="Escape", windowsVirtualKeyCode=27)

    def wait_for_rows(self, table, condition=bool):
        """Wait until the table in the element `table` has rows that satisfy `condition`, and return them as dicts."""
        script = (
            f"[...document.querySelectorAll({json.dumps(f'{table} tbody tr')})].map(row => "
            "Object.fromEntries([...row.cells].filter(cell => cell.checkVisibility())"
            ".map(cell => [cell.dataset.key, cell.innerText.trim()])))"
        )
        return wait_until(
            lambda: (rows := self.evaluate_script(script)) and condition(rows) and rows,
            explain=lambda: f"{table}: {self.evaluate_script(script)}\n{self.errors}",
        )

    def find_overflowing_elements(self):
        """Return the ids of the containers that overflow horizontally."""
        return self.evaluate_script(
            "[...document.querySelectorAll('html, dialog, .panel')]"
            ".filter(node => node.scrollWidth > node.clientWidth).map(node => node.id)"
        )

    def is_in_view(self, selector):
        """Return whether the top of the element `selector` is in the viewport and not covered."""
        return self.evaluate_script(
            f"(node => {{ const box = node.getBoundingClientRect(); return node.contains("
            "document.elementFromPoint(box.x + box.width / 2, box.y + 8)); })"
            f"(document.querySelector({json.dumps(selector)}))"
        )

    def type_text(self, selector, text):
        self.evaluate_script(f"document.querySelector({json.dumps(selector)}).focus()")
        self.send_command("Input.insertText", text=text)
