"""Training rows: forward, backward and fused AdamW, with fp32 weights under bf16 autocast on a GPU."""

import contextlib
import copy
import functools
import tempfile
import weakref
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import Tensor, nn

import fasttx
from fasttx.bench import zoo
from fasttx.bench.rows import Case, Contender, Row, Setting

HEADS = {
    "finetune": "ForSequenceClassification",
    "pretrain": "ForPreTraining",
    "train": "LMHeadModel",
    "packed": "ForCausalLM",
}
OPTIONS = "skip_padding=True, loss_only=True"
IGNORED = -100
CHECKED_STEPS = 3  # a graph is recorded, and then replayed after `zero_grad`

Forward = Callable[..., "transformers.utils.ModelOutput"]


def _labelled(task: str, inputs: zoo.Batch) -> zoo.Batch:
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    classes = torch.randint(2, ids.shape[:1], device=ids.device)
    if task == "packed":
        texts = [{"input_ids": row[attended].tolist()} for row, attended in zip(ids, mask, strict=True)]
        packed = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(texts)
        return {key: x.to(ids.device) if isinstance(x, Tensor) else x for key, x in packed.items()}
    if task == "pretrain":
        chosen = (torch.rand(ids.shape, device=ids.device) < 0.15) & mask
        chosen[:, 0] = True
        return {**inputs, "labels": ids.masked_fill(~chosen, IGNORED), "next_sentence_label": classes}
    return {**inputs, "labels": classes if task == "finetune" else ids.masked_fill(~mask, IGNORED)}


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    rates = {module: module.p for module in model.modules() if isinstance(module, nn.Dropout)}
    for module in rates:
        module.p = 0.0
    try:
        yield
    finally:
        for module, p in rates.items():
            module.p = p


def _checked_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """All but the keys' biases, whose gradient is zero, and those too small for an error's size to be steady."""
    return {name: p for name, p in model.named_parameters() if p.numel() >= 32 and not name.endswith("key.bias")}


def _through_trainer(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[zoo.Batch], device: torch.device
) -> Callable[[], object]:
    """`Trainer.train` on each of the batches once."""
    folder = tempfile.TemporaryDirectory()
    arguments = transformers.TrainingArguments(
        folder.name,
        per_device_train_batch_size=1,  # an item of the data set is a whole batch
        num_train_epochs=1,
        lr_scheduler_type="constant",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
    )
    trainer = transformers.Trainer(model, arguments, lambda items: items[0], batches, optimizers=(optimizer, None))
    weakref.finalize(trainer, folder.cleanup)
    return trainer.train


def training_case(
    name: str, task: str, size: int, kind: int | str, setting: Setting, *, dropout: bool, trainer_steps: int = 0
) -> Case:
    """A call is one step, or with `trainer_steps` a run of Hugging Face's `Trainer`."""
    device, mixed = setting.device, setting.device.type == "cuda"
    rates = {} if dropout else dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    stock = zoo.build(name, HEADS[task], setting, torch.float32, use_cache=False, **rates).train()
    batches = [_labelled(task, zoo.batch(counts, device)) for counts in zoo.batch_lengths(size, kind, setting)]

    # float64 can afford a few rows. A contender gets the whole batch, as when timed, with labels on those alone.
    rows = max(setting.size(1024 if mixed else 256, 48) // batches[0]["input_ids"].shape[1], 1)
    few_rows = few_labels = batches[0]
    if task != "packed":  # that has one row
        few_rows = {key: x[:rows] for key, x in batches[0].items()}
        few_labels = {key: x.clone() for key, x in batches[0].items()}
        for key in few_labels.keys() - {"input_ids", "attention_mask"}:
            few_labels[key][rows:] = IGNORED

    def backward(forward: Forward, inputs: zoo.Batch) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, mixed):
            loss = forward(**inputs).loss
        loss.backward()
        return loss.detach()

    def answer(model: nn.Module, forward: Forward, inputs: zoo.Batch, steps: int = 1) -> list[Tensor]:
        """The loss and the gradients of the last step. One that was lost is zero."""
        other_inputs = {**inputs, "input_ids": inputs["input_ids"] // 2}  # exposes a graph that keeps its first input
        with _without_dropout(model):
            for step_inputs in [other_inputs] * (steps - 1) + [inputs]:
                model.zero_grad()
                loss = backward(forward, step_inputs)
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in _checked_parameters(model).values()]
        model.zero_grad()
        return [loss, *grads]

    def reference(model: nn.Module) -> list[Tensor]:
        return answer(model, model, few_rows)

    def build(prepare: Callable[[nn.Module], Forward]) -> Contender:
        model = copy.deepcopy(stock)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        optimizer.step()  # its state exists from here on, and does not count towards the peak
        optimizer.zero_grad()
        forward = prepare(model)

        def step(inputs: zoo.Batch) -> None:
            backward(forward, inputs)
            optimizer.step()
            optimizer.zero_grad()

        def check() -> list[Tensor]:
            """The timed model, back on its first weights. torch.compile would start over without dropout."""
            model.load_state_dict(stock.state_dict())
            if dropout and forward is not model:
                return reference(model)
            return answer(model, forward, few_labels, CHECKED_STEPS)

        if trainer_steps:
            data = [batches[i % len(batches)] for i in range(trainer_steps)]
            return Contender(_through_trainer(model, optimizer, data, device), check)
        return Contender(zoo.in_turn(step, batches), check)

    contenders = {
        "fasttx": lambda: build(functools.partial(fasttx.accelerate, skip_padding=True, loss_only=True)),
        "fasttx default": lambda: build(fasttx.accelerate),
        "eager": lambda: build(lambda model: model),
    }
    if device.type == "cuda" and kind != "paragraphs":  # there, torch.compile's warm-up takes more than five minutes
        contenders["compile"] = lambda: build(
            functools.partial(torch.compile, mode="reduce-overhead" if task == "finetune" else None)
        )
    return Case(
        contenders,
        lambda: [x.bfloat16() if mixed else x for x in reference(stock)],  # its dtype sets the bound's floor
        lambda: zoo.in_float64(reference, stock),
        calls=1 if trainer_steps else len(batches),
        model=True,
        labels=["loss", *(f"gradient of {name}" for name in _checked_parameters(stock))],
    )


def _row(label: str, size: int, kind: int | str, must: float, goal: float | None = None, quick: bool = False) -> Row:
    name, task, *_ = label.split()
    make = functools.partial(training_case, name, task, size, kind, dropout=name != "gpt2" or label.endswith("dropout"))
    return Row(label, "Training", make, must, goal, options=OPTIONS, quick=quick, heavy=task != "finetune")


ROWS = [
    _row("bert finetune 32 sentences", 32, "sentences", 1.2, 2.0, quick=True),
    _row("bert pretrain 256x128", 256, 128, 1.5, 2.0),
    _row("bert pretrain 64 paragraphs", 64, "paragraphs", 5.0, 7.5, quick=True),
    _row("gpt2 train 16x1024", 16, 1024, 1.42, 1.8),
    _row("gpt2 train 16x1024 dropout", 16, 1024, 1.42, 1.8),
    _row("smollm2 packed 8 paragraphs", 8, "paragraphs", 1.0),
]
