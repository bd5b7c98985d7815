"""Builds a model with transformers, without memory for its weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graftwork.errors import UserError, error_summary

_SMALL_TENSOR = 2**16  # elements


@contextmanager
def quietly() -> Iterator[None]:
    """transformers advises on kernels, masks and caches that this backend chooses for itself."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A weight exists before it becomes a parameter, and some models fill it. It can take gigabytes."""

    def __init__(self, most_elements: int) -> None:
        self._most_elements = most_elements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.randn):
            on_meta = func(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() > self._most_elements:
                return on_meta
        return func(*args, **kwargs or {})


class Skeletons:
    """Reads config.json as transformers does, and builds the model that it describes."""

    def __init__(self, fields: Mapping[str, Any], path: Path, trust_remote_code: bool) -> None:
        import transformers

        self._path, self._trusts = path, trust_remote_code
        model_type, self._own_code = fields.get("model_type"), fields.get("auto_map") or {}
        is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
        if not is_known and not self._own_code:
            raise UserError(
                f"{path}: model_type {model_type!r} is not supported: it has no native family, and transformers "
                f"{transformers.__version__} does not know it. If the model is new, upgrade transformers."
            )
        if not is_known and not trust_remote_code:
            raise UserError(
                f"{path}: model_type {model_type!r} is defined by Python code that comes with the model. If you have "
                "read that code or trust its authors, set trust_remote_code=true to run it."
            )
        with self._explain_errors(), quietly():
            self.config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=trust_remote_code)
        for config, given in ((self.config, fields), (self.config.get_text_config(), fields.get("text_config") or {})):
            if given.get("vocab_size", 0) > (getattr(config, "vocab_size", None) or math.inf):  # tokens were added
                config.vocab_size = given["vocab_size"]
        self._auto_class = self._choose_auto_class()
        with torch.device("meta"):
            self.on_meta = self._from_config(torch.float32)  # the whole model, only for its names and shapes

    def build(self, dtype: torch.dtype) -> Any:
        """Parameters are on the meta device. Buffers such as RoPE's frequencies, which no checkpoint has, are real."""

        def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        hook = nn.modules.module.register_module_parameter_registration_hook(on_meta)
        with hook, _LargeTensorsOnMeta(max([_SMALL_TENSOR, *map(torch.numel, self.on_meta.buffers())])):
            return self._from_config(dtype)

    def _from_config(self, dtype: torch.dtype) -> Any:
        with self._explain_errors(), quietly(), torch.random.fork_rng(devices=()):
            model = self._auto_class.from_config(deepcopy(self.config), dtype=dtype, trust_remote_code=self._trusts)
        return model.eval()  # the model's own dropout stays off, as the native decoder has none

    def _choose_auto_class(self) -> Any:
        """A multimodal checkpoint is built whole, so that its adapter has the names that the whole model needs."""
        import transformers

        kind = type(self.config)
        if self._trusts and "AutoModelForCausalLM" in self._own_code:
            return transformers.AutoModelForCausalLM
        if not self.config.is_encoder_decoder:
            causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
            is_saved_as_causal = causal and causal.__name__ in (self.config.architectures or ())
            if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not is_saved_as_causal:
                return transformers.AutoModelForMultimodalLM
            if causal:
                return transformers.AutoModelForCausalLM
        raise UserError(
            f"{self._path}: this {self.config.model_type} is not a causal language model, one that only predicts each "
            "token from those before it. graftwork trains no other kind."
        )

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a config's values reach code that can raise anything
            raise UserError(f"{self._path}: transformers cannot build this model: {error_summary(error)}") from error
