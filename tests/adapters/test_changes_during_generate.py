"""A streamer or another thread changes the model while `generate` runs."""

import contextlib
import copy
import multiprocessing
import random
import threading

import pytest
import torch
import transformers
from cache_cases import CACHE, Collector, assert_fast_loop, contents, stock_loops
from changes import CHANGES
from tiny_models import batch, tiny, trio

import fasttx
from fasttx.adapters.change_detection import runs_user_code
from fasttx.runtime import generation, screening, session
from fasttx_kernels.cpu import why_unavailable
from fasttx_kernels.cpu.screen import Screen

DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
needs_cpu_kernels = pytest.mark.skipif(bool(why_unavailable()), reason="needs the CPU kernels")


class EditingStreamer(Collector):
    """Calls `edits[n]()` after it has received `n` new tokens."""

    def __init__(self, edits):
        super().__init__()
        self.edits = edits

    def put(self, value):
        super().put(value)
        self.edits.get(len(self.pieces) - 1, lambda: None)()


def generate_with_edits(model, inputs, edits, **options):
    """Return all that the call returns and streams. `edits` maps a token count to a function of the model."""
    torch.manual_seed(3)
    streamer = EditingStreamer({count: lambda edit=edit: edit(model) for count, edit in edits.items()})
    output = model.generate(**inputs, **{"max_new_tokens": 10, "eos_token_id": None, **options}, streamer=streamer)
    output = {"sequences": output} if torch.is_tensor(output) else dict(output)
    cache = output.pop(CACHE, options.get(CACHE))
    return output | {"streamed": (streamer.pieces, streamer.ends), "cache": None if cache is None else contents(cache)}


def assert_matches_stock(models, run):
    actual, expected = map(run, models[:2])
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def assert_loop_was_suspended(model):
    assert ["changed during a call" in note for note in stock_loops(model)] == [True]


def negate_head(model):
    model.lm_head.weight.data.neg_()


def add_hook(model):
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: output.flip(-1))


def share_memory(model):
    """Then reuses the freed memory."""
    model.share_memory()
    return [torch.full_like(parameter, torch.nan) for parameter in model.parameters()]


def replace_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def restore_and_negate_head(model):
    fasttx.restore(model)
    negate_head(model)


@pytest.mark.parametrize("edit", [add_hook, replace_head])
def test_next_token_sees_change_on_each_back_end(device, edit):
    if device == "cuda":
        pytest.skip("on a GPU the host runs ahead")
    models, inputs = trio(tiny("LlamaForCausalLM", device, num_hidden_layers=1)), batch(device, "left", (4, 2))
    assert_matches_stock(models, lambda model: generate_with_edits(model, inputs, {2: edit}, max_new_tokens=4))
    assert_loop_was_suspended(models[0])


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_match_stock(cpu, monkeypatch, seed):
    monkeypatch.setattr(screening, "MIN_HEAD_BYTES", 0)
    generator = random.Random(seed)
    name = generator.choice(["GPT2LMHeadModel", "LlamaForCausalLM", "Gemma3ForCausalLM"])
    models, inputs = trio(tiny(name)), batch(cpu, "left", generator.choice([(7,), (9, 3, 6)]))
    leaves = [path for path, module in models[1].named_modules() if list(module.parameters(recurse=False))]
    # A wrapper that mixes tokens would also mix in the padding, and a patched class would reach the other model.
    changes = [change for change in CHANGES if change.__name__ in ("edit_attributes", "edit_weights")]

    def choose_edit():
        path, change = generator.choice(leaves), generator.choice(changes)
        return generator.choice(
            [
                *(negate_head, add_hook, share_memory, replace_head, restore_and_negate_head, torch.nn.Module.double),
                lambda model: change(model, path, monkeypatch),
                lambda model: model.get_submodule(path).weight.data.mul_(-1.5),
                lambda model: model.get_submodule(path).weight.share_memory_(),
                lambda model: model.get_submodule(path).register_forward_hook(lambda module, args, output: -output),
                lambda model: torch.manual_seed(seed),
            ]
        )

    edits = {generator.randrange(1, 10): choose_edit() for _ in range(generator.randint(1, 3))}
    options = generator.choice([{}, {"do_sample": True, "top_k": 9}, {"repetition_penalty": 1.4}])
    options |= generator.choice([{}, {"eos_token_id": list(range(2, 20)), "min_new_tokens": 2}])
    options |= generator.choice([{}, {}, DETAILS])
    passes_cache = generator.random() < 0.3
    models[0].generate(**inputs, max_new_tokens=10, eos_token_id=None)  # so that recordings are kept
    assert_fast_loop(models[0])

    def run(model):
        cache = {CACHE: transformers.DynamicCache(config=model.config)} if passes_cache else {}
        return generate_with_edits(model, inputs, edits, **options, **cache)

    assert_matches_stock(models, run)


