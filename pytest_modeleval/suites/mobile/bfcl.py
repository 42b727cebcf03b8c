"""The Berkeley Function Calling Leaderboard (Patil and others), and its two single-request modes.

Only native tool calls count: no call is parsed from a reply's text.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, override

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from pytest_modeleval.core.chat import Message, Reply, ToolCall
from pytest_modeleval.core.errors import InputError
from pytest_modeleval.scorers.base import Messages, Score, Scorer
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.base import MobileTask, Record, VerbatimText, read_jsonl_records
from pytest_modeleval.suites.mobile.bfcl_match import find_wrong_argument, is_checkable
from pytest_modeleval.suites.mobile.bfcl_tools import convert_to_tool, format_tool_name
from pytest_modeleval.tasks.base import GenerateReply, Row, Sample

#: Contains the data and the simulators. It is unpacked, because installing it would add 147 packages.
WHEEL = PinnedAsset(
    "bfcl_eval-2026.3.23-py3-none-any.whl",
    "https://files.pythonhosted.org/packages/ba/41/ed458527c770c50225b60bae3b0c3444b26804ee455fa2d8f187018d2cb2"
    "/bfcl_eval-2026.3.23-py3-none-any.whl",
    "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a",
)
_DATA_PREFIX = "bfcl_eval/data/"
_SIMULATORS_PREFIX = "bfcl_eval/eval_checker/multi_turn_eval/func_source_code/"
# Without these files, Python would prefer an installed copy of the package.
_PACKAGE_INIT_FILES = ("bfcl_eval/__init__.py", "bfcl_eval/eval_checker/__init__.py")


def unpack_wheel(assets: AssetStore) -> Path:
    """Return the directory that holds the data and simulators of the wheel in `assets`."""
    path = assets.fetch_file(WHEEL)
    if not WHEEL.matches_file(path):  # a user's copy is verified too, because its code is executed
        raise InputError(path, None, "is not the published wheel: its SHA-256 differs")
    return assets.unpack_archive(WHEEL, _DATA_PREFIX, _SIMULATORS_PREFIX, *_PACKAGE_INIT_FILES)


def find_file(assets: AssetStore, name: str) -> Path:
    """Return the data file `name` from the task's directory in `assets`, or else from the wheel."""
    return assets.find_local_file(name) or unpack_wheel(assets) / _DATA_PREFIX / name


def _validate_function(function: dict[str, Any]) -> dict[str, Any]:
    try:
        convert_to_tool(function)
    except KeyError, TypeError, AttributeError:
        raise ValueError("expected a name, a description and parameters, in BFCL's format") from None
    return function


class Turn(Row):
    """A user message."""

    role: Literal["user"]
    content: VerbatimText


class CallRow(Row):
    """A question, and the functions that the model may call."""

    #: One message for each of the user's turns.
    question: list[tuple[Turn]] = Field(min_length=1)
    function: list[Annotated[dict[str, Any], AfterValidator(_validate_function)]] = Field(min_length=1)


class BfclScorer(Scorer):
    """Names the scoring method in results. The tasks compute the score in `run_attempt`."""

    name = "BFCL's rules"


