"""Files as people save them give the right events, or a refusal that names the line."""

import codecs
import gzip
import io
import json
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logmem.transfer import json_stream
from logmem.transfer.reading import ReadOptions, check_file
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Improved, Scope

EVERYONE = Scope("default")
AT = datetime(2024, 5, 8, 13, 56, tzinfo=UTC)
CSV = 'user,at,content,source\nana,2024-05-08T13:56:00Z,Café at noon,chat\nbo,,"a, ""b""",\n'
ROWS = [
    {"user": "ana", "at": "2024-05-08T13:56:00Z", "content": "Café at noon", "source": "chat"},
    {"user": "bo", "content": 'a, "b"'},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEMICOLONS = CSV.replace(",", ";").replace("a; ", "a, ")


def read(data, scope=EVERYONE, **options):
    raw = data.encode() if isinstance(data, str) else data
    with check_file(io.BytesIO(raw), scope, ReadOptions(**options)) as checked:
        return list(checked)


def refusal(data, **options):
    with pytest.raises(InvalidInput) as caught:
        read(data, **options)
    return str(caught.value)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SPELLINGS = {
    "csv": CSV,
    "byte-order mark": codecs.BOM_UTF8 + CSV.encode(),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 without a mark": CSV.encode("utf-16-be"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "spaces after separators": SEMICOLONS.replace(";", "; "),
    "blank rows": CSV.replace("\nbo", "\n\n,,,\n  \nbo") + "\n\n",
    "title": "What we know, May\n\n" + CSV,
    "title that names a field": "Memory,,,\n" + CSV,
    "header case": CSV.replace("user,at,content", " User ID ,createdAt,CONTENT"),
    "trailing separators": CSV.replace("\n", ",\n"),
    "joined files": CSV.replace("\nbo", "\nuser,at,content,source\nbo"),
    "joined files from excel": CSV.replace("\nbo", '\n\ufeff"User","At","Content","Source"\nbo'),
    "gzip": gzip.compress(CSV.encode(), mtime=0),
    "jsonl": JSONL,
    "jsonl from windows": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "jsonl gzip": gzip.compress(codecs.BOM_UTF8 + JSONL.encode(), mtime=0),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"results": ROWS}),
    "wrapped in capitals": json.dumps({"Results": ROWS}),
    "wrapped and indented": json.dumps({"memories": ROWS, "relations": []}, indent=1),
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_memories_and_ids(data):
    events = read(data)
    assert [(e.scope.user, e.at, e.content, e.metadata) for e in events] == [
        ("ana", AT, "Café at noon", {"source": "chat"}),
        ("bo", None, 'a, "b"', None),
    ]
    assert [event.id for event in events] == [event.id for event in read(CSV)]


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-05-08 13:56",
        "2024-05-08T15:56:00+0200",
        "2024-05-08 13:56:00 UTC",
        "2024/05/08 13:56",
        "08.05.2024 13:56:00",
        "1:56 pm on 8 May, 2024",
        "May 8th, 2024 at 1:56 PM",
        "8-May-24 13:56",
        "Wed, 08 May 2024 09:56:00 -0400",
        "Wed, 08 May 2024 13:56:00 +0000 (UTC)",
        "Wed May 08 2024 15:56:00 GMT+0200 (Central European Summer Time)",
        "2024-05-08 13:56:00 +0000 UTC",
        "2024-05-08T15:56:00+02:00[Europe/Paris]",
        "/Date(1715176560000)/",
        "2024年5月8日 13:56",
        "Wed May  8 13:56:00 2024",
        "20240508135600",
        "20240508T135600Z",
        "1715176560",
        1715176560,
        1715176560.0,
        1715176560000,
        1715176560000000000,
    ],
)
def test_time_spellings(spelling):
    assert read(lines({"content": "x", "at": spelling}))[0].at == AT


@pytest.mark.parametrize(
    ("spelling", "options"),
    [
        ("08/05/2024 13:56", {"dates": "day-first"}),
        ("5/8/24 1:56 PM", {"dates": "month-first"}),
        ("45420.580555556", {"dates": "excel"}),
        ("2024-05-08 14:56", {"timezone": "Europe/Lisbon"}),
    ],
)
def test_options_settle_what_a_time_leaves_open(spelling, options):
    assert read(f"content,at\nx,{spelling}\n", **options)[0].at == AT


