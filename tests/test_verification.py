"""`verify`, and the stock twin that it compares with."""

import copy
import functools
import signal
import threading
import types

import peft
import pytest
import torch
import transformers
from planted_fault import plant_fault
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import batch, tiny
from torch import nn
from torch.nn.utils import prune

import fasttx
from fasttx import float64
from fasttx.models import root_module
from fasttx.verification import stock_copy

pytestmark = pytest.mark.usefixtures("cpu")
TEXTS = ["The ferry leaves.", "Why does the river run backwards in the spring?", "No."]


def assert_tells_right_from_wrong(monkeypatch, cls, model, *args, **kwargs):
    report = fasttx.verify(model, *args, **kwargs)
    assert report.ok, report
    assert all(c.stock.maximum > 0 for c in report.outputs.values())
    plant_fault(monkeypatch, root_module(model), cls)
    assert not fasttx.verify(model, *args, **kwargs).ok
    return report


def test_a_model_is_left_as_it_was(monkeypatch):
    model = fasttx.accelerate(tiny("GPT2LMHeadModel", resid_pdrop=0.5).train(), skip_padding=True)
    weights = copy.deepcopy(model.state_dict())
    report = assert_tells_right_from_wrong(monkeypatch, transformers.GPT2LMHeadModel, model, **batch())
    assert "logits" in str(report) and model.training and fasttx.explain(model).fused
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_model_that_is_not_accelerated_is_an_error(is_restored):
    for model, args in ((tiny("BertModel"), batch().values()), (nn.LayerNorm(8), [torch.randn(2, 8)])):
        if is_restored:
            fasttx.restore(fasttx.accelerate(model))
        with pytest.raises(ValueError, match=r"no accelerated module.*fasttx\.accelerate"):
            fasttx.verify(model, *args)


def test_the_printed_result_names_what_ran_stock_code():
    model = fasttx.accelerate(tiny("BertModel"))
    assert "Not fused" not in str(fasttx.verify(model, **batch()))
    model.encoder.layer[0].register_forward_hook(lambda *_: None)
    assert "compared with itself:\n  BertModel: encoder.layer.0 has a hook" in str(fasttx.verify(model, **batch()))


def test_a_mask_given_by_position_excuses_only_skipped_padding():
    model, inputs = fasttx.accelerate(tiny("BertModel"), skip_padding=True), batch()
    assert not model(**inputs).last_hidden_state[1, -1].any()
    assert fasttx.verify(model, inputs["input_ids"], inputs["attention_mask"]).ok


def test_a_sentence_transformer_takes_texts_or_features(folders, monkeypatch):
    model = fasttx.accelerate(SentenceTransformer(folders["bert"], device="cpu"))
    assert "sentence_embedding" in fasttx.verify(model, dict(model.preprocess(TEXTS))).outputs
    with pytest.raises(ValueError, match="no floating-point tensor"):
        fasttx.verify(model, [])
    assert fasttx.verify(model, TEXTS[0], normalize_embeddings=True).ok
    report = assert_tells_right_from_wrong(monkeypatch, transformers.BertModel, model, TEXTS, batch_size=2)
    assert list(report.outputs) == ["embeddings"]


def test_a_cross_encoder_takes_pairs(folders, monkeypatch):
    model, pairs = (
        fasttx.accelerate(CrossEncoder(folders["bert"], device="cpu")),
        [(a, b) for a in TEXTS for b in TEXTS],
    )
    half = fasttx.verify(copy.deepcopy(model).bfloat16(), pairs).outputs["scores"]
    assert half.ok and half.allowed.maximum - 2 * half.stock.maximum > 2**-9
    assert_tells_right_from_wrong(monkeypatch, transformers.BertForSequenceClassification, model, pairs)


@pytest.mark.parametrize(
    ("task", "folder", "inputs", "options"),
    [
        ("text-classification", "bert", TEXTS, {"batch_size": 2}),
        ("fill-mask", "bert", "The [MASK] leaves.", {"top_k": 2}),
        ("feature-extraction", "bert", TEXTS, {}),
        ("text-generation", "gpt2", TEXTS[1], {"max_new_tokens": 3}),
    ],
)
def test_a_pipeline_takes_its_usual_inputs(folders, monkeypatch, task, folder, inputs, options):
    pipeline = transformers.pipeline(task, folders[folder], device="cpu")
    model, cls = pipeline.model, type(pipeline.model)
    fasttx.accelerate(pipeline, skip_padding=True)
    assert_tells_right_from_wrong(monkeypatch, cls, pipeline, inputs, **options)
    assert pipeline.model is model and "generate" not in vars(model)


def test_a_pipeline_that_generates_with_an_encoder_and_a_decoder(folders):
    sizes = {"d_model": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["bert"])
    config = transformers.T5Config(vocab_size=len(tokenizer), d_ff=32, decoder_start_token_id=0, **sizes)

    class Translation:
        model = transformers.T5ForConditionalGeneration(config)

        def __call__(self, texts):
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            options = {"max_new_tokens": 3, "num_beams": 2, "num_return_sequences": 2}
            return self.model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)

    report = fasttx.verify(fasttx.accelerate(Translation()), TEXTS)
    assert report.ok and {"logits", "encoder_last_hidden_state"} <= set(report.outputs), report


