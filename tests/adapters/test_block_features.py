"""What the newer families add to the block, on every back end and in every mode."""

import copy

import pytest
import torch
import transformers
from tiny_models import (
    CONFIGS,
    assert_fused,
    assert_same_gradients,
    assert_same_outputs,
    base_name,
    batch,
    computed_tokens,
    run_all,
    tiny,
    token_labels,
    trio,
)

import fasttx
from fasttx.runtime.state import state_of

# Between them these have every feature.
WITH_LOSSES = [
    "MPNetForMaskedLM",
    "DebertaV2ForMaskedLM",
    "AlbertForMaskedLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "GPTNeoXForCausalLM",
    "Phi3ForCausalLM",
]
SHORT = (11, 4, 8)


def loss_and_backward(model, inputs):
    loss = model(**inputs).loss
    loss.backward()
    return loss


def with_labels(inputs):
    return inputs | {"labels": token_labels(inputs, share=0.4)}


@pytest.mark.parametrize("name", WITH_LOSSES)
def test_gradients_keep_the_bound(device, name):
    models = trio(tiny(name, device).train(), skip_padding=True, loss_only=True)
    run_all(models, with_labels(batch(device, lengths=SHORT)), loss_and_backward)
    assert_same_gradients(models)
    assert_fused(models[0])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", WITH_LOSSES)
def test_bf16_keeps_the_bound(fast_device, name, autocast):
    models = trio(tiny(name, fast_device, use_cache=False).to(torch.float32 if autocast else torch.bfloat16))

    def step(model, inputs):
        with torch.autocast(fast_device, torch.bfloat16, autocast):
            output = model(**inputs)
        output.loss.backward()
        return {"logits": output.logits}

    inputs = with_labels(batch(fast_device, "left"))
    assert_same_outputs(run_all(models, inputs, step))
    assert_same_gradients(models)
    with torch.no_grad(), torch.autocast(fast_device, torch.bfloat16, autocast):
        assert_same_outputs(run_all(models, batch(fast_device), lambda model, inputs: model(**inputs).logits))
    assert_fused(models[0])


@pytest.mark.parametrize(("gradients", "hidden_states"), [(False, False), (True, False), (True, True)])
def test_a_half_precision_stream_keeps_branches_that_are_small_beside_it(device, gradients, hidden_states):
    """Every branch adds 0.5 to a feature that holds 256, where bf16's step is 2."""
    model = tiny("GPT2Model", device, use_cache=False).bfloat16()
    model.ln_f = torch.nn.Identity()
    model.wte.weight.data[:, 0], model.wpe.weight.data[:, 0] = 256, 0
    for projection in (part.c_proj for layer in model.h for part in (layer.attn, layer.mlp)):
        projection.weight.data[:, 0], projection.bias.data[0] = 0, 0.5
    with torch.set_grad_enabled(gradients):
        states = fasttx.accelerate(model)(**batch(device, lengths=(3,)), output_hidden_states=hidden_states)[0]
    assert states.dtype == torch.bfloat16 and states[..., 0].tolist() == [[258] * 3]


@pytest.mark.parametrize("prefix", CONFIGS)
@torch.no_grad()
def test_every_family_skips_padding_in_one_recorded_program(cpu, prefix):
    models = trio(tiny(base_name(prefix), use_cache=False), skip_padding=True)
    for lengths in ((3, 1), (20, 7, 13), (70, 33)):
        inputs = batch(lengths=lengths)
        assert_same_outputs(run_all(models, inputs), inputs["attention_mask"].bool())
    assert computed_tokens(models[0]) == 147
    assert len(state_of(models[0]).reading.description().stack.programs) == (2 if prefix == "DebertaV2" else 1)


@pytest.mark.newest_only
@pytest.mark.parametrize("prefix", ["MPNet", "DebertaV2", "Gemma3"])
@torch.no_grad()
def test_a_graph_serves_them(graphs, prefix):
    models = trio(tiny(base_name(prefix), graphs, use_cache=False), skip_padding=True)
    for lengths in ((5, 3), (4, 6), (2, 7)):
        inputs = batch(graphs, lengths=lengths)
        assert_same_outputs(run_all(models, inputs), inputs["attention_mask"].bool())
    assert len(state_of(models[0]).reading.graphs) == 1