def test_a_later_date_settles_the_order_of_day_and_month():
    events = read("content,at\na,5/8/2024 13:56\nb,5/13/2024 13:56\n")
    assert [event.at for event in events] == [AT, AT + timedelta(days=5)]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("content,at\nx,05/08/2024\n", "line 2: column 'at': '05/08/2024' can be read more"),
        ("content,at\nx,05/08/2024\ny,13/08/2024\nz,08/13/2024\n", "--dates day-first"),
        ("content,at\nx,45420\n", "--dates excel"),
        ("content,at\nx,1.71518E+12\n", "rounded"),
        ("content,at\nx,2024-05-08 13:56 CST\n", "is not a time"),
        ("content,at\nx,2024-05-08 09:00-10:00 CST\n", "is not a time"),
        ("content,at\nx,2024-05-08+02:00\n", "is not a time"),
        ("content,at\nx,0001-01-01T00:00+05:00\n", "is not a time"),
        ("content,date,time\nx,2024-05-08,13:56\n", "--map at=COLUMN"),
        ('content,feedback\nx,"1,234"\n', "decimals or thousands"),
        ("content;feedback\nx;1,5\ny;1.200\n", "line 3: column 'feedback': beside 1,5"),
        ("content;feedback\nx;1.200\ny;1,5\n", "the point in 1.200 may mark thousands"),
        ("```csv\ncontent\nx\n```\n", "Markdown fence"),
        ("content,feedback\nx,great\n", "--map feedback="),
        ("content,user\nhello, world,ana\n", "line 2: the row has 3 cells"),
        ("content,user\nhello\n", "line 2: the row has 1 of"),
        ('content,user\nok,ana\n"open,ana\nmore,bo\n', "line 3: bad quoting"),
        ("content,user\n,ana\n", "line 2: the row has no content"),
        ("content,a,a\nx,1,2\n", "two columns are called 'a'"),
        ("body,who\nx,ana\n", "--map content=COLUMN"),
        ("who,type,body\nana,text,hi\nbo,text,bye\n", "the header may be line 1"),
        (",who,type,body\n0,user,message,hi\n1,bot,message,bye\n", "the header may be line 1"),
        ("user,content\nana,a\ncontent,user\nb,bo\n", "line 3: this is a second header"),
        ("| user | content |\n|---|---|\n| ana | x |\n", "line 2: the row is only a rule"),
        ("content,user\na,1.23457E+15\nb,1.23457E+15\n", "a spreadsheet has rounded"),
        ("id,content,feedback\n1,a,1\n1,a,2\n", "line 3: line 2 has the id '1' too"),
        ('[["user", "content"], ["ana", "hi"]]', "a row must be an object"),
        ('{"columns": ["user", "content"], "data": [["ana", "hi"]]}', "a row must be an object"),
        ('{"content": {"0": "a", "1": "b"}, "tag": {"0": "x", "1": "y"}}', "stored by column"),
        ('{"content": ["a", "b"], "tag": ["x", "y"]}', "stored by column"),
        ('{"message": "ok", "data": [{"content": "a"}]}', "or the rows under 'data'"),
        ('{"user": {"id": "ana"}, "results": [{"content": "a"}]}', "column 'user'"),
        ("text,message\na,b\n", "could each be the field 'content'"),
        ("id,content\n1,a\n1,b\n", "line 3: line 2 has the id '1' too"),
        (CSV.encode("cp1252"), "line 2 of the input is not valid UTF-8"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"PK\x03\x04rest", "save the sheet as CSV"),
        ('{"content": "a", "content": "b"}\n', "appears twice"),
        ('{"content": NaN}\n', "line 1: content is nan"),
        ('{"content": "\\ud83d"}\n', "lone surrogate"),
        ('{"content": "a", "user": ""}\n', "user is empty"),
        ('{"content": "a", "user": true}\n', "not bool"),
        ('{"content": "a", "x": 1, "metadata": {"x": 2}}\n', "a column and a metadata key"),
        ('{"content": "a", "ttl": -1}\n', "ttl must be above 0"),
        ('{"content": "a", "vector": [1, "b"]}\n', "column 'vector'"),
        pytest.param('{"content": ' + "[" * 101 + "]" * 101 + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="very deep"),
        pytest.param(lines({"content": "x" * 2**23}), "8 MiB", id="large"),
        ('[\n{"content": "a"},\n{"content": "b"}\n', "line 4: not JSON"),
        ('[\n{"content": "a"},\n7]', "line 3: a row must be an object"),
    ],
)
def test_a_refusal_names_the_cause(data, said):
    assert said in refusal(data)


def test_every_bad_line_is_counted_and_the_first_are_listed():
    said = refusal('{"content": oops}\n{"content": "good"}\n' + "{}\n" * 30)
    assert "line 1: not JSON" in said
    assert "line 2:" not in said
    assert "line 3: the row has no content" in said
    assert said.endswith("and 11 more")


def test_a_named_encoding_is_used():
    assert read(CSV.encode("cp1252"), encoding="cp1252")[0].content == "Café at noon"


