"""Extract code examples from the documentation."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_doc_examples(page, language):
    """Return the fenced code blocks in `language` from the file `page` in docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
