"""`modeleval init`: write a starter project without overwriting any file."""

import os
from collections.abc import Iterator
from pathlib import Path

_TEMPLATE_DIRECTORY = Path(__file__).parent / "starter"
# If one of these exists, a new pytest.ini would compete with it.
_PYTEST_CONFIG_FILES = ("pytest.toml", ".pytest.toml", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_PYTEST_INI = b"# Marks the directory that holds candidates.yaml and datasets/.\n[pytest]\naddopts = --no-header\n"


def write_project(directory: Path) -> Iterator[str]:
    """Write the starter files into `directory`, and yield a status line for each file."""
    dataset_files = [path.relative_to(_TEMPLATE_DIRECTORY) for path in sorted(_TEMPLATE_DIRECTORY.glob("datasets/*/*"))]
    # The template's .txt suffix prevents pytest from collecting it in an installed package.
    contents = {Path("bench", "test_models.py"): (_TEMPLATE_DIRECTORY / "bench" / "test_models.py.txt").read_bytes()}
    contents |= {name: (_TEMPLATE_DIRECTORY / name).read_bytes() for name in [Path("candidates.yaml"), *dataset_files]}
    if not any((directory / name).exists() for name in _PYTEST_CONFIG_FILES):
        contents[Path("pytest.ini")] = _PYTEST_INI
    # Adding a file to an existing task directory would change the user's task.
    skipped_files = [name for name in dataset_files if (directory / name.parent).exists()]
    for name, content in contents.items():
        path = directory / name
        if os.path.lexists(path):
            yield f"exists   {path}"
        elif name not in skipped_files:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
            yield f"created  {path}"
