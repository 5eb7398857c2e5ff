import json
import re

import pytest

from fusewire.bench import text
from fusewire.bench.errors import UsageError
from fusewire.bench.files import chats

PAIRS = [("Wie spät, bitte?", 'Say "noon";\nor twelve.'), ("1+1", "2")]
TURNS = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in PAIRS]
TABLE = 'prompt,completion\n"Wie spät, bitte?","Say ""noon"";\nor twelve."\n1+1,2\n'
GOOD = '{"prompt": "a", "completion": "b"}\n'


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


FORMS = {
    "messages": lines({"messages": turns, "id": 7} for turns in TURNS),
    "pairs": lines({"prompt": a, "completion": b} for a, b in PAIRS),
    "pairs of messages": lines({"prompt": turns[:1], "completion": turns[1:]} for turns in TURNS),
    "alpaca": lines({"Instruction": a, "input": "", "output": b} for a, b in PAIRS),
    "sharegpt": lines(
        {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in PAIRS
    ),
    "array": json.dumps([{"messages": turns} for turns in TURNS], indent=2),
    "array on one line": json.dumps([{"messages": turns} for turns in TURNS]),
    "title and blank lines": "My chats\n\n" + lines({"messages": turns} for turns in TURNS).replace("\n", "\n\n"),
    "csv": TABLE,
    "csv in a fence": f"```csv\n{TABLE}```\n",
    "csv from a spreadsheet": "\ufeffChats;\r\n;\r\n Prompt ;COMPLETION\r\n"
    + "".join(f"{a};{quoted(b)}\r\n;\r\n" for a, b in PAIRS),
    "tabs": "id\tcompletion\tprompt\n" + "".join(f"1\t{quoted(b)}\t{a}\n" for a, b in PAIRS),
    "messages in a cell": "messages\n" + "".join(quoted(json.dumps(turns)) + "\n" for turns in TURNS),
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "data").write_bytes(content.encode(encoding))
        return chats.read(tmp_path / "data")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_conversations(read, form, encoding):
    found = read(FORMS[form].removeprefix("\ufeff" * (encoding == "utf-16")), encoding)
    assert [[{key: turn[key] for key in ("role", "content")} for turn in chat.messages] for chat in found] == TURNS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '\n{"prompt": "a", "completion": "b"\n' + GOOD, "line 3: the JSON is broken"),
        ("{prompt: 'a'}\n" + GOOD, "line 1: the JSON is broken"),
        (GOOD + "stray words\n" + GOOD, "line 2: the JSON is broken at 'stray words"),
        (GOOD + '["a", "b"]', "line 2: a record must be an object"),
        (GOOD + '{"text": "a"}', "line 2: it needs messages, or prompt and completion, and has text"),
        (GOOD + '{"prompt": "a", "completion": null}', "line 2: the completion must be text, got null"),
        (GOOD + '{"prompt": "a", "completion": NaN}', "line 2: the completion must be text, got NaN"),
        (GOOD + '{"prompt": "a", "Prompt": "c", "completion": "b"}', "line 2: the key 'Prompt' stands twice"),
        (GOOD + '{"prompt": "a", "answer": "c", "output": "b"}', "line 2: output and answer both give the completion"),
        (GOOD + '{"messages": [{"role": "bot", "content": "a"}]}', "line 2: message 1: the role must be"),
        (GOOD + '{"messages": [{"role": "user", "content": "a"}]}', "line 2: it has no answer"),
        (GOOD + '{"messages": "hello"}', "line 2: messages must be a list"),
        (GOOD + '{"messages": ' + "[" * 100_000, "line 2: the JSON is nested too deeply"),
        (f"[\n{GOOD},\n{GOOD}", "line 4: the file ends after this record"),
        (f'{{"data": [\n{GOOD}]}}', "line 1: it needs messages, or prompt and completion, and has data"),
        (TABLE + "a,b, and c\n", "line 5: it has 3 cells, and the header 2"),
        ("Title\n" + TABLE + "a,\n", "line 6: the completion is empty"),
        (TABLE + 'a,"b\nc,d\n', "line 5: its quotes are broken"),
        ("prompt,Prompt,completion\na,b,c\n", "line 1: Prompt stands twice"),
        ("prompt,completion\n", "has no records"),
        ("text,label\na,1\n", "neither JSON records nor a header"),
        ("", "neither JSON records nor a header"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_record_is_named_by_its_line(read, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(content)


def test_another_encoding_and_a_large_file_are_refused(read, tmp_path):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read(TABLE, "cp1252")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(UsageError, match="limit of 64 MiB"):
        chats.read(tmp_path / "large")


def test_text_points_chat_records_to_data_and_reads_other_json(tmp_path):
    path = tmp_path / "data.jsonl"
    for form in ("messages", "pairs", "array"):
        path.write_text(FORMS[form])
        with pytest.raises(UsageError, match="pass it as --data"):
            text.read(path)
    path.write_text('{"city": "Oslo"}\n')
    assert "Oslo" in text.read(path)
