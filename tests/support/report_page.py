"""Run `modeleval report`, and parse its output."""

from html.parser import HTMLParser

import pytest
from command_line import run_cli


class Page(HTMLParser):
    """The summary in the page `html`: its text, tags, ids, links, and the tables under each heading."""

    def __init__(self, html):
        super().__init__()
        self.tables, self.tags, self.ids, self.links, self.text = {}, [], set(), [], ""
        self._heading = self._tag = None
        self.feed(html[html.index('<section id="modeleval">') : html.index("</section>")])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.ids.update(value for name, value in attributes if name == "id")
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag not in ("a", "span"):
            self._tag = tag
        if tag == "table":
            self._rows = []
            self.tables.setdefault(self._heading, []).append(self._rows)
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        if tag not in ("a", "span"):
            self._tag = None

    def handle_data(self, data):
        self.text += data + " "
        if self._tag in ("h2", "h3"):
            self._heading = data
        elif self._tag in ("td", "th"):
            self._rows[-1][-1] += data

    def get_table(self, heading, index=0):
        """Return table number `index` under `heading`, as one dict for each row."""
        header, *rows = self.tables[heading][index]
        return [dict(zip(header, row, strict=True)) for row in rows]

    def get_column(self, heading, name, index=0):
        """Return the column `name` of table number `index` under `heading`."""
        return [row[name] for row in self.get_table(heading, index)]


class ReportCommand:
    """`modeleval report`, with its files in `output_directory`."""

    def __init__(self, output_directory, capsys):
        self.output_directory = output_directory
        self._capsys = capsys

    def run(self, *arguments):
        """Return the `Page` for `arguments`, with the other formats as its `markdown` and `terminal`."""
        self._capsys.readouterr()
        assert run_cli(["report", *map(str, arguments), "--output", str(self.output_directory)]) == 0
        page = Page((self.output_directory / "report.html").read_text())
        page.markdown = (self.output_directory / "summary.md").read_text()
        page.terminal = self._capsys.readouterr().out
        return page

    def get_error(self, *arguments):
        """Return the error message for `arguments`, which must give the exit status 2."""
        with pytest.raises(SystemExit, match="2"):
            run_cli(["report", "--output", str(self.output_directory), *map(str, arguments)])
        return self._capsys.readouterr().err
