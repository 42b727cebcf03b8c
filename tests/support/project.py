"""A user's project in a temporary directory, and the output of its runs."""

import csv
import json
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
MEMPALACE = SHARED / "data" / "mempalace"
# Other plugins of this environment, which only slow each run down.
DISABLED_PLUGIN_ARGUMENTS = (
    "-p",
    "no:hypothesispytest",
    "-p",
    "no:anyio",
    "-p",
    "no:randomly",
    "-p",
    "no:cacheprovider",
)


class Project:
    """A project with the standard test file and one candidate, tiny:1b."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.write("pytest.ini", "[pytest]\n")
        self.write("bench/test_models.py", (ROOT / "bench" / "test_models.py").read_text())
        self.write_candidates("- tag: tiny:1b")

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def write_candidates(self, entries):
        self.write("candidates.yaml", "candidates:\n" + textwrap.dedent(entries).lstrip("\n"))

    def write_dataset(self, name, rows):
        return self.write(f"datasets/{name}", "".join(json.dumps(row) + "\n" for row in rows))

    def write_calibration(self, *texts, language=None):
        """Write a calibration sample for each of `texts`, with that text as its id and `yes` as its label."""
        rows = [{"id": text, "text": text, "classes": ["yes", "no"], "label": "yes"} for text in texts]
        self.write_dataset(f"calibration/dataset{f'.{language}' if language else ''}.jsonl", rows)

    def write_task(self, definition, rows, name="own"):
        """Write the task.yaml `definition` and its dataset. `rows` is a list of rows or the text of a CSV."""
        self.write(f"datasets/{name}/task.yaml", definition)
        if isinstance(rows, str):
            return self.write(f"datasets/{name}/dataset.csv", rows)
        return self.write_dataset(f"{name}/dataset.jsonl", rows)

    def run(self, *args):
        return Run(self, self.pytester.runpytest_inprocess("bench", *DISABLED_PLUGIN_ARGUMENTS, *args))

    def run_in_subprocess(self, *args):
        """Run pytest with `args` in a new process."""
        return Run(self, self.pytester.runpytest_subprocess("bench", *DISABLED_PLUGIN_ARGUMENTS, *args, timeout=600))

    def run_gate(self, *args):
        return self.run("--modeleval-baseline=baseline", *args)

    def record_baseline(self, *args):
        run = self.run_gate("--modeleval-update-baseline", *args)
        assert run.status == 0, run.output
        return run

    def read_baseline(self):
        """Return the text of each baseline file, by file name."""
        files = filter(Path.is_file, sorted((self.path / "baseline").rglob("*")))
        return {path.name: path.read_text() for path in files}

    def collect_ids(self, *args):
        lines = self.run("--collect-only", "-q", *args).output.splitlines()
        return [line.partition("::")[2] for line in lines if "::" in line]


class Run:
    """The output of one pytest run, and the newest run directory."""

    def __init__(self, project, outcome=None):
        self.outcome = outcome
        self.output = outcome and f"{outcome.stdout}\n{outcome.stderr}"
        self.status = outcome and outcome.ret
        self.directory = max(project.path.glob("results/2*"), key=lambda path: path.stat().st_mtime_ns, default=None)

    @property
    def rows(self):
        return read_csv(self.directory / "results.csv")

    @property
    def row(self):
        (row,) = self.rows
        return row

    @property
    def extras(self):
        return json.loads(self.row["extras_json"])

    @property
    def samples(self):
        return [json.loads(line) for line in (self.directory / "samples.jsonl").read_text().splitlines()]

    @property
    def summary(self):
        return (self.directory / "summary.md").read_text()

    @property
    def page(self):
        return (self.directory / "report.html").read_text()

    def find_command(self, containing):
        """Return the arguments of the first printed pytest command that has the substring `containing`."""
        lines = (line.strip() for line in self.output.splitlines())
        return shlex.split(next(line for line in lines if line.startswith("pytest ") and containing in line))[1:]

    @property
    def all_output(self):
        """All that the run printed or wrote."""
        return self.output + "".join(path.read_text() for path in (self.directory.iterdir() if self.directory else ()))

    def get_sample_values(self, name):
        return [sample[name] for sample in self.samples]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
