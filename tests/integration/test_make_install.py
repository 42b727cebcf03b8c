"""The install script that `make` runs."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from project import ROOT


@pytest.fixture
def checkout(tmp_path):
    """Return a directory with the files that `make install` reads. Its `pip` module records its arguments."""
    if not shutil.which("make"):
        pytest.skip("make is not installed")
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pip.py").write_text(
        "import os, sys\n"
        "with open('pip_calls', 'a') as file: print(sys.argv[-1], file=file)\n"
        "for index in range(500): print('Collecting package', index)\n"
        "sys.exit(os.environ.get('FAKE_PIP_ERROR'))\n"
    )
    # ensurepip takes seconds, so `python -m venv` finds this module first.
    (tmp_path / "venv.py").write_text(
        "import sys\ndel sys.path[0]\nimport venv\nvenv.main([*sys.argv[1:], '--without-pip'])\n"
        "open('.venv/bin/pip3', 'w').close()\n"
    )
    return tmp_path


def run_make(directory, *targets, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}  # without the MAKEFLAGS of `make test`
    command = ["make", f"PYTHON={sys.executable}", *targets]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_install_is_quiet_runs_pip_once_and_recreates_an_outdated_venv(checkout):
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/python").symlink_to(shutil.which("false"))  # fails the version check
    (checkout / ".venv/stale").touch()
    process = run_make(checkout, ".venv/.dev", "install")
    assert (process.returncode, process.stderr) == (0, "")
    assert [line.split()[0] for line in process.stdout.splitlines()[:3]] == ["Recreating", "Installing", "Installed"]
    assert "Collecting" not in process.stdout
    assert (checkout / "pip_calls").read_text() == ".[dev]\n"
    assert not (checkout / ".venv/stale").exists()


def test_failed_install_prints_the_error_and_the_log_path(checkout):
    process = run_make(checkout, "install", FAKE_PIP_ERROR="ERROR: no matching distribution", PYTHONUNBUFFERED="1")
    assert process.returncode != 0
    assert "ERROR: no matching distribution" in process.stderr
    assert f"Full log: {checkout / '.install.log'}" in process.stderr
    assert not (checkout / ".venv/.installed").exists()


def test_outdated_python_is_rejected_before_the_venv_is_changed(checkout):
    venv.create(checkout / ".venv", symlinks=True)
    (checkout / ".python-version").write_text("3.99\n")
    process = run_make(checkout, "install")
    message, _make_error = process.stderr.splitlines()
    assert message.startswith("Python 3.99 or newer is required")
    assert (process.stdout, (checkout / ".venv/pyvenv.cfg").exists()) == ("", True)
