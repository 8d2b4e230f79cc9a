"""The inference engines that are the peers on a CPU, each with as many threads as torch has.

An engine is imported when it is first used. Its export is kept for the next row of the same model.
"""

import copy
import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fasttx.bench.zoo import Batch, Pretrained

Encoder = Callable[[Batch], Tensor]  # gives the last hidden states

MODULES = {"OpenVINO": ("openvino",), "ONNX Runtime": ("onnxruntime", "onnxscript"), "CTranslate2": ("ctranslate2",)}
# Without these, importing OpenVINO or ONNX Runtime stores an identifier in the home folder, and reports to its maker.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}
# Each library's own switch. CTranslate2 and torch each hold a copy of oneDNN and of MKL.
AVX2_ONLY = {
    "FASTTX_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}


def absent_module(contender: str) -> str | None:
    """One that the contender needs and that is not installed. None of them is imported."""
    return next((name for name in MODULES.get(contender, ()) if importlib.util.find_spec(name) is None), None)


def _import(name: str) -> ModuleType:
    os.environ.update(NO_TELEMETRY)
    # For a release of OpenVINO that does not know its variable: it does without this module if the import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(name)


def _decline_avx2(engine: str) -> None:
    """For the engines that multiply with MLAS. OpenVINO's OV_CPU_MAX_ISA holds its other kernels, but not those."""
    if AVX2_ONLY.items() <= os.environ.items():
        raise NotImplementedError(f"{engine} has no switch that holds its products to AVX2")


class _HiddenStates(nn.Module):
    """A model as the exporters want it: tensors in, a tensor out."""

    def __init__(self, model: Pretrained) -> None:
        super().__init__()
        self.model = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _example() -> Batch:
    """With padding, since an export of a full batch would leave the mask out."""
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    return {"input_ids": 5 * mask, "attention_mask": mask}


@torch.no_grad()
def _exported(model: Pretrained) -> torch.export.ExportedProgram:
    shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in _example()}
    return torch.export.export(_HiddenStates(model), (), _example(), dynamic_shapes=shapes)


@functools.lru_cache(maxsize=1)
def _openvino_graph(model: Pretrained) -> Any:
    return _import("openvino").convert_model(_exported(model))


def openvino(model: Pretrained, shape: Sequence[int] | None) -> Encoder:
    """Compiled for the one `shape` that every batch has, or else for any."""
    _decline_avx2("OpenVINO")
    graph = _openvino_graph(model).clone()
    if shape is not None:
        graph.reshape({name: list(shape) for name in _example()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        # Left alone, it computes in bf16 wherever the processor can.
        "INFERENCE_PRECISION_HINT": {torch.float32: "f32", torch.bfloat16: "bf16"}[model.dtype],
    }
    request = _import("openvino").Core().compile_model(graph, "CPU", settings).create_infer_request()

    def encode(inputs: Batch) -> Tensor:
        arrays = {name: x.numpy() for name, x in inputs.items()}
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return encode


@functools.lru_cache(maxsize=1)
def onnx_runtime(model: Pretrained) -> Encoder:
    """On a plain export, with the optimisations that a session makes by default."""
    if model.dtype != torch.float32:
        raise NotImplementedError(f"ONNX Runtime has no CPU products in {model.dtype}")
    _decline_avx2("ONNX Runtime")
    runtime = _import("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(_exported(model), (), path, external_data=False, verbose=False)
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@functools.lru_cache(maxsize=1)
def _ctranslate2(model: Pretrained, kind: str) -> Any:
    """Its `Encoder` or `Generator`. The converter wants a tokenizer, so each token is named by its number."""
    library = _import("ctranslate2")
    vocabulary = {str(i): i for i in range(model.config.vocab_size)}
    tokenizer = SimpleNamespace(get_vocab=lambda: vocabulary, bos_token="0", eos_token="0", unk_token="0")
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        converter = library.converters.TransformersConverter(folder)
        converter.load_model = lambda *args, **kwargs: model
        converter.load_tokenizer = lambda *args, **kwargs: tokenizer
        converted = converter.convert(str(Path(folder, "converted")))
        compute_type = str(model.dtype).removeprefix("torch.")
        return getattr(library, kind)(converted, compute_type=compute_type, intra_threads=torch.get_num_threads())


def ctranslate2(model: Pretrained) -> Encoder:
    """It is given the lengths, and so skips the padding."""
    encoder, view = _ctranslate2(model, "Encoder"), _import("ctranslate2").StorageView.from_array

    def encode(inputs: Batch) -> Tensor:
        ids, lengths = inputs["input_ids"].int().numpy(), inputs["attention_mask"].sum(1).int().numpy()
        return torch.from_numpy(np.asarray(encoder.forward_batch(view(ids), view(lengths)).last_hidden_state))

    return encode


def ctranslate2_greedy(model: Pretrained, prompt: Tensor, new_tokens: int) -> Callable[[], Tensor]:
    """Leaving the prompt out of the result makes it read the prompt in one pass. No token ends a text."""
    generator, words = _ctranslate2(model, "Generator"), [[str(i) for i in row] for row in prompt.tolist()]

    def generate() -> Tensor:
        texts = generator.generate_batch(words, max_length=new_tokens, include_prompt_in_result=False, end_token=[])
        return torch.cat([prompt, torch.tensor([text.sequences_ids[0] for text in texts])], 1)

    return generate
