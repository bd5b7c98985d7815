"""A toy of the user's model, which transformers builds from the shrunken config.json and gives random weights."""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graftwork.errors import error_summary
from graftwork.models.family import Family
from graftwork.models.source import ModelSource
from graftwork.models.wrapped.skeleton import Skeletons, quietly
from graftwork.planning.toy_config import flatten, shrink_config

_MAX_PARAMETERS = 150_000_000  # a comparison holds some five copies in fp32
# Fields that every config may have, and that no forward pass of the text model reads.
_BOOKKEEPING = re.compile(
    r"(text_config\.)?(architectures|auto_map\..*|model_type|transformers_version|_name_or_path|(torch_)?dtype|use_cache"
    r"|initializer_range|\w+_token_(id|index)|quantization_config\..*|(vision|audio)_config.*|(id2label|label2id)\..*)"
)


class NoToyError(Exception):
    """transformers cannot supply a toy of this model. The message says why."""


class ToyModel:
    """Making one writes its checkpoint into `folder`."""

    def __init__(self, source: ModelSource, folder: Path) -> None:
        import transformers

        self.folder, self._trusts = folder, source.is_wrapped and source.trust_remote_code
        if not source.is_wrapped and source.family.model_type not in transformers.CONFIG_MAPPING:
            raise NoToyError(f"transformers {transformers.__version__} has no {source.family.model_type}")
        self.unread = _unread_fields(type(source.family), source.config) if isinstance(source.family, Family) else []
        folder.mkdir()
        for code in source.folder.glob("*.py") if self._trusts else ():
            shutil.copyfile(code, folder / code.name)
        with in_transformers("read this config"):
            resolved = Skeletons(source.config, source.folder / "config.json", self._trusts).config.to_dict()
        self.config = shrink_config(source.config, json.loads(json.dumps(resolved, default=str)), self.unread)
        with in_transformers("build a toy of this config"), torch.random.fork_rng(devices=()):
            skeleton = self._skeleton(self.config, folder)
            self._class, parameters = type(skeleton), skeleton.num_parameters()
            if parameters > _MAX_PARAMETERS:
                raise NoToyError(f"its toy would still have {parameters:,} parameters")
            torch.manual_seed(0)
            model = self._class(skeleton.config)
            _randomize(model)
            model.save_pretrained(folder)
        # transformers has written its own spelling of the config, and graftwork must read the user's.
        (folder / "config.json").write_text(json.dumps(self.config))
        (folder / "generation_config.json").unlink(missing_ok=True)

    def load(self, weights: Path | None = None, without: str | None = None) -> Any:
        """transformers' model on its plainest code path, with the weights of another folder or without one field."""
        config = deepcopy(self.config)
        if without:
            section, field = _locate(config, without)
            del section[field]
        (scratch := self.folder / "variant").mkdir(exist_ok=True)
        for code in self.folder.glob("*.py"):
            shutil.copyfile(code, scratch / code.name)
        plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
        with in_transformers("load the toy"):
            resolved = self._skeleton(config, scratch).config
            return self._class.from_pretrained(weights or self.folder, config=resolved, **plain).eval()

    def _skeleton(self, config: Mapping[str, Any], folder: Path) -> Any:
        (folder / "config.json").write_text(json.dumps(config))
        return Skeletons(config, folder / "config.json", self._trusts).build(torch.float32)


@contextmanager
def in_transformers(task: str) -> Iterator[None]:
    """Silences transformers, and reports its failure as the lack of a toy: that is no fault of the user's model."""
    from transformers.utils import logging

    showed_progress = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with quietly(), warnings.catch_warnings(action="ignore"):
            yield
    except NoToyError:
        raise
    except Exception as error:  # a config's values reach code that can raise anything
        cause = error
        while isinstance(cause.__cause__, Exception):  # the outer errors only name a validator
            cause = cause.__cause__
        raise NoToyError(f"transformers could not {task}: {error_summary(cause)}") from error
    finally:
        if showed_progress:
            logging.enable_progress_bar()


def _unread_fields(family: type[Family], config: Mapping[str, Any]) -> list[str]:
    """The fields that can change without the family noticing. Trying them also sees through `normalize_config`."""
    original = family.model_validate(config)

    def notices(name: str, value: object, view: Callable[[Family], object]) -> bool:
        probe = deepcopy(dict(config))
        try:
            section, field = _locate(probe, name)
            section[field] = value
            return view(family.model_validate(probe)) != view(original)
        except Exception:  # a family's own code may fail in any way, and has then read the field
            return True

    def is_read(name: str, value: object) -> bool:
        if isinstance(value, float) and value:  # a class that families share may parse it, for only some to use
            return notices(name, 2 * value, family.decoder_spec)
        return any(notices(name, other, family.model_dump) for other in (object(), not value))

    return [name for name, value in flatten(config) if not _BOOKKEEPING.fullmatch(name) and not is_read(name, value)]


def _locate(config: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
    *parents, field = name.split(".")
    for parent in parents:
        config = config[parent]
    return config, field


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Every block matters to the result, and none magnifies rounding so much that a deep model becomes chaotic.

    Norms and biases leave their initial ones and zeros, at which a mistake in their use would not show.
    """
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # at its initial value, a recurrent state is forgotten within one token
            parameter.sub_(3)
        elif parameter.ndim < 2 or name.endswith("bias"):
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        elif "conv" in name:  # larger, so that SiLU gives queries and keys a common mean, and no head's output is tiny
            parameter.normal_(std=2 * parameter.shape[-1] ** -0.5)
        else:
            parameter.normal_(std=0.7 * parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "layer_scalar")):
            buffer.add_(torch.randn_like(buffer), alpha=0.1)
    for module in model.modules():
        _soften_attention(module)


def _soften_attention(module: nn.Module) -> None:
    """Some models leave the usual 1 / sqrt(width) out of their scores, and have learned it into their queries."""
    scale, width = getattr(module, "scaling", None), getattr(module, "head_dim", None)
    if isinstance(scale, float) and isinstance(width, int) and (gain := scale * width**0.5) > 2:
        weights = (getattr(getattr(module, name, None), "weight", None) for name in ("q_norm", "q_proj"))
        if (weight := next((weight for weight in weights if weight is not None), None)) is not None:
            weight.div_(gain)
