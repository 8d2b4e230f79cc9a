"""What earlier releases saved still opens, and the programs in their docs still run. Both come from git's history."""

import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import fasttx

pytestmark = [pytest.mark.slow, pytest.mark.newest_only]
ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "bd31e6d"
PROGRAM_COUNTS = {FIRST_RELEASE: 6, "6158fd6": 13}  # in the docs of each commit
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

SAVE = """
import copy, importlib.util, sys, torch, transformers, fasttx
from sentence_transformers import SentenceTransformer
from tiny_models import batch, tiny

assert fasttx.__file__.startswith(sys.argv[1])
t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=101, d_model=16, d_ff=16, num_layers=1)).eval()
qwen = transformers.Qwen3Config(vocab_size=101, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
vectors = {"src": torch.randn(3, 20, 8), "src_key_padding_mask": batch()["attention_mask"] == 0}
sentences = SentenceTransformer(sys.argv[2], device="cpu")
cases = [
    (fasttx.accelerate(tiny("BertForSequenceClassification")), batch()),
    (fasttx.accelerate(tiny("GPT2LMHeadModel"), skip_padding=True, loss_only=True, graphs=False), batch()),
    (fasttx.accelerate(t5), batch()),
    (fasttx.accelerate(torch.nn.TransformerEncoder(layer, 1), skip_padding=True), vectors),
    (fasttx.nn.TransformerEncoder(layer, 1), vectors),
    (fasttx.accelerate(sentences), {"input": sentences.preprocess(["Hi."])}),
    (fasttx.accelerate(transformers.Qwen3ForCausalLM(qwen).eval()), batch()),
]
if importlib.util.find_spec("own_modules"):  # the first release rewrote no user-defined module
    import own_modules

    cases.append((fasttx.accelerate(own_modules.Derived()), {"x": own_modules.inputs()}))
with torch.no_grad():
    saved = [(m, inputs, fasttx.verification.named_tensors(m(**copy.deepcopy(inputs)))) for m, inputs in cases]
torch.save(saved, sys.argv[3])
"""


@pytest.fixture(scope="module", params=PROGRAM_COUNTS)
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def release(commit, tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def test_its_pickled_models_open_and_run_fused(cpu, commit, release, folders, tmp_path):
    paths = os.pathsep.join(str(release / name) for name in ("", "kernels", "tests", "tests/support"))
    command = [sys.executable, "-c", SAVE, release, folders["bert"], tmp_path / "models.pt"]
    # The archive has no built extension, and the installed one has another interface.
    subprocess.run(command, check=True, cwd=release, env=ENVIRONMENT | {"PYTHONPATH": paths, "FASTTX_CPU": "none"})
    saved = torch.load(tmp_path / "models.pt", weights_only=False)
    for model, inputs, expected in saved:
        with torch.no_grad():
            torch.testing.assert_close(fasttx.verification.named_tensors(model(**inputs)), expected)
        if commit == FIRST_RELEASE and "Qwen3" in type(model).__name__:  # it had no family then
            assert "call accelerate again" in fasttx.explain(model).fallbacks[0]
            torch.testing.assert_close(fasttx.accelerate(model)(**inputs).logits, expected["logits"])
        explanation = fasttx.explain(model)
        assert explanation.fused and not explanation.fallbacks, explanation
    state = saved[1][0]._fasttx
    assert (state.skip_padding, state.loss_only, state.use_graphs) == (True, True, False)


@pytest.mark.checkpoint
def test_the_programs_in_its_docs_run(commit, release, tmp_path):
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    programs = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len(programs) == PROGRAM_COUNTS[commit]
    subprocess.run([sys.executable, "-c", "\n".join(programs)], check=True, cwd=tmp_path, env=ENVIRONMENT)