@pytest.mark.parametrize("prefix", ["MPNet", "DebertaV2", "Gemma2", "Albert"])
@pytest.mark.parametrize("padding", ["right", "left"])
@torch.no_grad()
def test_hidden_states_attentions_and_tuples(cpu, prefix, padding):
    model = tiny(base_name(prefix), attn_implementation="eager", use_cache=False)
    if prefix == "MPNet":
        model.pooler = None  # its tuple then holds None
    models, inputs = trio(model), batch(cpu, padding) | {"output_hidden_states": True, "output_attentions": True}
    for return_dict in (True, False):
        assert_same_outputs(run_all(models, inputs | {"return_dict": return_dict}))
    assert_fused(models[0])


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DebertaV2Model", {"share_att_key": False}),
        ("DebertaV2Model", {"pos_att_type": ["c2p"], "norm_rel_ebd": "none"}),
        ("DebertaV2Model", {"pos_att_type": ["p2c"], "position_buckets": -1, "max_relative_positions": 7}),
        ("DebertaV2Model", {"position_buckets": 64, "max_relative_positions": 200}),
        ("DebertaV2Model", {"relative_attention": False, "position_biased_input": True, "type_vocab_size": 2}),
        ("DebertaV2Model", {"conv_kernel_size": 3}),
        ("DebertaV2ForMaskedLM", {"legacy": False}),
        ("Gemma3TextModel", {"use_bidirectional_attention": True}),
        ("AlbertModel", {"num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2}),
        ("ElectraModel", {"embedding_size": 64}),
        ("GPTNeoXModel", {"use_parallel_residual": False}),
        ("Gemma2Model", {"attn_logit_softcapping": None}),
        ("Qwen3Model", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("EuroBertForSequenceClassification", {"classifier_pooling": "bos"}),
        ("MPNetModel", {"max_position_embeddings": 200}),
    ],
    ids=str,
)
@torch.no_grad()
def test_other_configs(cpu, name, config):
    models = trio(tiny(name, **config))
    for lengths in ((3, 2), (30, 9), (models[1].config.max_position_embeddings - 2,)):
        assert_same_outputs(run_all(models, batch(lengths=lengths)))
    assert_fused(models[0])


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("DebertaV2Model", {"conv_kernel_size": 3, "num_hidden_layers": 1}, "convolution"),
        ("DebertaV2Model", {"position_buckets": 7}, "position_buckets is odd"),
        ("DebertaV2Model", {"embedding_size": 32}, "embed_proj .Linear. is called as it is"),
        ("MPNetModel", {"relative_attention_num_buckets": 40}, "no plain 32 x 2 Embedding"),
        ("ElectraForMultipleChoice", {"summary_type": "mean"}, "summary_type is 'mean'"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:fasttx fused nothing")
@torch.no_grad()
def test_what_the_block_lacks_gives_stocks_answer_and_a_reason(cpu, name, config, reason):
    models, inputs = trio(tiny(name, **config)), batch()
    assert_same_outputs(run_all(models, {key: x[None] for key, x in inputs.items()} if "Choice" in name else inputs))
    with pytest.raises(AssertionError, match=reason):
        assert_fused(models[0])


@pytest.mark.parametrize("padding", ["right", "left", "holes"])
def test_debertas_convolution_reads_no_neighbouring_text_and_no_padding(cpu, padding):
    models = trio(tiny("DebertaV2ForMaskedLM", conv_kernel_size=3).train(), skip_padding=True)
    inputs = batch(cpu, padding)
    assert_same_outputs(run_all(models, inputs), inputs["attention_mask"].bool())
    assert computed_tokens(models[0]) <= 40
    run_all(models, with_labels(inputs), loss_and_backward)
    assert_same_gradients(models)


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_bidirectional_gemma_treats_packed_documents_as_stock_does(cpu, use_cache):
    models = trio(tiny("Gemma3TextModel", use_bidirectional_attention=True, use_cache=use_cache))
    inputs = {"input_ids": batch(cpu, "none")["input_ids"], "position_ids": torch.arange(20)[None] % 7}
    assert_same_outputs(run_all(models, inputs))
    assert_fused(models[0])


@torch.no_grad()
def test_a_reranker_that_keeps_the_last_logits_skips_the_padding(cpu):
    models = trio(tiny("Qwen3ForCausalLM"))
    assert_same_outputs(run_all(models, batch(cpu, "left") | {"logits_to_keep": 1, "use_cache": False}))
    assert computed_tokens(models[0]) == 40


def test_checkpointing_leaves_the_embedding_fused(cpu):
    models = trio(tiny("Qwen3ForCausalLM").train())
    for model in models:
        model.gradient_checkpointing_enable()
    run_all(models, with_labels(batch()), loss_and_backward)
    assert_same_gradients(models)
    assert_fused(models[0])


@torch.no_grad()
def test_deberta_scales_its_embeddings_by_a_mask_that_holds_other_values(cpu):
    models, inputs = trio(tiny("DebertaV2Model")), batch(cpu, "none")
    inputs["attention_mask"][:, 3] = 2
    assert_same_outputs(run_all(models, inputs))


@torch.no_grad()
def test_gemma_2_under_sdpa_does_what_stock_does_with_its_soft_cap(cpu):
    """Older releases of transformers pass over the cap there, and newer ones refuse it."""
    models = trio(tiny("Gemma2Model"))
    for model in models:
        model.config._attn_implementation = "sdpa"
    try:
        models[1](**batch())
    except ValueError:
        with pytest.raises(ValueError, match="softcap"):
            models[0](**batch())
    else:
        assert_same_outputs(run_all(models, batch()))


@pytest.mark.parametrize(
    ("prefix", "change"),
    [
        ("Gemma2", lambda m: m.embed_tokens.embed_scale.mul_(2)),
        ("Gemma2", lambda m: setattr(m.layers[0].self_attn, "attn_logit_softcapping", 0.5)),
        ("Gemma3", lambda m: m.config.layer_types.reverse()),
        ("Gemma3", lambda m: setattr(m.layers[1].self_attn.k_norm, "eps", 0.5)),
        ("Qwen3", lambda m: setattr(m.layers[1].self_attn, "q_norm", torch.nn.Tanh())),
        ("Qwen3", lambda m: setattr(m.layers[1].self_attn, "k_norm", torch.nn.LayerNorm(24).to(m.dtype))),
        ("Gemma3", lambda m: setattr(m.layers[1], "post_feedforward_layernorm", torch.nn.Tanh())),
        ("Mistral", lambda m: setattr(m.config, "sliding_window", 3)),
        ("SmolLM3", lambda m: setattr(m.layers[0].self_attn, "use_rope", 1)),
        ("GPTNeoX", lambda m: setattr(m.layers[0], "use_parallel_residual", False)),
        ("MPNet", lambda m: m.encoder.relative_attention_bias.weight.mul_(9)),
        ("MPNet", lambda m: setattr(m.encoder, "relative_position_bucket", lambda x, num_buckets: x % 32)),
        ("DebertaV2", lambda m: setattr(m.encoder, "max_relative_positions", 60)),
        ("DebertaV2", lambda m: m.encoder.layer[0].attention.self.pos_att_type.pop()),
        ("Albert", lambda m: setattr(m.config, "num_hidden_layers", 3)),
        ("Albert", lambda m: setattr(m, "pooler_activation", torch.nn.ReLU())),
    ],
)
@torch.no_grad()
def test_a_change_between_calls_counts(cpu, prefix, change):
    implementation = "eager" if prefix == "Gemma2" else None
    models, inputs = trio(tiny(base_name(prefix), use_cache=False, attn_implementation=implementation)), batch()
    before = run_all(models, inputs)
    for model in models:
        change(model)
    after = run_all(models, inputs)
    assert not torch.equal(before[1][-1], after[1][-1])
    assert_same_outputs(after)


@pytest.mark.parametrize("name", ["MPNetForMaskedLM", "DebertaV2ForMaskedLM"])
def test_a_gradient_after_inference_mode(cpu, name):
    models, inputs = trio(tiny(name)), with_labels(batch())
    with torch.inference_mode():
        models[0](**inputs)
    run_all(models, inputs, loss_and_backward)
    assert_same_gradients(models)


@pytest.mark.parametrize("name", ["DebertaV2ForMaskedLM", "Gemma3ForCausalLM"])
def test_checkpointing_and_lora(cpu, name):
    import peft

    targets = ["query_proj", "key_proj"] if "Deberta" in name else "all-linear"
    model = peft.get_peft_model(tiny(name), peft.LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    models = trio(model)
    run_all(models, with_labels(batch()), loss_and_backward)
    assert_same_gradients(models)
    assert computed_tokens(models[0])


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["MPNet", "DebertaV2", "Albert", "Gemma2"])
@torch.no_grad()
def test_under_torch_compile(cpu, prefix):
    torch.compiler.reset()
    ours, stock, exact = trio(tiny(base_name(prefix), use_cache=False))
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_same_outputs(run_all((compiled, stock, exact), batch(cpu, "left")))
    assert_fused(ours)


@torch.no_grad()
def test_gemma_3_with_images_keeps_stocks_answer(cpu):
    text = tiny("Gemma3TextModel").config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 16}, mm_tokens_per_image=1
    )
    stock, inputs = transformers.Gemma3ForConditionalGeneration(config).eval(), batch()
    ours = fasttx.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits)
    (reason,) = fasttx.explain(ours).fallbacks
    assert "call the text model" in reason
