"""The worker's main loop: run one call per JSON line on stdin, each with a timeout, until stdin closes."""

import contextlib
import faulthandler
import importlib
import json
import os
import sys

import psutil

_MAX_EXTRA_MEMORY_BYTES = 1 << 30


def main(module_name: str) -> None:
    """Serve calls to the functions of `module_name`, a module of this package."""
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a library's output must not mix with the responses
    module = importlib.import_module(f"{__package__}.{module_name}")
    module.initialize()
    with contextlib.suppress(AttributeError, ValueError, psutil.Error):  # Linux only; a lower limit stays
        limit = psutil.Process().memory_info().vms + _MAX_EXTRA_MEMORY_BYTES
        psutil.Process().rlimit(psutil.RLIMIT_AS, (limit, limit))
    print("ready", file=responses)
    for line in sys.stdin:
        function_name, arguments, timeout_seconds = json.loads(line)
        # Unlike a signal handler, this also ends a call that never returns to the interpreter.
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        try:
            response = json.dumps(["returned", getattr(module, function_name)(*arguments)])
        except Exception as error:
            # NLTK raises a bare LookupError for missing data. Its subclass IndexError is caused by the reply.
            is_setup_error = isinstance(error, ImportError | OSError) or type(error) is LookupError
            response = json.dumps(["setup_error" if is_setup_error else "raised", " ".join(repr(error).split())[:300]])
        faulthandler.cancel_dump_traceback_later()
        print(response, file=responses)


if __name__ == "__main__":
    main(sys.argv[1])
