"""The `modeleval` command, run in this process."""

from pytest_modeleval.cli.main import main


def run_cli(arguments):
    """Run `modeleval` with the list `arguments`, and return its exit status."""
    return main(arguments)