def test_columns_can_be_mapped_and_unmapped():
    (event,) = read("Body,who,id\nhi,ana,7\n", columns={"content": "body", "user": "who", "id": ""})
    assert (event.content, event.scope.user, event.metadata) == ("hi", "ana", {"id": "7"})
    assert "no row has the column 'whom'" in refusal("content,who\nx,a\n", columns={"user": "whom"})
    assert "two fields" in refusal("content,who\nx,a\n", columns={"user": "who", "agent": "who"})


def test_rows_take_the_scope_of_the_import_and_cannot_leave_it():
    ana = Scope("prod", user="ana")
    assert read("content,agent\nx,bot\n", ana)[0].scope == Scope("prod", "ana", "bot")
    assert "line 2: the row's user 'bo' is outside" in refusal("content,user\nx,bo\n", scope=ana)


def test_names_that_look_alike_stay_apart_and_are_pointed_out():
    data = io.BytesIO("content,user\na,Zoé\nb,Zoe\u0301\nc,bo\nd,BO\ne,ana\n".encode())
    with check_file(data, EVERYONE, ReadOptions()) as checked:
        assert len({event.scope.user for event in checked}) == 5
        assert checked.reading.notes == [
            "'Zo\\xe9' and 'Zoe\\u0301' look alike, but are different users",
            "'bo' and 'BO' look alike, but are different users",
        ]


def test_identical_rows_stay_distinct_and_keep_their_ids_when_the_file_grows():
    before = [event.id for event in read("content\nsame\nsame\n")]
    after = [event.id for event in read("content\nnew\nsame\nsame\n")]
    assert len(set(after)) == 3
    assert after[1:] == before


def test_the_same_reply_in_two_transcripts_is_two_messages():
    def ids(*said):
        return [event.id for event in read(lines(*({"role": "user", "content": s} for s in said)))]

    assert ids("Paris?", "ok")[1] != ids("Rome?", "ok")[1]
    assert ids("Paris?", "ok", "thanks")[:2] == ids("Paris?", "ok")


def test_a_transcript_keeps_its_messages_whole():
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": "sunny", "tool_call_id": "1"},
    ]
    transcript = {"id": "c1", "messages": messages, "user_id": "ana"}
    events = read(json.dumps(transcript, indent=1))
    assert [event.content for event in events] == messages
    assert {(e.kind, e.scope) for e in events} == {("message", Scope("default", "ana", None, "c1"))}
    two = read(lines(transcript, transcript | {"id": "c2"}))
    assert [event.scope.conversation for event in two] == ["c1"] * 3 + ["c2"] * 3


def notes_on(data):
    with check_file(io.BytesIO(data.encode()), EVERYONE, ReadOptions()) as checked:
        return "\n".join(checked.reading.notes)


HELLO = {"role": "user", "content": "Hello"}


@pytest.mark.parametrize(
    "data",
    [
        "content,user,user_id\nx,,ana\n",
        lines({"content": "x", "user": None, "user_id": "ana"}),
        lines({"memory": "x", "user_id": "ana", "run_id": None, "session_id": None}),
        lines({"user": "ana", "results": [{"memory": "x", "user": None}]}),
        lines({"user": "bo", "results": [{"memory": "x", "user_id": "ana"}]}),
        lines({"user": "ana", "data": [{"id": "c", "messages": [HELLO]}]}),
    ],
)
def test_a_row_keeps_its_user_wherever_the_file_names_it(data):
    (event,) = read(data)
    assert (event.scope.user, event.metadata) == ("ana", None)


def test_what_stands_beside_a_transcript_gives_way_to_its_messages():
    beside = {"id": "c", "name": "Trip", "created_at": "2020-01-01", "metadata": {"a": 1}}
    data = lines(beside | {"messages": [HELLO | {"timestamp": 1715176560, "metadata": {"b": 2}}]})
    for columns in ({}, {"conversation": "id"}):
        (event,) = read(data, columns=columns)
        assert (event.content, event.at, event.scope.conversation) == (HELLO, AT, "c")
        assert event.metadata == {"a": 1, "b": 2, "transcript_name": "Trip"}


def test_tool_calls_in_a_cell_are_json():
    (event,) = read('role,content,tool_calls\nassistant,,"[{""id"": ""1""}]"\n')
    assert event.content["tool_calls"] == [{"id": "1"}]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("content,user,user_id\na,Jo,1\nb,Jo,2\n", "the user is taken from 'user', and 'user_id'"),
        ("role,content\nuser,hi\nBot,hello\n", "the role 'Bot' is no chat role"),
        (lines({"messages": [HELLO]}, {"messages": [HELLO]}), "not kept apart"),
    ],
)
def test_an_uncertain_reading_is_pointed_out(data, said):
    assert said in notes_on(data)


