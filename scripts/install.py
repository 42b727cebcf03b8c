"""Install a requirement into .venv for `make`, with pip's output in a log file.

Usage: python3 scripts/install.py REQUIREMENT, from the repository root. pip does every download, so the user's
pip configuration applies. This file must also run on an older Python, to report that it is too old.
"""

import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

VENV = Path(".venv")
VENV_PYTHON = VENV / "bin" / "python"
LOG_PATH = Path(".install.log")
POLL_INTERVAL_SECONDS = 0.2
LOG_TAIL_LINE_COUNT = 20
CLEAR_LINE = "\r\x1b[K"


def is_supported(python, min_version):
    """Return whether the interpreter at `python` starts and is `min_version` or newer."""
    version_tuple = tuple(map(int, min_version.split(".")))
    check = f"import sys; sys.exit(sys.version_info < {version_tuple})"
    try:
        return subprocess.run([python, "-c", check], capture_output=True).returncode == 0
    except OSError:
        return False


def read_log():
    """Return the text of the log file."""
    return LOG_PATH.read_text("utf-8", "replace")


def describe_progress(log_text):
    """Return the current activity in pip's `log_text`, or an empty string if there is none yet."""
    if installing := re.findall(r"^Installing collected packages: (.*)", log_text, re.MULTILINE):
        return f"unpacking {len(installing[-1].split(','))} packages"
    downloads = re.findall(r"^ *(?:Downloading|Using cached) (?:\S*/)?(\w+)\S* (\(.*\))", log_text, re.MULTILINE)
    return "downloading {} {}".format(*downloads[-1]) if downloads else ""


def run_step(label, command):
    """Run `command` with its output in the log. Print `label`, and live progress if stdout is a terminal."""
    print(label, flush=True)
    start_time, is_terminal = time.monotonic(), sys.stdout.isatty()
    with LOG_PATH.open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while is_terminal and process.poll() is None:
                status = f"  {time.monotonic() - start_time:.0f} s  {describe_progress(read_log())}"
                print(CLEAR_LINE + status[: shutil.get_terminal_size().columns - 1], end="", flush=True)
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            if is_terminal:
                print(CLEAR_LINE, end="", flush=True)
    if process.returncode:
        log_tail = read_log().splitlines()[-LOG_TAIL_LINE_COUNT:]
        sys.exit("\n".join([*log_tail, f"The installation failed. Full log: {LOG_PATH.resolve()}"]))


def install_requirement(requirement):
    """Create or repair the virtual environment if necessary, and install `requirement` in editable mode."""
    start_time = time.monotonic()
    min_version = Path(".python-version").read_text().strip()
    LOG_PATH.write_bytes(b"")
    if not is_supported(VENV_PYTHON, min_version):
        if not is_supported(sys.executable, min_version):
            sys.exit(
                f"Python {min_version} or newer is required, but {sys.executable} is {platform.python_version()}. "
                f"Install it, then add PYTHON=python{min_version} to the make command."
            )
        label = f"{'Recreating' if VENV.exists() else 'Creating'} {VENV} with Python {platform.python_version()}"
        run_step(label, [sys.executable, "-m", "venv", "--clear", VENV])
    elif not VENV_PYTHON.with_name("pip3").exists():
        run_step(f"Adding pip to {VENV}", [VENV_PYTHON, "-m", "ensurepip"])
    # --no-compile: Python compiles a module on its first import, and most of PyTorch's are never imported.
    options = ["--no-compile", "--progress-bar=off", "--constraint=constraints.txt"]
    run_step(
        f"Installing packages; with PyTorch this can take a few minutes (log: {LOG_PATH})",
        [VENV_PYTHON, "-m", "pip", "install", *options, "--editable", requirement],
    )
    print(f"Installed in {time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    try:
        install_requirement(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