@needs_cpu_kernels
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_edit_of_head_values_keeps_fast_loop(cpu, monkeypatch, name):
    monkeypatch.setattr(screening, "MIN_HEAD_BYTES", 0)
    models, inputs = trio(tiny(name, vocab_size=3001)), batch(cpu, "left", (5,))
    assert_matches_stock(models, lambda model: generate_with_edits(model, inputs, {5: negate_head}))
    assert_fast_loop(models[0])


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("edit", [negate_head, add_hook])
def test_other_cache_settings(cpu, options, edit):
    models, inputs = trio(tiny("LlamaForCausalLM", tie_word_embeddings=True)), batch(cpu, "left", (5, 3))
    assert_matches_stock(models, lambda model: generate_with_edits(model, inputs, {3: edit}, **options))


def test_second_turn_with_only_new_ids(cpu, monkeypatch):
    """The streamer stands in for another thread that moves the weights."""
    monkeypatch.setattr("fasttx.adapters.generation_request.runs_user_code", lambda streamer: False)
    models, inputs = trio(tiny("LlamaForCausalLM")), batch(cpu, "left", (9, 7))

    def run(model):
        cache = model(**{name: x[:, :5] for name, x in inputs.items()})[CACHE]
        turn = inputs | {"input_ids": inputs["input_ids"][:, 5:]}
        return generate_with_edits(model, turn, {3: share_memory}, **{CACHE: cache})

    with torch.no_grad():
        assert_matches_stock(models, run)
    assert_loop_was_suspended(models[0])


@pytest.mark.parametrize(
    "use_cache",
    [
        lambda cache, layer: cache.get_seq_length(),
        lambda cache, layer: copy.deepcopy(cache).get_seq_length(),
        lambda cache, layer: layer.values.data.neg_().shape[2],
    ],
    ids=["read", "copy", "edit through an earlier reference"],
)
def test_streamer_uses_callers_cache(cpu, use_cache):
    models, inputs = trio(tiny("LlamaForCausalLM")), batch(cpu, "left", (5, 3))

    def run(model):
        cache, lengths = transformers.DynamicCache(config=model.config), []
        layer = cache.layers[1]
        edits = {4: lambda _: lengths.append(use_cache(cache, layer))}
        output = generate_with_edits(model, inputs, edits, **{CACHE: cache})
        assert lengths == [8]
        return output

    assert_matches_stock(models, run)
    explanation = fasttx.explain(models[0])
    assert not explanation.fallbacks and any("may use the cache" in note for note in explanation.notes)


def test_streamer_edits_processor(cpu):
    models, inputs = trio(tiny("LlamaForCausalLM")), batch(cpu, "left", (5, 3))

    def run(model):
        processor = transformers.TemperatureLogitsWarper(2.0)
        edits = {3: lambda _: setattr(processor, "temperature", 0.1)}
        return generate_with_edits(model, inputs, edits, logits_processor=[processor], **DETAILS)

    assert_matches_stock(models, run)
    assert_loop_was_suspended(models[0])


def test_autocast_entered_by_streamer_stays_enabled(cpu):
    models, inputs = trio(tiny("LlamaForCausalLM")), batch(cpu, "left", (5, 3))

    def run(model):
        with contextlib.ExitStack() as stack:
            edits = {3: lambda _: stack.enter_context(torch.autocast("cpu"))}
            output = generate_with_edits(model, inputs, edits, max_new_tokens=4, **DETAILS)
            last_logits = output["logits"][-1]
            return torch.is_autocast_enabled("cpu"), torch.equal(last_logits, last_logits.bfloat16().float())

    assert run(models[0]) == run(models[1]) == (True, True)


