import pytest

from bq_lineage import names


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("gs://b/orders/part-*.csv", ("gs://b", "orders")),
        ("gs://b/*", ("gs://b", "/")),
        ("gs://b/mail/ann@2x.png", ("gs://b", "mail/ann@2x.png")),
        ("https://ann:a/b@example.com/f?sig=x", ("https://example.com", "f")),
        ("abfss://lake@acme.dfs.core.windows.net/t", ("abfss://lake@acme.dfs.core.windows.net", "t")),
        ("/data/in.csv", ("file", "/data/in.csv")),
    ],
)
def test_file_dataset_omits_wildcard_userinfo_and_query(uri, expected):
    assert names.make_file_dataset(uri) == expected


def test_table_name_drops_decorator_and_keeps_project_domain():
    table = names.make_table_dataset("example.com:acme", "ds", "t$20260101")
    assert names.split_table_name(table) == ("example.com:acme", "ds", "t")


def test_underscore_prefix_alone_does_not_make_a_table_temporary():
    assert not names.is_temporary_table(names.make_table_dataset("p", "_staging", "t"))
    assert names.is_temporary_table(names.make_table_dataset("p", "_" + "0a" * 20, "anon1"))
