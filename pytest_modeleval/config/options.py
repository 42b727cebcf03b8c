"""The option table of the plugin and the `modeleval` command. Every pytest run imports this module."""

# Each row is (name, metavar, help). The metavar of a flag is None. `modeleval report` also accepts CRITERIA.
CRITERIA = (
    ("gate", "KIND", "fail on a drop (default), on drift either way, or only on a significant drop"),
    ("tolerance", "FRACTION", "the permitted change in accuracy (default: 0.01, one point)"),
    ("max-memory", "MIB", "recommend no model that needs more memory"),
    ("max-latency", "MS", "recommend no model with a higher e2e p50 in any cell"),
    ("min-language", "FRACTION", "recommend no model with a lower accuracy in its worst language"),
    ("ready-accuracy", "FRACTION", "the minimum accuracy of a production-ready cell (default: 0.8)"),
    ("ready-latency", "MS", "the maximum e2e p50 of a production-ready cell (default: 500)"),
    ("device-tps", "TPS", "a device's tokens per second for the one-minute view: a number, or NAME=NUMBER,..."),
)
OPTIONS = (
    ("candidates", "PATH", "the models to measure (default: candidates.yaml)"),
    ("datasets", "PATH", "the directory of datasets (default: datasets/, else the packaged ones)"),
    ("model", "TAGS", "run only these models, listed or not, and download them if they are missing"),
    ("backend", "NAME", "the default backend: ollama (default), llama.cpp, openai-compat, anthropic or your own"),
    ("endpoint", "URLS", "an external server for the default backend, or one for each worker of -n"),
    ("tasks", "NAMES", "only these tasks, each as task or task:mode; mobile for the Mobile Device Benchmark Set"),
    ("languages", "CODES", "only these languages"),
    ("samples", "N", "only the first N samples of each cell"),
    ("num-ctx", "N", "the context length in tokens (default: 4096; 16384 in the mobile set)"),
    ("repeats", "N", "attempts per sample, each with a different seed (default: 1; 5 in the mobile set)"),
    ("timeout", "SECONDS", "the read timeout of a request (default: 120)"),
    ("latency-samples", "N", "timed requests per cell (default: 20); 0 for accuracy only"),
    ("slots", "N", "the maximum number of concurrent untimed requests (default: automatic, up to 8)"),
    ("embed-model", "NAME", "a sentence-transformers model, or ollama:TAG"),
    ("embed-endpoint", "URL", "the server of an ollama:TAG embedder"),
    ("judge", "NAME", "the candidate, or any tag, that grades rubrics, Omniscience and MATH-500"),
    ("managed", None, "always start a managed server"),
    ("offline", None, "download nothing"),
    ("output", "PATH", "the run directory (default: a new one under results/)"),
    ("csv", "PATH", "also append the rows to this file; the path may contain {language}, {date} and {host}"),
    ("baseline", "PATH", "fail on drift from this baseline directory, run directory or results CSV"),
    ("update-baseline", None, "record the selected cells into the baseline directory"),
    ("fresh", None, "reuse no reply of an earlier run"),
    ("resume", "PATH", "finish the interrupted run in this directory, with its stored arguments"),
    ("plan", None, "check every file and list the cells, requests and downloads; run nothing"),
    ("qa-config", "PATH", "run the one model and the one Chinese QA dataset that this config.toml describes"),
    *CRITERIA,
)
# These have no ini key: naming a model is the opt-in for downloads and cloud use, an output directory holds only
# one run, and a gate that always records never fails.
COMMAND_LINE_ONLY = ("model", "output", "update-baseline", "resume", "plan", "qa-config")
