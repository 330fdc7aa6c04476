"""Link each persistent function or procedure to the jobs that call it."""

from collections.abc import Iterable, Iterator, Set

from bq_lineage.explore.graph.nodes import LineageNode, Transformation
from bq_lineage.explore.graph.routine_names import find_routine_calls


def find_callers(nodes: Iterable[LineageNode], routine_names: Set[str]) -> Iterator[tuple[str, Transformation]]:
    """Yield each of `routine_names` with each writer of `nodes` whose output may depend on a call to it.

    In a script with several outputs, a call outside a statement that writes one of them applies to all of them.
    """
    short_names = {name.rpartition(".")[2] for name in routine_names}
    writers_by_script: dict[tuple[str, str | None], list[Transformation]] = {}
    for node in nodes if routine_names else ():
        for writer in node.writers:
            if writer.job.has_analyzed_sql:
                sql = f"{writer.job.sql}\n;{writer.job.incremental_sql or ''}"
                writers_by_script.setdefault((sql, writer.job.project), []).append(writer)
    for (sql, project), writers in writers_by_script.items():
        for name, written_table in dict.fromkeys(find_routine_calls(sql, project, short_names)):
            if name in routine_names:
                callers = [writer for writer in writers if writer.output.short_name == written_table] or writers
                yield from ((name, writer) for writer in callers if writer.output.name != name)


def link_routines(nodes: list[LineageNode]) -> None:
    """Add each routine in `nodes` to the inputs of its callers. A declaration that is called is a routine too."""
    candidates = {
        node.name: node
        for node in nodes
        if node.is_routine or (node.is_declared and not (node.readers or node.writers))
    }
    for name, writer in find_callers(nodes, candidates.keys()):
        routine = candidates[name]
        if routine.dataset not in writer.inputs:
            routine.is_routine = True
            routine.readers.append(writer)
            writer.inputs = {**writer.inputs, routine.dataset: routine}  # The outputs of one run share the old dict.
