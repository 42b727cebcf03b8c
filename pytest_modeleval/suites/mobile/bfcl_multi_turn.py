"""BFCL's multi-turn base mode: a conversation with simulated services, scored by their state and call results."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, override

from pydantic import ValidationInfo, field_validator

from pytest_modeleval.core.chat import Message, Reply
from pytest_modeleval.core.errors import InputError, format_unknown_name
from pytest_modeleval.scorers.base import Score
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.base import Record, make_crash_score, read_jsonl_records
from pytest_modeleval.suites.mobile.bfcl import (
    WHEEL,
    Bfcl,
    CallRow,
    find_file,
    format_reply_with_calls,
    make_score,
    unpack_wheel,
)
from pytest_modeleval.suites.mobile.worker import Worker, WorkerCrashedError, require_package
from pytest_modeleval.tasks.base import GenerateReply, Sample

#: For each service class, the name of its module and of the file that describes its tools.
_SERVICE_MODULES = {
    "GorillaFileSystem": "gorilla_file_system",
    "MathAPI": "math_api",
    "MessageAPI": "message_api",
    "TwitterAPI": "posting_api",
    "TicketAPI": "ticket_api",
    "TradingBot": "trading_bot",
    "TravelAPI": "travel_booking",
    "VehicleControlAPI": "vehicle_control",
}
MAX_STEPS_PER_TURN = 20
_END_TOKENS = 2
_THINKING_TAG_TOKENS = 4
_MAX_STORED_RESULT_CHARACTERS = 500


class ConversationRow(CallRow):
    """A conversation, with the initial state of its services."""

    involved_classes: list[str]
    initial_config: dict[str, Any]
    #: The reference calls of each turn, as Python source.
    ground_truth: list[list[str]]

    @field_validator("ground_truth")
    @classmethod
    def _validate_turn_count(cls, truth: list[list[str]], info: ValidationInfo) -> list[list[str]]:
        if len(truth) != len(info.data.get("question", truth)) or not any(truth):
            raise ValueError("expected a list of calls for each turn")
        return truth

    @property
    def modules(self) -> dict[str, str]:
        """The module name of each service class that the conversation uses."""
        return {name: _SERVICE_MODULES[name] for name in self.involved_classes}


class MultiTurn(Bfcl[ConversationRow]):
    """The model must make the calls that produce the reference state and results, turn by turn."""

    mode = "multi_turn"
    file_name = "BFCL_v4_multi_turn_base.json"
    row = ConversationRow
    published_sample_count = 200
    published_data_hash = "264132f1e1d5046d"
    is_conversation = True

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        require_package("mpmath", self.selectors[1])
        return [WHEEL]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = find_file(assets, self.file_name)
        records = list(self._read_records_with_tools(path, assets))
        samples = self.build_samples(path, records)
        self.start_worker("simulators", SIMULATORS=str(unpack_wheel(assets)))
        rows = [cast(ConversationRow, sample.row) for sample in samples]
        scenarios = [(row.modules, row.initial_config, row.ground_truth) for row in rows]
        if invalid_scenario := self.worker("find_invalid_scenario", scenarios):
            index, cause = invalid_scenario
            raise InputError(path, records[index][0], f"its initial_config or a reference call cannot be used: {cause}")
        return samples

    def _read_records_with_tools(self, path: Path, assets: AssetStore) -> Iterator[Record]:
        tools = {
            name: [fields for _, fields in read_jsonl_records(find_file(assets, f"multi_turn_func_doc/{module}.json"))]
            for name, module in _SERVICE_MODULES.items()
        }
        for line_number, fields in self.read_labeled_records(path, assets):
            classes = list(map(str, fields.get("involved_classes") or ()))
            for name in set(classes) - tools.keys():
                raise InputError(path, line_number, format_unknown_name("class", name, tools))
            yield line_number, fields | {"function": [tool for name in classes for tool in tools[name]]}

    @override
    def format_expected(self, row: ConversationRow) -> str:
        return "\n".join(f"turn {turn}: {'; '.join(calls)}" for turn, calls in enumerate(row.ground_truth, start=1))

    @override
    def run_attempt(self, row: ConversationRow, generate_reply: GenerateReply) -> tuple[Reply, Score]:
        conversation = _Conversation(generate_reply, self.worker)
        try:
            score = conversation.run_turns(row)
        except WorkerCrashedError as error:
            score = make_crash_score(error)
        return conversation.build_reply(), score


def _is_intentionally_empty(reply: Reply) -> bool:
    """Return whether `reply` has too few output tokens to have included a call that the server dropped."""
    thinking_bytes = len(reply.thinking.encode(errors="replace"))  # a token is at least one byte
    max_thinking_tokens = thinking_bytes + _THINKING_TAG_TOKENS if thinking_bytes else 0
    return 0 < (reply.output_tokens or 0) <= _END_TOKENS + max_thinking_tokens


class _Conversation:
    """One attempt. It ends at the first turn that fails, since the score is then 0."""

    def __init__(self, generate_reply: GenerateReply, worker: Worker) -> None:
        self._generate_reply = generate_reply
        self._worker = worker
        self._follow_up_messages: list[Message] = []
        self._replies: list[Reply] = []
        self._transcript: list[str] = []
        self._call_count = 0

    def run_turns(self, row: ConversationRow) -> Score:
        """Send the turns of `row`, run the model's calls, and return the score."""
        self._worker("begin_attempt", row.modules, row.initial_config)
        for turn, ((message,), reference) in enumerate(zip(row.question, row.ground_truth, strict=True), start=1):
            if turn > 1:
                self._follow_up_messages.append(message.model_dump())
                self._transcript.append(f"[user] {message.content}")
            step_count = 0
            while step_count <= MAX_STEPS_PER_TURN and self._run_step(after_results=step_count > 0):
                step_count += 1
            if self._replies[-1].outcome != "ok":
                return Score(0.0)
            if step_count > MAX_STEPS_PER_TURN and turn < len(row.question):
                return make_score(f"turn {turn}: over {MAX_STEPS_PER_TURN} steps")
            if reference:
                mismatch = self._worker("end_turn", reference) if step_count else "no tool was called"
                if mismatch:
                    return make_score(f"turn {turn}: {mismatch}")
        return make_score(None)

    def _run_step(self, *, after_results: bool) -> bool:
        """Send one request and run its calls. Return whether there were any, so that the turn continues."""
        reply = self._generate_reply(self._follow_up_messages)
        if reply.outcome == "empty" and after_results and _is_intentionally_empty(reply):
            reply = replace(reply, outcome="ok")
        # A server's ids are random, and some templates render them. Mistral's require nine letters and digits.
        calls = [replace(call, id=f"call{self._call_count + index:05}") for index, call in enumerate(reply.tool_calls)]
        self._call_count += len(calls)
        self._replies.append(reply)
        self._transcript += format_reply_with_calls(reply)
        self._follow_up_messages.append(replace(reply, tool_calls=calls).message)
        if reply.outcome != "ok" or not calls:
            return False
        results = self._worker("run_calls", [(call.name, call.arguments) for call in calls])
        for call, result in zip(calls, results, strict=True):
            self._follow_up_messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            self._transcript.append(f"[result] {result[:_MAX_STORED_RESULT_CHARACTERS]}")
        return True

    def build_reply(self) -> Reply:
        """Merge the replies: the prompt tokens and timings of the first, and the output of all."""
        replies = self._replies or [Reply()]
        token_counts = [reply.output_tokens for reply in replies if reply.output_tokens is not None]
        return replace(
            replies[0],
            text="\n".join(self._transcript),
            thinking="\n".join(filter(None, (reply.thinking for reply in replies))),
            outcome=replies[-1].outcome,
            output_tokens=sum(token_counts) if token_counts else None,
        )
