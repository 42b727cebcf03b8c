"""What the plugin imports, prints and writes in runs that need little or none of it."""

import pytest
from project import DISABLED_PLUGIN_ARGUMENTS


@pytest.mark.parametrize("uses_worker", [False, True])
def test_unrelated_project_keeps_its_fixtures_and_is_unaffected(pytester, tmp_path, uses_worker):
    pytester.makepyfile(
        """
        import sys
        import pytest

        def pytest_generate_tests(metafunc):
            if "model" in metafunc.fixturenames:
                metafunc.parametrize("model", ["linear"])

        @pytest.fixture
        def result():
            return 4

        @pytest.mark.parametrize("cell", [2])
        def test_unrelated(result, cell, model):
            assert (result, cell, model) == (4, 2, "linear")
            modules = {name.partition(".")[2] for name in sys.modules if name.startswith("pytest_modeleval.")}
            assert modules == {
                "config", "config.options", "plugin", "plugin.fixtures", "plugin.hookspecs", "plugin.options"
            }
            assert "pydantic" not in sys.modules
        """
    )
    arguments = ["-q", *DISABLED_PLUGIN_ARGUMENTS]
    outcome = pytester.runpytest(*arguments, "-n", "1") if uses_worker else pytester.runpytest_subprocess(*arguments)
    outcome.assert_outcomes(passed=1)
    assert "modeleval" not in f"{outcome.stdout}{outcome.stderr}"
    assert not (pytester.path / "results").exists()
    assert not (tmp_path / "cache").exists()


def test_cell_without_an_embedder_imports_no_slow_library(project):
    project.write_calibration("a")
    project.write(
        "bench/test_models.py",
        """
        import sys

        def test_imports(result):
            slow_libraries = {"torch", "sentence_transformers", "numpy", "scipy", "jieba", "gguf", "rattler"}
            assert not slow_libraries & set(sys.modules)
        """,
    )
    project.run_in_subprocess().outcome.assert_outcomes(passed=1)