def test_a_row_that_holds_the_word_text_is_no_header_once_the_column_is_named():
    events = read("who,type,body\nana,text,hi\nbo,text,bye\n", columns={"content": "body"})
    assert [event.content for event in events] == ["hi", "bye"]
    assert len(read("Notes, May\ntext,tag\nhi,a\n", columns={"content": "text"})) == 1


def test_a_role_that_is_no_chat_role_is_metadata():
    (event,) = read("content,role\nOn call,admin\n")
    assert (event.content, event.kind, event.metadata) == ("On call", None, {"role": "admin"})


def test_mem0_output():
    found = {
        "id": "m1",
        "memory": "Likes tea",
        "hash": "abc",
        "metadata": {"topic": "food"},
        "created_at": "2024-05-08T06:56:00-07:00",
        "updated_at": None,
        "user_id": "ana",
        "agent_id": None,
        "run_id": "r1",
    }
    (event,) = read(json.dumps({"results": [found]}))
    assert (event.id, event.content, event.at) == ("m1", "Likes tea", AT)
    assert event.scope == Scope("default", "ana", None, "r1")
    assert event.metadata == {"topic": "food", "hash": "abc"}


def test_an_items_feedback_is_kept_and_its_score_is_not():
    memory, feedback = read(lines({"id": "a", "content": "x", "feedback": -2, "score": 0.5}))
    assert memory.metadata is None
    assert (type(feedback), feedback.id, feedback.weight) == (Improved, "a", -2.0)


@pytest.mark.parametrize("data", ["", "\n\n", "[]", '{"results": []}', "content,user\n"])
def test_a_file_without_rows_holds_nothing(data):
    assert read(data) == []


@pytest.mark.parametrize("shape", ["[{}]", '{{"results": [{}]}}'])
def test_one_long_line_of_json_is_streamed(shape, tmp_path):
    row = json.dumps({"content": "x" * 4000})
    path = tmp_path / "large.json"
    path.write_text(shape.format(",".join([row] * 2000)))
    tracemalloc.start()
    try:
        with check_file(path, EVERYONE, ReadOptions()) as checked:
            assert sum(1 for _ in checked) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 8
    finally:
        tracemalloc.stop()


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(json_values, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_the_chunks_end(values, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK", chunk)
        events = read(json.dumps([{"content": [value]} for value in values], indent=indent))
    assert [event.content for event in events] == [[value] for value in values]


def assert_read_or_refused(raw):
    try:
        events = read(raw)
    except InvalidInput as error:
        assert str(error)
    else:
        assert [event.scope.namespace for event in events] == ["default"] * len(events)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(list(SPELLINGS.values())),
    st.lists(
        st.tuples(
            st.integers(0, 300),
            st.integers(0, 4),
            st.binary(max_size=3) | st.sampled_from([bytes([c]) for c in b'",;[]{}:\\\n\r\0']),
        ),
        max_size=4,
    ),
)
def test_a_damaged_file_is_read_or_refused(sample, edits):
    raw = sample.encode() if isinstance(sample, str) else sample
    for start, length, insert in edits:
        start %= len(raw)
        raw = raw[:start] + insert + raw[start + length :]
    assert_read_or_refused(raw)


FIELDS = "content content_json content_base64 id user kind metadata at expires ttl feedback vector "
FIELDS += "role messages logmem_row key value feedback_id weight note other"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(
        [
            {"content": "x"},
            {"logmem_row": "memory", "content": "x"},
            {"logmem_row": "state", "key": "k", "value": 1},
            {"logmem_row": "feedback", "id": "a", "feedback_id": "f", "weight": 1},
        ]
    ),
    st.dictionaries(
        st.sampled_from(FIELDS.split()),
        json_values | st.floats() | st.text("0123456789-/.:T +eE²", max_size=22),
        max_size=2,
    ),
)
def test_any_value_in_any_field_is_read_or_refused(good, changes):
    assert_read_or_refused(lines(good | changes))


def test_a_column_is_text_until_it_is_given_a_type_and_one_is_suggested():
    data = 'content;Priority;due;tags;zip\na;2;14.03.2025;"[""x""]";01000\nb;1,5;;[];2000\n'
    assert read(data)[0].metadata["Priority"] == "2"
    assert [note.split()[-1] for note in notes_on(data).splitlines()] == [
        *("Priority=number", "due=date")
    ]
    first, second = read(data, types={"priority": "number", "due": "date", "tags": "json"})
    typed = {"Priority": 2, "due": "2025-03-14T00:00:00Z", "tags": ["x"], "zip": "01000"}
    assert (first.metadata, second.metadata["Priority"]) == (typed, 1.5)
    assert "line 2: column 'due'" in refusal(data, types={"due": "number"})
    assert "no row has the metadata column 'size'" in refusal(data, types={"size": "number"})
    assert "must be one of" in refusal(data, types={"due": "time"})
