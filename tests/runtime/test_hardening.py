"""Long runs, failures in mid-call, and what a profile shows."""

import concurrent.futures
import gc
import random

import pytest
import torch
import transformers
from tiny_models import batch, tiny, trio

import fasttx
from fasttx import torch_internals
from fasttx.runtime import runner


def test_random_shapes_from_four_threads(fast_device, switch_on):
    """On a GPU: 10,000 calls through graphs, on four streams. Later rounds hold no more memory than the first."""
    on_gpu = fast_device == "cuda"
    switch_on("graphs", "cuda")
    ours, stock, _ = trio(tiny("BertForSequenceClassification", fast_device))
    draw = random.Random(0)
    batches = [
        batch(fast_device, lengths=[draw.randint(1, 80) for _ in range(draw.randint(1, 12))])
        for _ in range(250 if on_gpu else 20)
    ]
    with torch.no_grad():
        expected = [stock(**inputs).logits for inputs in batches]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(4)]
    if on_gpu:
        torch.cuda.synchronize()

    @torch.no_grad()
    def work(seed):
        with torch.cuda.stream(streams[seed]):
            for i in random.Random(seed).sample(range(len(batches)), len(batches)):
                torch.testing.assert_close(ours(**batches[i]).logits, expected[i], atol=1e-4, rtol=1e-4)

    def held_bytes():
        gc.collect()
        if on_gpu:  # cuBLAS keeps a workspace for each pair of thread and stream that has met
            torch.cuda.synchronize()
            torch_internals.clear_cublas_workspaces()
            return torch.cuda.memory_allocated()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided)

    held = []
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in range(10 if on_gpu else 2):
            list(pool.map(work, range(4)))
            held.append(held_bytes())
    assert 0 < held[-1] <= held[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("failing_call", [1, 2], ids=["warm-up", "capture"])
@pytest.mark.parametrize("mode", ["inference", "training", "generation"])
def test_a_model_works_again_after_a_failure(graphs, monkeypatch, mode, failing_call, error):
    ours, stock, _ = trio(
        tiny("GPT2LMHeadModel", graphs, n_layer=1, use_cache=mode == "generation").train(mode == "training")
    )
    inputs, parameters, calls, real = (
        batch(graphs, "left", (5, 3)),
        list(ours.parameters()),
        [],
        runner.transformer_block,
    )

    def run(model):
        with torch.set_grad_enabled(mode == "training"):
            return model.generate(**inputs, max_new_tokens=1) if mode == "generation" else model(**inputs).logits

    def failing(*args):
        calls.append(None)
        if len(calls) == failing_call:
            raise error
        return real(*args)

    monkeypatch.setattr(runner, "transformer_block", failing)
    with pytest.raises(error):
        run(ours)
    torch.testing.assert_close(run(ours), run(stock))
    assert all(a is b for a, b in zip(ours.parameters(), parameters, strict=True))


def full_size_bert():
    return fasttx.accelerate(
        transformers.BertModel(transformers.BertConfig()).to("cuda", torch.bfloat16).eval(),
        skip_padding=True,
        graphs=False,
    )


@pytest.mark.gpu
@torch.no_grad()
def test_ten_times_the_batch_takes_ten_times_the_memory():
    model, peaks = full_size_bert(), []
    for copies in (16, 16, 160):
        inputs = batch("cuda", lengths=(30, 512, 100, 64) * copies)
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        model(**inputs)
        peaks.append(torch.cuda.max_memory_allocated() - resting)
    assert peaks[2] < 10.5 * peaks[1]


@pytest.mark.gpu
@torch.no_grad()
def test_a_profile_shows_our_kernels_and_one_wait():
    model, inputs = full_size_bert(), batch("cuda", lengths=(30, 512, 100, 64) * 8)
    model(**inputs)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        model(**inputs)
    names = [event.name for event in profile.events()]
    assert names.count("forward") == 12 and names.count("_forward") == 25
    assert not any("scaled_dot_product" in name or "layer_norm" in name for name in names)
    assert names.count("cudaStreamSynchronize") == 1


def test_a_model_launches_only_the_fused_kernels(kernels, launches, monkeypatch):
    monkeypatch.setattr("fasttx_kernels.switches.override", frozenset())
    with torch.no_grad():
        fasttx.accelerate(tiny("BertModel", kernels).bfloat16())(**batch(kernels))
    layer = ["matmul.few_rows", "forward.forward", "norm.forward", "matmul.few_rows", "norm.forward"]
    assert launches == ["tokens.summarize_batch", "norm.forward", *layer, *layer]


@pytest.mark.gpu
def test_small_models_reach_stocks_validation_loss_with_dropout():
    """On a seeded Markov chain, within the spread of three of stock's seeds."""
    generator = torch.Generator().manual_seed(0)
    transitions, columns = (
        (3 * torch.randn(96, 96, generator=generator)).softmax(1),
        [torch.randint(96, (4096,), generator=generator)],
    )
    for _ in range(31):
        columns.append(torch.multinomial(transitions[columns[-1]], 1, generator=generator)[:, 0])
    text = (torch.stack(columns, 1) + 5).cuda()
    hidden = torch.rand(text.shape, generator=generator).cuda() < 0.15
    tasks = {
        "GPT2LMHeadModel": (text, text, ("attn_pdrop", "resid_pdrop")),
        "BertForMaskedLM": (
            text.masked_fill(hidden, 4),
            text.masked_fill(~hidden, -100),
            ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        ),
    }
    for name, (ids, labels, rates) in tasks.items():
        losses = {False: [], True: []}
        for accelerated, seed in ((a, s) for a in losses for s in range(3)):
            torch.manual_seed(seed)
            model = tiny(name, "cuda", **dict.fromkeys(rates, 0.1)).train()
            model = fasttx.accelerate(model, loss_only=True) if accelerated else model
            optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
            for rows in torch.randint(3584, (400, 64), device="cuda"):
                model(ids[rows], labels=labels[rows]).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses[accelerated].append(model.eval()(ids[3584:], labels=labels[3584:]).loss.item())
        assert abs(sum(losses[True]) - sum(losses[False])) / 3 <= max(losses[False]) - min(losses[False]), (
            name,
            losses,
        )
