"""`diff` on seeded mutations of valid statements, with the GoogleSQL analyzer as the judge."""

from collections import Counter
from itertools import islice

from tests.googlesql.mutations import OTHER_ERROR, VALID, find_rejected_mutations, generate_mutations


def test_diff_fails_on_every_column_error_and_never_on_valid_sql(tmp_path):
    mutations = [mutation for mutation in islice(generate_mutations(seed=1), 300) if mutation.kind != OTHER_ERROR]
    results = zip(mutations, find_rejected_mutations(mutations, tmp_path), strict=True)
    assert [mutation.mutant.sql for mutation, is_rejected in results if is_rejected == (mutation.kind == VALID)] == []
    counts = Counter(mutation.kind for mutation in mutations)
    assert min(counts[kind] for kind in (VALID, "unknown column", "ambiguous column", "column count")) >= 3
