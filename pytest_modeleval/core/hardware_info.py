"""The stored description of the hardware that runs a model."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HardwareInfo:
    """The part of a `RuntimeState` that a result reports. All fields can be serialized as JSON."""

    #: The processor that runs the model. A local one omits the host name, since equal CI machines differ only in that.
    accelerator: str
    #: The names of this machine's GPUs, if the server's processes were found on this machine.
    gpu: str | None
    on_gpu: bool | None
    gpu_fraction: float | None
    num_ctx: int | None
    warnings: Sequence[str]
