import sys

from pytest_modeleval.core.pytest_command import find_portable_pytest_command, find_pytest_command


def test_pytest_command_is_a_path_unless_path_finds_this_environment(monkeypatch, tmp_path):
    scripts, other_scripts = tmp_path / ".venv/bin", tmp_path / "other"
    for directory in (scripts, other_scripts):
        directory.mkdir(parents=True)
        (directory / "pytest").touch(mode=0o755)
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(scripts))
    monkeypatch.setattr("sys.prefix", str(scripts.parent))
    monkeypatch.setenv("PATH", str(scripts))
    assert find_pytest_command(tmp_path) == ["pytest"]
    monkeypatch.setenv("PATH", str(other_scripts))
    assert find_pytest_command(tmp_path) == find_portable_pytest_command(tmp_path) == [".venv/bin/pytest"]
    assert find_pytest_command(other_scripts) == [str(scripts / "pytest")]
    assert find_portable_pytest_command(other_scripts) == ["pytest"]
    (scripts / "pytest").unlink()
    assert find_pytest_command(tmp_path) == [sys.executable, "-m", "pytest"]
