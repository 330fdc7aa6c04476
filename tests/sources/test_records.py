import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bq_lineage.errors import LineageError
from bq_lineage.sources.json_records import MAX_RECORD_CHARACTERS, MAX_RECORD_DEPTH, InvalidRecord, read_records

RECORD_A, RECORD_B, RECORD_C = ({"id": name, "parts": [{"n": 1}, {"n": 2}], "text": 'a "}{" b\n'} for name in "abc")


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        path = tmp_path / "records.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(path))

    return read_content


def summarize_records(records):
    return [(line, "invalid" if isinstance(record, InvalidRecord) else record["id"]) for line, record in records]


def join_lines(*items):
    return "".join((item if isinstance(item, str) else json.dumps(item)) + "\n" for item in items)


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        (join_lines(RECORD_A, RECORD_B, RECORD_C), [1, 2, 3]),
        (join_lines("", RECORD_A, "", " ", RECORD_B, RECORD_C).replace("\n", "\r\n").rstrip(), [2, 5, 6]),
        (json.dumps([RECORD_A, RECORD_B, RECORD_C]), [1, 1, 1]),
        (json.dumps([RECORD_A, RECORD_B, RECORD_C], indent=2), [2, 14, 26]),
        ("".join(json.dumps(record, indent=2) for record in (RECORD_A, RECORD_B, RECORD_C)), [1, 12, 23]),
        (join_lines([RECORD_A, RECORD_B], [], [RECORD_C]), [1, 1, 3]),
        (join_lines([[RECORD_A, RECORD_B], [RECORD_C]]), [1, 1, 1]),
        ("\ufeff" + join_lines(RECORD_A) + "\ufeff" + join_lines(RECORD_B, RECORD_C), [1, 2, 3]),
    ],
)
def test_each_layout_yields_records_with_line_numbers(read_content, text, line_numbers):
    assert read_content(text) == list(zip(line_numbers, (RECORD_A, RECORD_B, RECORD_C), strict=True))


@pytest.mark.parametrize("encode", [gzip.compress, lambda data: data.decode().encode("utf-16")])
def test_gzip_and_utf16_are_read(read_content, encode):
    assert read_content(encode(join_lines(RECORD_A, RECORD_B).encode())) == [(1, RECORD_A), (2, RECORD_B)]


@pytest.mark.parametrize("text", ["", "\n", "[]", "[\n]\n"])
def test_empty_export_has_no_records(read_content, text):
    assert read_content(text) == []


@pytest.mark.parametrize("indent", [None, 1])
def test_records_of_any_size_are_parsed_across_chunk_boundaries(read_content, indent):
    records = [
        {"id": index, "ok": False, "x": -1.5e-7, "text": "é\\\U0001f600" * (index * 997 % 9000)} for index in range(60)
    ]
    records[30]["text"] *= 30
    assert [record for _, record in read_content(json.dumps(records, indent=indent))] == records
    assert read_content(join_lines(*records)) == list(enumerate(records, 1))


@pytest.mark.parametrize(
    "invalid_line", ["oops", "42", "null", '"text"', "{'id': 'b'}", '{"id": "b",}', '{"id": "\\ud800"}']
)
def test_invalid_line_does_not_affect_other_records(read_content, invalid_line):
    assert summarize_records(read_content(join_lines(RECORD_A, invalid_line, RECORD_C))) == [
        (1, "a"),
        (2, "invalid"),
        (3, "c"),
    ]


def test_line_truncated_at_any_position_does_not_affect_other_records(read_content):
    complete_line = json.dumps(RECORD_B)
    for length in range(1, len(complete_line)):
        assert summarize_records(read_content(join_lines(RECORD_A, complete_line[:length], RECORD_C))) == [
            (1, "a"),
            (2, "invalid"),
            (3, "c"),
        ], complete_line[:length]


@pytest.mark.parametrize("indent", [None, 2])
def test_character_deleted_from_array_element_does_not_affect_other_elements(read_content, indent):
    text = json.dumps([RECORD_A, RECORD_B | {"text": "a {} b"}, RECORD_C], indent=indent)
    for position in range(text.index('"b"'), text.rindex("}", 0, text.index('"c"'))):
        records = [record for _, record in read_content(text[:position] + text[position + 1 :])]
        assert (records[0], len(records), records[-1]) == (RECORD_A, 3, RECORD_C), text[position - 9 : position + 9]


