"""Parse the arguments of `dataform run` by the rules of its own parser, yargs."""

import re
from collections.abc import Sequence

_COMPILE_OPTIONS = {
    "assertion-schema",
    "database-suffix",
    "default-database",
    "default-location",
    "default-reservation",
    "default-schema",
    "disable-assertions",
    "schema-suffix",
    "table-prefix",
    "timeout",
    "vars",
}


class DataformArguments:
    """An option is `--name value`, `--name=value`, `--camelName` or `--no-name`. Its last occurrence takes effect."""

    def __init__(self, args: Sequence[str]) -> None:
        self._options: list[tuple[str, list[str]]] = []
        """Each option's kebab-case name and its original tokens."""
        for arg in args:
            if arg.startswith("--"):
                name = re.sub("[A-Z]", lambda letter: f"-{letter[0].lower()}", arg[2:].partition("=")[0])
                self._options.append((name.removeprefix("no-"), []))
            if self._options:
                self._options[-1][1].append(arg)

    def get_compile_arguments(self) -> list[str]:
        """Return the original tokens of the options that affect the compiled graph."""
        return [token for name, tokens in self._options if name in _COMPILE_OPTIONS for token in tokens]

    def get_value(self, name: str) -> str | None:
        """Return the value of the option `name`, which is `true` or `false` for a flag, or None if it is absent."""
        tokens = dict(self._options).get(name)
        if tokens is None:
            return None
        if tokens[0].startswith("--no-"):
            return "false"
        _, separator, value = tokens[0].partition("=")
        if separator:
            return value
        return tokens[1] if len(tokens) > 1 else "true"

    def is_flag_set(self, name: str) -> bool:
        return self.get_value(name) == "true"
