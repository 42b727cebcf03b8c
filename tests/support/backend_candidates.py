"""Runs several backends in one pytest run, and looks up their results by candidate name."""

import json

HOSTED_BACKENDS = ("openai-compat", "anthropic")
HTTP_BACKENDS = (*HOSTED_BACKENDS, "ollama", "llama.cpp")


def write_backend_candidates(project, server, backends, **keys):
    """Write a candidate with `keys` for each of `backends`, named after the backend, for tiny:1b on `server`."""
    entries = [{"tag": "tiny:1b", "name": name, "backend": name, "endpoint": server.url, **keys} for name in backends]
    write_candidate_entries(project, entries)


def write_candidate_entries(project, entries):
    """Write candidates.yaml with `entries`, the keys of each candidate."""
    project.write_candidates("\n".join(f"- {json.dumps(entry)}" for entry in entries))


def get_row(run, name):
    """Return the only CSV row of the candidate `name`."""
    (row,) = [row for row in run.rows if row["model_tag"] == name]
    return row


def get_extras(run, name):
    """Return the parsed `extras_json` of the candidate `name`."""
    return json.loads(get_row(run, name)["extras_json"])


def get_sample_values(run, name, field):
    """Return `field` of each sample of the candidate `name`."""
    return [sample[field] for sample in run.samples if sample["model_tag"] == name]
