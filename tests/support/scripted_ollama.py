"""An `ollama` program that runs a scripted fake server, so that a test can crash a managed server."""

import os
import sys
import textwrap
from pathlib import Path

_PROGRAM = """\
#!{python} -S
import os, sys, threading
sys.path.append("{support_directory}")
from fake_server import FakeServer, ScriptedResponse

def crash_once(marker_file="crashed"):
    if not os.path.exists(marker_file):
        open(marker_file, "w").close()
        os._exit(3)

server = FakeServer(int(os.environ["OLLAMA_HOST"].partition(":")[2]))
{script}
threading.Event().wait()
"""


def install_scripted_ollama(project, monkeypatch, script, max_slots=1):
    """Make `project` use managed servers that run the Python code `script` and have memory for `max_slots` slots.

    The script can use `server`, and `crash_once(marker_file)`, which exits unless that file exists in the project.
    """
    monkeypatch.setattr("pytest_modeleval.backends.http.retry.RETRY_DELAYS_SECONDS", (0.05, 0.05))
    monkeypatch.setattr("pytest_modeleval.backends.ollama.model.estimate_max_slots", lambda *_: max_slots)
    monkeypatch.setenv("PATH", f"{project.path / 'bin'}:{os.environ['PATH']}")
    project.write("pytest.ini", "[pytest]\nmodeleval_managed = true")
    program = _PROGRAM.format(
        python=sys.executable, support_directory=Path(__file__).parent, script=textwrap.dedent(script)
    )
    project.write("bin/ollama", program).chmod(0o755)
