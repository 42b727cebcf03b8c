"""IFBench (Pyatkin and others, Ai2, 2025): a reply passes if it follows every instruction, in loose mode."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast, override

from pydantic import Field, ValidationInfo, field_validator

from pytest_modeleval.core.errors import InputError
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext
from pytest_modeleval.suites.mobile.assets import AssetStore, PinnedAsset
from pytest_modeleval.suites.mobile.base import MobileTask, VerbatimText, make_crash_score, read_jsonl_records
from pytest_modeleval.suites.mobile.worker import WorkerCrashedError, require_package
from pytest_modeleval.tasks.base import Row, Sample
from pytest_modeleval.tasks.prompt_template import PromptTemplate

DATASET = PinnedAsset(
    "IFBench_test.jsonl",
    "https://raw.githubusercontent.com/allenai/IFBench/c94da0204a1552be9e5c206b732e29f7d279f0c7/data/IFBench_test.jsonl",
    "11c3d683dcc7f4908a4d3cacd05c9a8bbd5484af2f8fde969e7abe2b8bad3e34",
    any_name=True,
)
_NLTK_URL = "https://raw.githubusercontent.com/nltk/nltk_data/550b6625bcef1f2abff2ff770a5a0d272c9c6b2a/packages"
#: By the subdirectory that NLTK searches.
NLTK_DATA = {
    directory: PinnedAsset(f"{name}.zip", f"{_NLTK_URL}/{directory}/{name}.zip", digest)
    for directory, name, digest in (
        ("tokenizers", "punkt_tab", "e57f64187974277726a3417ca6f181ec5403676c717672eef6a748a7b20e0106"),
        ("corpora", "stopwords", "48c0e52d8b52546e827f53761fb30300c0ab94f70660d28bd65ba0a86270946b"),
        (
            "taggers",
            "averaged_perceptron_tagger_eng",
            "6025f530624335c67d6547d44757b357b4e79bae030a0383e9887a92c1718f0b",
        ),
    )
}


class LooseScorer(Scorer):
    """Names the scoring method in results. `IfBench.score_reply` computes the score."""

    name = "if-verifiable, loose"


class InstructionRow(Row):  # type: ignore[no-redef]  # mypy's pydantic plugin mishandles the field `kwargs`
    """A prompt, with the ids and arguments of its instructions."""

    prompt: VerbatimText
    instruction_id_list: list[str] = Field(min_length=1)
    kwargs: list[dict[str, Any]]

    @field_validator("kwargs")
    @classmethod
    def _validate_kwargs(cls, kwargs: list[dict[str, Any]], info: ValidationInfo) -> list[dict[str, Any]]:
        if len(kwargs) != len(info.data.get("instruction_id_list", kwargs)):
            raise ValueError("expected one object for each instruction")
        return [{key: value for key, value in arguments.items() if value is not None} for arguments in kwargs]

    @property
    def instructions(self) -> list[tuple[str, dict[str, Any]]]:
        """The id and arguments of each instruction."""
        return list(zip(self.instruction_id_list, self.kwargs, strict=True))


class IfBench(MobileTask[InstructionRow]):
    """Prompts with verifiable instructions."""

    name = "ifbench"
    row = InstructionRow
    id_field = "key"
    published_sample_count = 294
    published_data_hash = "ccc90b325bb18d12"
    scorer = LooseScorer()
    prompt = PromptTemplate("{prompt}")

    @override
    def list_assets(self, assets: AssetStore) -> Iterable[PinnedAsset]:
        require_package("if_verifiable", self.name)
        return [DATASET, *_find_missing_nltk_data().values()]

    @override
    def load_from_assets(self, assets: AssetStore) -> list[Sample]:
        path = assets.fetch_file(DATASET)
        records = list(read_jsonl_records(path))
        samples = self.build_samples(path, records)
        missing_data = _find_missing_nltk_data()
        directories = [assets.unpack_archive(asset, subdirectory=name) for name, asset in missing_data.items()]
        directories += _list_nltk_directories()
        self.start_worker("instructions", NLTK_DATA=os.pathsep.join(map(str, directories)))
        instructions = [cast(InstructionRow, sample.row).instructions for sample in samples]
        if unknown_instruction := self.worker("find_unknown_instruction", instructions):
            index, name = unknown_instruction
            raise InputError(path, records[index][0], f"the checker does not know {name!r} with these kwargs")
        return samples

    @override
    def get_placeholder_values(self, row: InstructionRow) -> Mapping[str, str]:
        return {"prompt": row.prompt}

    @override
    def format_expected(self, row: InstructionRow) -> str:
        return ", ".join(row.instruction_id_list)

    @override
    def score_reply(self, row: InstructionRow, reply: str, context: ScoringContext) -> Score:
        try:
            followed = self.worker("check_instructions", row.prompt, row.instructions, reply)
        except WorkerCrashedError as error:
            return make_crash_score(error)
        return Score(float(all(followed)), {"followed": followed})


def _list_nltk_directories() -> list[Path]:
    configured = filter(None, os.environ.get("NLTK_DATA", "").split(os.pathsep))
    return [Path(path).expanduser() for path in (*configured, "~/nltk_data")]


def _find_missing_nltk_data() -> dict[str, PinnedAsset]:
    return {
        name: asset
        for name, asset in NLTK_DATA.items()
        if not any((directory / name / Path(asset.name).stem).is_dir() for directory in _list_nltk_directories())
    }
