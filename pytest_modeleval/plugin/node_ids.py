"""Parse node ids, which are all that the xdist controller knows about the cells."""

from pytest_modeleval.core.results import CellKey


def split_parameter_ids(node_id: str) -> list[str]:
    """Return the bracketed parts of `node_id`, or [""] if it has none."""
    return node_id.partition("[")[2].rpartition("]")[0].split("][")


def parse_cell_key(node_id: str) -> CellKey | None:
    """Return the last four bracketed parts of `node_id`, or None if it has fewer."""
    match split_parameter_ids(node_id):
        case [*_, model, task, mode, language]:
            return model, task, mode, language
    return None
