"""The command that starts this environment's pytest, for printed commands that work when pasted."""

import shutil
import sys
import sysconfig
from pathlib import Path


def find_pytest_command(directory: Path) -> list[str]:
    """Return the arguments that start pytest in a shell whose working directory is `directory`."""
    script = shutil.which("pytest", path=sysconfig.get_path("scripts"))
    on_path = shutil.which("pytest")
    # Outside a virtual environment, PATH may hold a wrapper of the same pytest, such as a pyenv shim.
    if on_path and (sys.prefix == sys.base_prefix or (script and Path(script).samefile(on_path))):
        return ["pytest"]
    if not script:
        return [sys.executable, "-m", "pytest"]
    path = Path(script)
    if path.is_relative_to(directory) and path.parent != directory:
        path = path.relative_to(directory)
    return [path.as_posix()]


def find_portable_pytest_command(directory: Path) -> list[str]:
    """Like `find_pytest_command`, but never an absolute path: reports store the command, and other hosts run it."""
    command = find_pytest_command(directory)
    return ["pytest"] if Path(command[0]).is_absolute() else command
