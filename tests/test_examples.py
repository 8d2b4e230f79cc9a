"""Each example at a tiny size, and each snippet in the docs."""

import re
import runpy
from pathlib import Path

import pytest

import fasttx
from fasttx.adapters.families import FAMILIES

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("fast_device")]
ROOT = Path(__file__).parents[1]
TEXTS = Path(fasttx.__file__).with_name("sample.txt").read_text().splitlines()
FILES = {
    "text": "\n".join(TEXTS * 3),
    "masked": "The [MASK] leaves at seven.\r\nWhy does the [MASK] run?\r\n",
    "labelled": "\ufeffsentence\tlabel\n" + "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(TEXTS)),
    "pairs": "".join(
        f'"{a}","{b}",{i % 5}.5\n' for i, (a, b) in enumerate(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
    ),
}
SMALL = "--steps 3 --batch-size 4 --heads 1 --layers 1"
RUNS = {
    "fill_mask {masked} --model {bert}": r"run\?\n  .*%",
    f"pretrain_bert {{text}} {SMALL}": r"chosen tokens \d.*next sentence \d",
    "finetune_bert {labelled} {labelled} --header --model {bert} --steps 2": r"accuracy \d.* on 12 sentences",
    f"train_gpt {{text}} {SMALL}": r"GPT \d+\.\d, trigram \d+\.\d",
    f"port_gpt {{text}} {SMALL}": r"(?s)Attention: F.scaled_dot.*stock: (\d\.\d+)\n.*accelerated: \1\n.*ported: \1\n",
    "stream_text Bread --model {gpt2} --tokens 5": r"^Bread.",
    f"translate {{text}} {{text}} {{masked}} {{masked}} {SMALL}": r"BLEU \d",
    "search {pairs} --model {bert} --query ferry": r"TF-IDF +Spearman .*ferry leaves.*\nembeddings",
    "plots --model {bert} --out {out}": r"wrote",
}
MISTAKES = {
    "finetune_bert {labelled} {labelled}": "line 1: .* pass --header",
    "search {text}": "line 1: expected sentence, sentence, score",
    "translate {text} {masked} {text} {text}": "has 36 lines, but .* has 2",
    "train_gpt {masked}": "too short",
    "port_gpt {masked}": "too short",
    "fill_mask {text} --model {bert}": r"needs one \[MASK\]",
    "pretrain_bert {out}": "cannot read",
}


@pytest.fixture
def run(folders, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "utf-8")
    monkeypatch.syspath_prepend(ROOT / "examples")

    def call(command):
        words = [
            word.format(**folders, **{name: tmp_path / name for name in FILES}, out=tmp_path / "plot.png")
            for word in command.split()
        ]
        monkeypatch.setattr("sys.argv", words)
        runpy.run_module(words[0], run_name="__main__")

    return call


def test_no_example_is_left_out():
    assert {command.split()[0] for command in RUNS} == {path.stem for path in ROOT.glob("examples/*.py")} - {"common"}


@pytest.mark.parametrize("command", RUNS, ids=lambda command: command.split()[0])
def test_examples(run, capsys, command):
    run(command)
    assert re.search(RUNS[command], capsys.readouterr().out)


@pytest.mark.parametrize("command", MISTAKES, ids=lambda command: command.split()[0])
def test_mistakes_are_named(run, command):
    with pytest.raises(SystemExit, match=MISTAKES[command]):
        run(command)


SNIPPETS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.checkpoint
@pytest.mark.parametrize("page", [page for page, blocks in SNIPPETS.items() if blocks])
def test_docs_snippets(page, request):
    known, scope = dict(FAMILIES), {}
    request.addfinalizer(lambda: (FAMILIES.clear(), FAMILIES.update(known)))
    for block in SNIPPETS[page]:
        exec(block, scope)
    assert "fasttx" in scope


@pytest.mark.parametrize(
    "text",
    [
        'a, b\t1\n"c" d\t0\n',
        '"a, b"\t"1"\r\n"""c"" d"\t"0"\r\n\t\r\n',
        '\ufeff"a, b", 1\n\n"""c"" d",0,\n',
        'a, b;1\n"""c"" d";0',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    rows = runpy.run_path(ROOT / "examples/common.py")["read_table"](tmp_path / "table", ["sentence", "label"], False)
    assert [cells for _, cells in rows] == [["a, b", "1"], ['"c" d', "0"]]


def read_text_as_table(tmp_path, text, columns):
    (tmp_path / "table").write_text(text)
    rows = runpy.run_path(ROOT / "examples/common.py")["read_table"](tmp_path / "table", columns, True)
    return [cells for _, cells in rows]


@pytest.mark.parametrize(
    "text",
    [
        "sentence,label\na,1\nb,0",
        "label,sentence\n1,a\n0,b",
        "Sentiment;Review Text\n1;a\n0;b",
        "LABEL\ttweet\n1\ta\n0\tb",
        "stars,text\n1,a\n0,b",
    ],
)
def test_header_names_give_the_column_order(tmp_path, text):
    assert read_text_as_table(tmp_path, text, ["sentence", "label"]) == [["a", "1"], ["b", "0"]]


@pytest.mark.parametrize("header", ["score,sentence1,sentence2", "similarity,a,b", "y,sentence_A,sentence_B"])
def test_columns_of_one_kind_keep_their_order(tmp_path, header):
    rows = read_text_as_table(tmp_path, f"{header}\n4.5,a,b\n1,c,d", ["sentence", "sentence", "score"])
    assert rows == [["a", "b", "4.5"], ["c", "d", "1"]]


@pytest.mark.parametrize("header", ["x,y", "label,class", "text,sentence", "a fine film,1"])
def test_an_ambiguous_header_is_an_error(tmp_path, header):
    with pytest.raises(SystemExit, match="line 1: cannot tell the columns from the header"):
        read_text_as_table(tmp_path, f"{header}\na,1\nb,0", ["sentence", "label"])


def test_numbered_columns_are_ordered_by_number(tmp_path):
    rows = read_text_as_table(tmp_path, "score,sentence2,sentence1\n4,b,a\n1,d,c", ["sentence", "sentence", "score"])
    assert rows == [["a", "b", "4"], ["c", "d", "1"]]
