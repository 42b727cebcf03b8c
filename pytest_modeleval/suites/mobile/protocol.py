"""The parameters of the published protocol."""

from typing import NamedTuple

SUITE_NAME = "mobile"
CONTEXT_TOKENS = 16384
REPEATS = 5
MAX_QUANTIZATION_BITS = 4
SERVER = "llama.cpp"
TIME_LIMIT_SECONDS = 60
ADMISSION_TOKENS = 8192
ADMISSION_BYTES = 8_000_000_000


def get_temperature(think: object) -> float:
    """Return the protocol's temperature for a candidate with this `think` setting."""
    return 0.6 if think else 0.0


class Component(NamedTuple):
    """One of the five evaluations whose mean is the overall score."""

    title: str
    #: Its task modes, as `format_task_name` formats them.
    cells: tuple[str, ...]
    #: The accuracy of replying "I don't know." to every sample. A test verifies it.
    floor: float


COMPONENTS = (
    Component("BFCL", ("bfcl:multiple", "bfcl:multi_turn", "bfcl:irrelevance"), 1 / 3),
    Component("IFBench", ("ifbench",), 55 / 294),
    Component("Omniscience", ("omniscience",), 1 / 2),
    Component("GPQA", ("gpqa_diamond",), 0),
    Component("MATH-500", ("math500",), 0),
)