def test_a_pipeline_takes_a_generator_or_its_models_tensors(folders):
    pipeline = fasttx.accelerate(transformers.pipeline("text-classification", folders["bert"], device="cpu"))
    assert fasttx.verify(pipeline, (text for text in TEXTS)).ok
    assert fasttx.verify(pipeline, **batch()).ok


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, use_dora=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "dora", "prompt"],
)
def test_a_peft_model(config):
    model = fasttx.accelerate(peft.get_peft_model(tiny("LlamaForCausalLM"), config), skip_padding=True)
    report = fasttx.verify(model, *batch().values())
    assert report.ok and report.outputs["logits"].stock.maximum < 1e-4, report


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_dynamically_quantised_linears(monkeypatch):
    model = fasttx.accelerate(torch.ao.quantization.quantize_dynamic(tiny("BertModel"), {nn.Linear}))
    report = fasttx.verify(model, **batch())
    assert report.ok and 1e-4 < report.outputs["last_hidden_state"].stock.rms < 0.1, report
    plant_fault(monkeypatch, model, transformers.BertModel, factor=1.2)
    assert not fasttx.verify(model, **batch()).ok


def test_weights_with_no_float64_form_are_named():
    class Packed(nn.Parameter):
        pass

    model = fasttx.accelerate(tiny("BertModel"))
    model.pooler.dense.weight = Packed(torch.zeros(64, 32, dtype=torch.uint8), requires_grad=False)
    with pytest.raises(ValueError, match=r"quantised weights of pooler\.dense"):
        fasttx.verify(model, **batch())


def test_a_model_that_cannot_run_in_float64_says_so():
    model, outside = fasttx.accelerate(tiny("BertModel")), nn.Linear(64, 64)
    model.pooler.register_forward_hook(lambda module, args, output: outside(output))
    with pytest.raises(ValueError, match="needs the model in float64"):
        fasttx.verify(model, **batch())


def test_a_model_that_cannot_be_copied_says_so():
    model = fasttx.accelerate(tiny("BertModel"))
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"stock copy of BertModel.*lock"):
        fasttx.verify(model, **batch())


def in_a_closure(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs)


def in_a_default(module):
    module.forward = lambda *args, forward=module.forward, **kwargs: forward(*args, **kwargs)


def in_a_global(module):
    module.forward = eval(
        "lambda *args, **kwargs: saved['forward'](*args, **kwargs)", {"saved": {"forward": module.forward}}
    )


def in_a_partial(module):
    module.forward = functools.partial(type(module).forward, module)


def in_an_attribute(module):
    module.saved_forward = module.forward
    module.forward = types.MethodType(lambda self, *args, **kwargs: self.saved_forward(*args, **kwargs), module)


def in_an_object(module):
    class Wrapper:
        def __call__(self, *args, **kwargs):
            return self.forward(*args, **kwargs)

    wrapper = Wrapper()
    wrapper.forward, module.forward = module.forward, wrapper


def compiled(module):
    module.forward = torch.compile(module.forward, backend="eager")


def hook_that_calls_a_part(module):
    dense = module.pooler.dense
    module.pooler.register_forward_hook(lambda _, args, output: dense(output) + dense.weight[0])


def pruned(module):
    prune.l1_unstructured(module.pooler.dense, "weight", 0.5)


@pytest.mark.parametrize("accelerate_first", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        in_a_closure,
        in_a_default,
        in_a_global,
        in_a_partial,
        in_an_attribute,
        in_an_object,
        compiled,
        hook_that_calls_a_part,
        pruned,
    ],
)
def test_the_twin_of_a_changed_model_is_stock_and_its_own(change, accelerate_first):
    model, inputs = tiny("BertModel"), batch()
    stock = copy.deepcopy(model).double()
    change(stock)
    steps = [change, functools.partial(fasttx.accelerate, skip_padding=True)]
    for step in steps[:: -1 if accelerate_first else 1]:
        step(model)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(stock_copy(model).double()(**inputs).to_tuple(), stock(**inputs).to_tuple())
    assert next(model.parameters()).dtype == torch.float32


def test_the_twin_of_a_subclass_runs_its_code_on_torchs(monkeypatch):
    class Doubled(fasttx.nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    monkeypatch.setattr(fasttx.nn.LayerNorm, "forward", lambda self, x: x)
    model, x = nn.Sequential(Doubled(8), fasttx.nn.LayerNorm(8)), torch.randn(4, 8)
    norm = nn.LayerNorm(8)
    assert torch.equal(stock_copy(model)(x), norm(2 * norm(x)))
    assert not fasttx.verify(model, x).ok


def test_the_twin_shares_the_weights_and_their_ties():
    model = fasttx.accelerate(tiny("GPT2LMHeadModel"))
    twin = stock_copy(model)
    assert twin.lm_head.weight is twin.transformer.wte.weight is not model.lm_head.weight
    assert twin.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr() and not fasttx.explain(twin).fused


def test_the_exact_answer_is_finite_where_eager_attention_sees_no_key(cpu):
    report = fasttx.verify(fasttx.accelerate(tiny("Gemma2Model", attn_implementation="eager")), **batch(cpu, "left"))
    assert report.ok and not report.fallbacks, report


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_ctrl_c_leaves_no_mode_entered(cpu, monkeypatch, method):
    """The signal arrives when the float64 run's mode is on the stack, and no `with` block covers it."""
    original = getattr(torch.overrides.TorchFunctionMode, method)

    def call_with_signal(mode, *args):
        if method == "__exit__":
            signal.raise_signal(signal.SIGINT)
        original(mode, *args)
        if method == "__enter__":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(float64._SoftmaxInFloat64, method, call_with_signal)
    model = fasttx.accelerate(torch.nn.LayerNorm(4))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fasttx.verify(model, torch.randn(2, 4))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not torch.overrides._get_current_function_mode_stack()
    assert model.training and torch.is_grad_enabled() and torch.backends.cuda.flash_sdp_enabled()
