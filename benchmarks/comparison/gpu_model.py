"""A simulated RTX 3090 that serves a 4B model at Q4. It sleeps instead of computing.

From MemPalace's published run of qwen3:4b-instruct-2507-q4_K_M on that GPU (2026-05-10, sequential requests):

- Long replies were generated at 172 tokens per second, so a decode step takes 5.8 ms.
- TTFT was 73 to 81 ms. It is modeled as 60 ms on the host, 0.2 ms per prompt token and one decode step.
  A token is four characters, and the system prompt is cached.
- Each task's reply length is its median e2e latency minus TTFT, times that rate. It is the same for every harness.

Assumptions, for which that run has no data:

- The components of TTFT, and that the host time of concurrent requests overlaps.
- There are 8 slots. Each additional busy slot adds 15% to a decode step, so 8 slots have 3.9 times the throughput
  of one. Prompt processing blocks every slot.
- Loading a model takes 2 s. Embedding takes 15 ms per request and 1 ms per text.
"""

import queue
import threading
import time
from dataclasses import dataclass, field

SLOT_COUNT = 8
HOST_SECONDS = 0.06
PROMPT_TOKEN_SECONDS = 0.0002
STEP_SECONDS = 0.0058
STEP_INCREASE_PER_SLOT = 0.15
LOAD_SECONDS = 2
EMBED_REQUEST_SECONDS = 0.015
EMBED_TEXT_SECONDS = 0.001
REPLY_TOKEN_COUNTS = frozendict(calibration=3, closed=6, open=8, entities=95, memories=80)


def count_tokens(text):
    """Return the simulated number of tokens in `text`."""
    return len(text) // 4 + 1


def compute_idle_latency_seconds(prompt, token_count):
    """Return the time that an idle GPU takes to generate `token_count` tokens for `prompt`."""
    return HOST_SECONDS + count_tokens(prompt) * PROMPT_TOKEN_SECONDS + token_count * STEP_SECONDS


class InstantDevice:
    """A device with the methods of `SimulatedGpu` and zero latency."""

    def load_model(self):
        pass

    def embed_texts(self, texts):
        pass

    def generate_tokens(self, prompt, tokens):
        yield from tokens


@dataclass
class _Job:
    """A request that occupies a slot."""

    unprocessed_prompt_tokens: int
    remaining_output_tokens: int
    #: Receives one item after each decode step.
    completed_steps: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)


class SimulatedGpu:
    """A device that decodes its busy slots as one batch."""

    def __init__(self):
        self._slots = threading.Semaphore(SLOT_COUNT)
        self._new_jobs = queue.SimpleQueue()
        threading.Thread(target=self._run_decode_loop, daemon=True).start()

    def load_model(self):
        """Sleep for the duration of a model load."""
        time.sleep(LOAD_SECONDS)

    def embed_texts(self, texts):
        """Sleep for the duration of an embedding request for `texts`."""
        time.sleep(EMBED_REQUEST_SECONDS + len(texts) * EMBED_TEXT_SECONDS)

    def generate_tokens(self, prompt, tokens):
        """Process `prompt`, then yield one of `tokens` per decode step. Closing the generator frees the slot."""
        time.sleep(HOST_SECONDS)
        with self._slots:
            job = _Job(count_tokens(prompt), len(tokens))
            self._new_jobs.put(job)
            try:
                for token in tokens:
                    job.completed_steps.get()
                    yield token
            finally:
                job.remaining_output_tokens = 0

    def _run_decode_loop(self):
        """Advance every active job by one token per step. New jobs join the batch between steps."""
        batch = []
        while True:
            if not batch:
                batch.append(self._new_jobs.get())
                deadline = time.perf_counter()
            while not self._new_jobs.empty():
                batch.append(self._new_jobs.get())
            deadline += sum(job.unprocessed_prompt_tokens for job in batch) * PROMPT_TOKEN_SECONDS
            deadline += STEP_SECONDS * (1 + STEP_INCREASE_PER_SLOT * (len(batch) - 1))
            # The deadline is absolute, so scheduling delays do not accumulate.
            time.sleep(max(deadline - time.perf_counter(), 0))
            for job in batch:
                job.unprocessed_prompt_tokens = 0
                job.remaining_output_tokens -= 1
                job.completed_steps.put(None)
            batch = [job for job in batch if job.remaining_output_tokens > 0]
