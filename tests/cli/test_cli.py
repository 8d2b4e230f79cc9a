"""`fasttx check`."""

import json
import runpy
import shutil
import sys
import types

import peft
import pytest
import torch
import transformers
from planted_fault import plant_fault
from sentence_transformers import SentenceTransformer
from tiny_models import tiny

import fasttx
from fasttx.cli import check, main
from fasttx.cli.loading import load
from fasttx.cli.texts import read_texts

pytestmark = pytest.mark.usefixtures("fast_device")


def test_a_report_to_read(folders, capsys):
    assert main(["check", folders["gpt2"], "--dtype", "float32"]) == 0
    out, progress = capsys.readouterr()
    assert all(part in out for part in ("generation loop", "skip_padding=True", "the same as stock's", "\nOK\n"))
    assert "... timing" in progress and "Not fused" not in out


def test_json_on_the_users_text(folders, tmp_path, capsys):
    (tmp_path / "text").write_text("The ferry leaves.\n\nWhy does the river run backwards?\n")
    assert (
        main(
            ["check", folders["bert"], "--text", str(tmp_path / "text"), "--json", "--dtype", "bf16", "--device", "cpu"]
        )
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["dtype"], report["shape"][0], report["explanation"]["fallbacks"]) == (
        True,
        "bfloat16",
        2,
        [],
    )


def test_an_error_that_is_too_large(folders, capsys, monkeypatch):
    plant_fault(monkeypatch, fasttx.accelerate(tiny("BertForMaskedLM")), transformers.BertForMaskedLM)
    assert main(["check", folders["bert"]]) == 1
    assert "TOO LARGE" in capsys.readouterr().out


@pytest.mark.parametrize(("fasttx_time", "expected_count"), [(1.0, 0), (2.0, 0), (2.25, 2)])
def test_a_slowdown_gets_a_remark(folders, capsys, monkeypatch, fasttx_time, expected_count):
    times = {"stock": 2.0, "default": fasttx_time, "skip_padding": 1.0}
    monkeypatch.setattr(check, "_milliseconds", lambda calls, device: {name: times[name] for name in calls})
    assert main(["check", folders["gpt2"], "--dtype", "fp32"]) == 0
    out = capsys.readouterr().out
    assert out.count("Note: ") == out.count("default options was slower than stock in this run, at 0.89x")
    assert out.count("Note: ") == expected_count


@pytest.mark.parametrize("is_tie", [False, True])
def test_differing_tokens_are_shown_with_the_reason(folders, capsys, monkeypatch, is_tie):
    """The fourth new token of the accelerated model is replaced by one that ties with stock's, or by the worst."""

    def generate_wrong_token(model, **kwargs):
        output = type(model).generate(model, **kwargs, return_dict_in_generate=True, output_logits=True)
        logits = output.logits[3][0]
        best, token = int(logits.argmax()), int(logits.argmin())
        if is_tie:  # the stock model shares this weight
            model.lm_head.weight.data[-1] = model.lm_head.weight.data[best]
            token = len(logits) - 1
        output.sequences[0, 3 - check.NEW_TOKENS] = token
        return output.sequences

    def run_generation(models, prompt, *args, original=check._generation):
        monkeypatch.setattr(models["default"], "generate", types.MethodType(generate_wrong_token, models["default"]))
        return original(models, prompt, *args)

    monkeypatch.setattr(check, "_generation", run_generation)
    monkeypatch.setattr(check, "_milliseconds", lambda calls, device: dict.fromkeys(calls, 1.0))
    assert main(["check", folders["gpt2"], "--dtype", "fp32"]) == (0 if is_tie else 1)
    out = capsys.readouterr().out
    assert "stock's text: " in out and "new token 4 is " in out
    assert ("within the rounding error" if is_tie else "TOO LARGE for a rounding error") in out


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "class_name", "task_type"),
    [
        ("gpt2", "GPT2LMHeadModel", "CAUSAL_LM"),
        ("gpt2", "GPT2ForSequenceClassification", "SEQ_CLS"),
        ("bert", "BertForSequenceClassification", "SEQ_CLS"),
        ("bert", "BertModel", None),
    ],
)
def test_a_peft_adapter_runs_on_its_base_model(folders, tmp_path, capsys, name, class_name, task_type):
    getattr(transformers, class_name).from_pretrained(folders[name]).save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(folders[name]).save_pretrained(tmp_path / "base")
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    base = getattr(transformers, class_name).from_pretrained(str(tmp_path / "base"), **options)
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=task_type, init_lora_weights=False)).eval()
    adapted.save_pretrained(directory := str(tmp_path / "adapter"))
    input_ids = torch.tensor([[5, 9, 17]])
    torch.testing.assert_close(
        load(directory, torch.float32, torch.device("cpu")).model(input_ids)[0], adapted(input_ids)[0]
    )
    assert main(["check", directory, "--dtype", "fp32"]) == 0
    out = capsys.readouterr().out
    assert "(PeftModel" in out and "projections (in part)" in out

    shutil.rmtree(tmp_path / "base")
    assert main(["check", directory]) == 2 and "cannot find the base model" in capsys.readouterr().err


def test_a_sentence_model_runs_as_one_where_it_can(folders, tmp_path, capsys, monkeypatch):
    SentenceTransformer(folders["bert"]).save(str(tmp_path), create_model_card=False)
    assert main(["check", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert all(part in out for part in ("(SentenceTransformer)", "embeddings: ", "Encoding")) and "pip" not in out
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert main(["check", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "(BertModel)" in out and "pip install sentence-transformers" in out


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["check", "models/absent"]) == 2
    assert "there is no such folder, and from the hub: " in capsys.readouterr().err


def test_python_dash_m(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fasttx", "check", "./absent"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("fasttx", run_name="__main__")
    assert "fasttx: there is no folder ./absent" in capsys.readouterr().err


@pytest.mark.parametrize("data", [b"\xef\xbb\xbfone\r\ntwo words\r\n\r\n", b"\n one \rtwo words", b"one\ntwo words"])
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_texts(tmp_path / "text", 16) == ["one", "two words"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check {tmp}", "has no config.json"),
        ("check {tmp}/no/such/model", "there is no folder"),
        ("check ./absent", "there is no folder"),
        ("check {bert}/config.json", "is a file"),
        ("check {tmp}/weights", "has no tokenizer files"),
        ("check {bert} --text {tmp}/absent", "No such file"),
        ("check {bert} --text {tmp}", "Is a directory"),
        ("check {bert} --text {tmp}/blank", "has no text"),
        ("check {bert} --text {tmp}/utf16", "not UTF-8"),
        ("check {bert} --text {tmp}/utf16le", "NUL characters"),
        ("check {bert} --device cuda:99", "cannot use the device"),
        ("bench --only nothing", "in its name"),
        ("bench --save {tmp}/blank", "not a file of results"),
    ],
)
def test_a_mistake_gets_one_line(folders, tmp_path, capsys, arguments, message):
    (tmp_path / "blank").write_text(" \n\n")
    (tmp_path / "utf16").write_text("text", encoding="utf-16")
    (tmp_path / "utf16le").write_text("one\ntwo\n", encoding="utf-16-le")
    shutil.copytree(folders["bert"], tmp_path / "weights", ignore=shutil.ignore_patterns("tokenizer*"))
    assert main([word.format(tmp=tmp_path, **folders) for word in arguments.split()]) == 2
    out, err = capsys.readouterr()
    (line,) = (line for line in err.splitlines() if not line.startswith("..."))
    assert out == "" and line.startswith("fasttx: ") and message in line