def test_streamer_edits_dynamic_rotary_frequencies(cpu):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 8.0}
    models, inputs = trio(tiny("LlamaForCausalLM", rope_parameters=rope)), batch(cpu, "left", (5, 3))
    edits = {3: lambda model: model.model.rotary_emb.inv_freq.data.mul_(3)}
    assert_matches_stock(models, lambda model: generate_with_edits(model, inputs, edits, **DETAILS))
    assert_loop_was_suspended(models[0])


def test_next_graph_sees_change(graphs, monkeypatch):
    """When token 2 is streamed, the graphs of tokens 2-3 and 4-5 are queued."""
    monkeypatch.setattr(generation, "TOKENS_PER_GRAPH", 2)
    model, stock, _ = trio(tiny("LlamaForCausalLM", graphs, num_hidden_layers=1))
    inputs = batch(graphs, "left", (3,))
    actual = generate_with_edits(model, inputs, {2: add_hook}, max_new_tokens=7)
    torch.testing.assert_close(actual, generate_with_edits(stock, inputs, {5: add_hook}, max_new_tokens=7))
    assert_loop_was_suspended(model)


def test_only_unpatched_stock_streamers_are_trusted(folders, monkeypatch):
    class Subclass(transformers.TextStreamer):
        pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["gpt2"])
    streamer = transformers.TextIteratorStreamer(tokenizer)
    assert not any(map(runs_user_code, (None, streamer, transformers.TextStreamer(tokenizer))))
    assert runs_user_code(Subclass(tokenizer)) and runs_user_code(transformers.TextStreamer(Collector()))
    for owner, name in (
        (streamer, "on_finalized_text"),
        (streamer, "text_queue"),
        (transformers.TextStreamer, "put"),
        (tokenizer, "decode"),
        (type(tokenizer), "_decode"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *args: None)
            assert runs_user_code(streamer), name


@needs_cpu_kernels
def test_stock_streamer_keeps_logit_pruning(cpu, folders, monkeypatch):
    monkeypatch.setattr(screening, "MIN_HEAD_BYTES", 0)
    calls, top_logits = [], Screen.top_logits
    monkeypatch.setattr(Screen, "top_logits", lambda *args: (calls.append(None), top_logits(*args))[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["gpt2"])
    model = fasttx.accelerate(tiny("LlamaForCausalLM", vocab_size=len(tokenizer)))
    options = {"streamer": transformers.TextIteratorStreamer(tokenizer), "tokenizer": tokenizer, "eos_token_id": None}
    model.generate(**batch(cpu, "left", (5,)), max_new_tokens=9, stop_strings=["The end."], **options)
    assert len(calls) == 9 - screening.FIRST_TOKEN


def test_move_in_another_thread_waits_for_the_step(cpu, monkeypatch):
    model, stock, _ = trio(tiny("LlamaForCausalLM"))
    options = batch(cpu, "left", (5,)) | {"max_new_tokens": 8, "eos_token_id": None}
    mover, advance, shared_in_step = threading.Thread(target=share_memory, args=[model]), session.Session.advance, []

    def start_move_in_step(*args):
        mover.start()
        mover.join(0.2)  # it would finish in that time if nothing blocked it
        shared_in_step.append(any(parameter.is_shared() for parameter in model.parameters()))
        return advance(*args)

    def join_after_step(self, on_token, receive=generation.Follower.receive):
        if shared_in_step:
            mover.join()
        return receive(self, on_token)

    monkeypatch.setattr(session.Session, "advance", start_move_in_step)
    monkeypatch.setattr(generation.Follower, "receive", join_after_step)
    options["max_time"] = 1e9  # the host then reads each token
    assert torch.equal(model.generate(**options), stock.generate(**options))
    assert shared_in_step == [False]
    assert_loop_was_suspended(model)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_move_in_forked_child_does_not_wait_for_parent_thread(cpu, monkeypatch):
    model, advance, exit_codes = fasttx.accelerate(tiny("LlamaForCausalLM")), session.Session.advance, []

    def move_in_child():
        child = multiprocessing.get_context("fork").Process(target=model.cpu)
        child.start()
        child.join(20)
        exit_codes.append(child.exitcode)
        child.kill()

    def fork_in_another_thread(*args):
        thread = threading.Thread(target=move_in_child)
        thread.start()
        thread.join()
        return advance(*args)

    monkeypatch.setattr(session.Session, "advance", fork_in_another_thread)
    model.generate(**batch(cpu, "left", (5,)), max_new_tokens=2, eos_token_id=None)
    assert exit_codes == [0]
