"""Loads the model that a command names, from a folder or from the hub."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedTokenizerBase

from fasttx.errors import UsageError, first_line

WITHOUT_POOLING = "this is a sentence model, but it ran without its pooling: pip install sentence-transformers"
_AUTO_CLASSES = {  # by the task_type of a PEFT adapter
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIER_WEIGHTS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")


class Loaded(NamedTuple):
    model: Any  # a transformers model, a PeftModel or a SentenceTransformer
    tokenizer: PreTrainedTokenizerBase
    is_sentence_model: bool = False
    notes: tuple[str, ...] = ()


def load(name: str, dtype: torch.dtype, device: torch.device) -> Loaded:
    is_folder = os.path.isdir(name)
    if os.path.isfile(name):
        raise UsageError(f"{name} is a file: name the folder that holds the model's config.json")
    if not is_folder and not _could_be_on_the_hub(name):
        raise UsageError(f"there is no folder {name}")
    transformers.logging.set_verbosity_error()
    try:
        loaded = _load_sentence_model(name, dtype) if _is_sentence_model(name) else _load_transformer(name, dtype)
    except UsageError:
        raise
    except Exception as error:  # the hub, safetensors and tokenizers each have errors of their own
        cause = first_line(error) if is_folder else f"there is no such folder, and from the hub: {first_line(error)}"
        raise UsageError(f"cannot load the model {name}: {cause}") from error
    loaded.model.to(device).eval()
    return loaded


def _could_be_on_the_hub(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def _read_json(name: str, file: str) -> Any:
    """None where the model has no such file, or cannot be reached: loading it will then say why."""
    try:
        path = transformers.utils.cached_file(name, file)
    except (OSError, ValueError):  # the second is for a name that is neither a directory nor valid on the hub
        return None
    return None if path is None else json.loads(Path(path).read_bytes())


def _is_sentence_model(name: str) -> bool:
    """Cross encoders and sparse encoders have a modules.json too, and are checked as transformers models."""
    if _read_json(name, "modules.json") is None:
        return False
    config = _read_json(name, "config_sentence_transformers.json") or {}
    return config.get("model_type", "SentenceTransformer") == "SentenceTransformer"


def _ready_to_pad(tokenizer: PreTrainedTokenizerBase, name: str) -> PreTrainedTokenizerBase:
    """For a folder without tokenizer files, transformers makes a tokenizer that knows only the special tokens."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} has no tokenizer files")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _load_sentence_model(name: str, dtype: torch.dtype) -> Loaded:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        return _load_transformer(name, dtype)._replace(notes=(WITHOUT_POOLING,))
    model = SentenceTransformer(name, device="cpu", trust_remote_code=False, model_kwargs={"dtype": dtype}).to(dtype)
    if not isinstance(model.tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(f"{name} has no transformer that reads text; call fasttx.verify on an input of your own")
    return Loaded(model, _ready_to_pad(model.tokenizer, name), is_sentence_model=True)


def _get_model_class(name: str, class_name: str | None = None) -> Any:
    """Return transformers' class `class_name`, or by default the architecture in the config of the model `name`."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    cls = getattr(transformers, class_name or (config.architectures or [""])[0], transformers.AutoModel)
    if getattr(cls, "main_input_name", "input_ids") != "input_ids":
        raise UsageError(f"{name} does not read text; call fasttx.verify on an input of your own")
    return cls


def _load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    return _ready_to_pad(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), name)


def _load_transformer(name: str, dtype: torch.dtype) -> Loaded:
    if _read_json(name, "adapter_config.json") is not None:
        return _load_peft_model(name, dtype)
    if os.path.isdir(name) and not Path(name, "config.json").exists():
        raise UsageError(f"cannot load the model {name}: the folder has no config.json or adapter_config.json")
    cls, tokenizer = _get_model_class(name), _load_tokenizer(name)
    return Loaded(cls.from_pretrained(name, dtype=dtype, trust_remote_code=False), tokenizer)


def _load_peft_model(name: str, dtype: torch.dtype) -> Loaded:
    """Load the adapter `name`, unmerged, on the base model that its config names."""
    try:
        import peft
    except ImportError as error:
        raise UsageError(f"{name} is a PEFT adapter, which needs peft: pip install peft") from error
    config = peft.PeftConfig.from_pretrained(name)
    base_name = config.base_model_name_or_path
    if not base_name or _read_json(base_name, "config.json") is None:
        raise UsageError(
            f"cannot find the base model {base_name!r} of the adapter {name}: "
            "set base_model_name_or_path in its adapter_config.json to a directory or a hub name"
        )
    saved_class_name = (config.auto_mapping or {}).get("base_model_class")
    cls = _get_model_class(base_name, _AUTO_CLASSES.get(config.task_type or "", saved_class_name))
    tokenizer = _load_tokenizer(base_name if _read_json(name, "tokenizer_config.json") is None else name)
    # An adapter saves its classifier's weight, but not the number of labels.
    weights = peft.load_peft_weights(name, device="cpu")
    label_counts = [len(weight) for key, weight in weights.items() if key.endswith(_CLASSIFIER_WEIGHTS)]
    options = {"num_labels": label_counts[0], "ignore_mismatched_sizes": True} if label_counts else {}
    base = cls.from_pretrained(base_name, revision=config.revision, dtype=dtype, trust_remote_code=False, **options)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    if getattr(base.config, "pad_token_id", None) is None:  # a decoder's classifier needs it for a batch
        base.config.pad_token_id = tokenizer.pad_token_id
    return Loaded(peft.PeftModel.from_pretrained(base, name, torch_device="cpu"), tokenizer)