class Bfcl[CallRowT: CallRow](MobileTask[CallRowT]):
    """The base class of the BFCL modes."""

    name = "bfcl"
    has_tools = True
    scorer = BfclScorer()
    file_name: str

    @property
    def _answer_file_name(self) -> str | None:
        return f"possible_answer/{self.file_name}" if "ground_truth" in self.columns else None

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        file_names = filter(None, (self.file_name, self._answer_file_name))
        return [] if all(map(assets.find_local_file, file_names)) else [WHEEL]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = find_file(assets, self.file_name)
        return self.build_samples(path, self.read_labeled_records(path, assets))

    def read_labeled_records(self, path: Path, assets: AssetStore) -> Iterator[Record]:
        """Yield the records at `path`, joined by id with the mode's answer file in `assets`, if the mode has one."""
        if not self._answer_file_name:
            yield from read_jsonl_records(path)
            return
        answer_path = find_file(assets, self._answer_file_name)
        answers = {str(fields.get("id")): fields for _, fields in read_jsonl_records(answer_path)}
        for line_number, fields in read_jsonl_records(path):
            sample_id = str(fields.get("id"))
            if sample_id not in answers:
                raise InputError(path, line_number, f"{self._answer_file_name} has no row with the id {sample_id!r}")
            yield line_number, fields | answers[sample_id]

    @override
    def build_messages(self, row: CallRowT) -> Messages:
        return [row.question[0][0].model_dump()]

    @override
    def get_tools(self, row: CallRowT) -> Sequence[Message]:
        return list(map(convert_to_tool, row.function))

    @override
    def run_attempt(self, row: CallRowT, generate_reply: GenerateReply) -> tuple[Reply, Score]:
        """The outcome is `empty` if the server dropped a call, and `unparsable` if it could not parse one."""
        reply = generate_reply(())
        score = make_score(self.find_mismatch(row, reply.tool_calls)) if reply.outcome == "ok" else Score(0.0)
        return replace(reply, text="\n".join(format_reply_with_calls(reply))), score

    def find_mismatch(self, row: CallRowT, calls: Sequence[ToolCall]) -> str | None:
        """Describe how `calls` differ from the calls that `row` expects, or return None if they are correct."""
        raise NotImplementedError


def make_score(mismatch: str | None) -> Score:
    """Return the score 1 if there is no `mismatch`, else 0 with its description."""
    return Score(0.0, {"fault": mismatch}) if mismatch else Score(1.0)


def format_reply_with_calls(reply: Reply) -> list[str]:
    """Return the text of `reply`, unless it is blank, and a line for each of its tool calls."""
    calls = [f"[call] {call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in reply.tool_calls]
    return [reply.text, *calls] if reply.text.strip() else calls


class Irrelevance(Bfcl[CallRow]):
    """No function fits the question, so the model must call none."""

    mode = "irrelevance"
    file_name = "BFCL_v4_irrelevance.json"
    row = CallRow
    published_sample_count = 240
    published_data_hash = "af15ce574f718376"

    @override
    def format_expected(self, row: CallRow) -> str:
        return "no call"

    @override
    def find_mismatch(self, row: CallRow, calls: Sequence[ToolCall]) -> str | None:
        return "a tool was called" if calls else None


class MultipleRow(CallRow):
    """A question with one expected call."""

    #: The function's name, and the accepted values of each parameter.
    ground_truth: tuple[dict[str, dict[str, list[Any]]]]

    @field_validator("ground_truth")
    @classmethod
    def _validate_ground_truth(cls, truth: tuple[dict[str, Any]], info: ValidationInfo) -> tuple[dict[str, Any]]:
        functions = [function for function in info.data.get("function", ()) if [function["name"]] == list(truth[0])]
        if not (functions and is_checkable(functions[0]["parameters"])):
            raise ValueError("expected one of the task's functions, with BFCL's types")
        return truth


class Multiple(Bfcl[MultipleRow]):
    """The model must call the one function that fits the question, with accepted arguments."""

    mode = "multiple"
    file_name = "BFCL_v4_multiple.json"
    row = MultipleRow
    published_sample_count = 200
    published_data_hash = "056b6c9429066943"

    @override
    def format_expected(self, row: MultipleRow) -> str:
        return json.dumps(row.ground_truth[0], ensure_ascii=False)

    @override
    def find_mismatch(self, row: MultipleRow, calls: Sequence[ToolCall]) -> str | None:
        ((name, accepted),) = row.ground_truth[0].items()
        if [call.name for call in calls] != [format_tool_name(name)]:
            return f"expected one call, to {format_tool_name(name)}"
        parameters = next(function["parameters"] for function in row.function if function["name"] == name)
        argument_name = find_wrong_argument(calls[0].arguments, parameters, accepted)
        return None if argument_name is None else f"the argument {argument_name!r} is missing or wrong"
