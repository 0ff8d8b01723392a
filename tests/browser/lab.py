"""Drive a real JupyterLab in Chromium. The browser tests, the widget benchmark and the docs' gallery share this."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("BROWSER_PATH") or shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
}
PANEL = "jupyterapp.shell.currentWidget"
TIMED_KEY = """([handle, plot, key]) => new Promise((resolve, reject) => {
    setTimeout(() => reject(new Error("the plot was not painted again")), 30000);
    const startTime = performance.now();
    const onPaint = () => setTimeout(() => resolve(performance.now() - startTime));
    plot.once("plotly_afterplot", () => requestAnimationFrame(onPaint));
    handle.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
})"""


class Notebook:
    def __init__(self, page):
        self.page = page
        self.external_requests, self.page_errors = [], []
        page.set_default_timeout(60_000)
        page.on("pageerror", self._record_error)
        page.on("request", self._record_request)

    def _record_error(self, error):
        # anywidget reports a 2 s initialisation timeout on a busy page. The figures do not depend on it.
        if "[anywidget] Failed to initialize model" not in str(error):
            self.page_errors.append(str(error))

    def _record_request(self, request):
        if not request.url.startswith(("http://127.0.0.1", "blob:", "data:")):
            self.external_requests.append(request.url)

    def wait_for_kernel(self):
        self.page.wait_for_function(f"window.jupyterapp && {PANEL}?.sessionContext?.kernelDisplayStatus === 'idle'")

    def run_all(self, wait=True):
        command = "jupyterapp.commands.execute('notebook:run-all-cells')"
        self.page.evaluate(command if wait else f"void {command}")
        errors = self.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
        assert not [error for error in errors if "Traceback" in error], errors

    def evaluate_python(self, expression):
        """Evaluate a JSON-serialisable expression in the notebook's kernel."""
        reply = self.page.evaluate(
            f"""async (source) => (await {PANEL}.sessionContext.session.kernel.requestExecute(
                {{code: "", user_expressions: {{value: source}}}}).done).content.user_expressions.value""",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def get_cell(self, source):
        return self.page.locator(".jp-CodeCell").filter(has_text=source).first.locator(".jp-Cell-outputArea")

    def find_plot(self, cell, title):
        """Wait for a plot in ``cell`` whose title contains ``title``, and return its locator."""
        locator = cell.locator(".js-plotly-plot").filter(has=self.page.locator(".gtitle", has_text=title)).first
        locator.wait_for()
        return locator

    def get_slider_handle(self, cell, label):
        sliders = cell.locator(".widget-slider").filter(has=self.page.get_by_text(label, exact=True))
        return sliders.locator(".noUi-handle").first

    def move_slider(self, cell, label, title, key="ArrowRight"):
        """Move a slider one step. Returns the milliseconds until that plot has been painted again."""
        handles = [self.get_slider_handle(cell, label).element_handle(), self.find_plot(cell, title).element_handle()]
        return self.page.evaluate(TIMED_KEY, [*handles, key])

    def select_option(self, cell, label, option):
        cell.locator(".widget-dropdown").filter(has=self.page.get_by_text(label, exact=True)).locator(
            "select"
        ).select_option(label=option)

    def set_theme(self, name):
        self.page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {name}'}})")
        self.page.wait_for_function(f"document.body.dataset.jpThemeName === 'JupyterLab {name}'")
        self.page.wait_for_timeout(2500)


class Lab:
    def __init__(self, directory, base_url, token, browser):
        self.directory, self._base_url, self._token, self._browser = directory, base_url, token, browser

    def open_notebook(self, name, cells=None):
        """Open one of the course's notebooks, or a new one with these cells."""
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            nbformat.write(
                nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel),
                self.directory / name,
            )
        notebook = Notebook(self._browser.new_page(viewport={"width": 1250, "height": 1300}))
        notebook.page.goto(f"{self._base_url}/lab/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self._token}")
        notebook.wait_for_kernel()
        notebook.page.evaluate("jupyterapp.shell.collapseLeft()")
        return notebook


@contextmanager
def start_jupyterlab(directory, **environment):
    """Run ``gait-workbench lab`` with all of its settings inside ``directory``."""
    for plugin, values in SETTINGS.items():
        file = directory / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    jupyter_paths = {f"JUPYTER_{name}_DIR": str(directory / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    jupyter_paths |= {f"JUPYTERLAB_{name}_DIR": str(directory / name.lower()) for name in ("SETTINGS", "WORKSPACES")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    token, base_url = secrets.token_hex(12), f"http://127.0.0.1:{port}"
    options = [
        "--no-browser",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
    ]
    command = [sys.executable, "-m", "workbench", "lab", "--folder", directory / "notebooks", *options]
    with (directory / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | jupyter_paths | environment, stdout=log, stderr=log)
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(600):
            with suppress(OSError), opener.open(f"{base_url}/api"):
                break
            time.sleep(0.1)
        with sync_playwright() as playwright:
            yield Lab(
                directory / "notebooks",
                base_url,
                token,
                playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS),
            )
    finally:
        server.terminate()
        server.wait(60)