def test_unbalanced_element_with_different_first_key_does_not_affect_other_elements(read_content):
    text = f'[{json.dumps(RECORD_A)},{{"other": {{ 1}},{json.dumps(RECORD_C)}]'
    assert [name for _, name in summarize_records(read_content(text))] == ["a", "invalid", "c"]


def test_non_object_array_elements_do_not_affect_other_elements(read_content):
    assert [
        name for _, name in summarize_records(read_content(json.dumps([RECORD_A, None, RECORD_B, 7, RECORD_C])))
    ] == ["a", "invalid", "b", "invalid", "c"]


def test_status_message_before_json_is_one_invalid_record(read_content):
    text = "Waiting on bqjob_r1 ... (0s) Current status: DONE\n" + json.dumps([RECORD_A, RECORD_B])
    assert summarize_records(read_content(text)) == [(1, "invalid"), (2, "a"), (2, "b")]


@pytest.mark.parametrize("removed_count", [1, 20])
def test_truncated_file_is_reported(read_content, removed_count):
    records = read_content(json.dumps([RECORD_A, RECORD_B])[:-removed_count])
    assert records[0] == (1, RECORD_A)
    assert "truncated" in records[-1][1].reason


@pytest.mark.parametrize(
    "text", ["job_id,query\nj1,{}\n", '"job_id";"state"\n', "job_id\tstate\n", "+--------+\n| job_id |\n"]
)
def test_csv_error_explains_how_to_export_json(read_content, text):
    with pytest.raises(LineageError, match=r"records.json: is CSV.*--format=json"):
        read_content(text)


def test_plain_text_is_rejected_as_not_json(read_content):
    with pytest.raises(LineageError, match="contains no JSON"):
        read_content("Dear reader\nthis is a letter.\n")


@pytest.mark.parametrize("depth", [MAX_RECORD_DEPTH + 1, 100_000])
def test_record_over_depth_limit_does_not_affect_other_records(read_content, depth):
    records = read_content(join_lines(RECORD_A, '{"k":' * depth + "1" + "}" * depth, RECORD_C))
    assert summarize_records(records) == [(1, "a"), (2, "invalid"), (3, "c")]
    assert f"limit of {MAX_RECORD_DEPTH}" in records[1][1].reason


def test_record_at_depth_limit_is_read(read_content):
    [(_, record)] = read_content('{"k":' * MAX_RECORD_DEPTH + "1" + "}" * MAX_RECORD_DEPTH)
    assert list(record) == ["k"]


def test_record_over_size_limit_does_not_affect_other_records(read_content):
    records = read_content(join_lines(RECORD_A, '{"id": "' + "x" * MAX_RECORD_CHARACTERS + '"}', RECORD_C))
    assert summarize_records(records) == [(1, "a"), (2, "invalid"), (3, "c")]
    assert "limit of 32 MiB" in records[1][1].reason


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize(("prefix", "padding"), [(b"", b"\n"), (b'{"query": "', b"a"), (b"", b"["), (b"junk", b"\0")])
def test_gzip_that_expands_to_gigabytes_is_rejected_within_memory_limit(tmp_path, prefix, padding):
    path = tmp_path / "huge.json.gz"
    path.write_bytes(gzip.compress(prefix) + gzip.compress(padding * 2**22) * 1024)
    program = (
        "import resource, sys; from bq_lineage.sources.json_records import read_records\n"
        "resource.setrlimit(resource.RLIMIT_AS, (400 << 20,) * 2); list(read_records(sys.argv[1]))"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, timeout=60)
    assert "InputFileError" in result.stderr.splitlines()[-1]


@given(st.text('{}[]",:\\ \n1ae', max_size=60))
def test_arbitrary_text_between_lines_does_not_lose_records(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "between.json"
    path.write_text(join_lines(RECORD_A, text, RECORD_C))
    records = [record for _, record in read_records(path)]
    assert records[0] == RECORD_A
    assert RECORD_C in records
