"""Reads a PEFT adapter, with experts in the per-expert or the fused layout.

Every tensor is consumed exactly once, and every target of the config has its tensors, or the load fails naming one.
Shapes: E experts, r rank.
"""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from graftwork.checkpoint.files import open_tensors
from graftwork.checkpoint.peft_config import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, PeftConfig
from graftwork.errors import UserError
from graftwork.hub import locate
from graftwork.models.decoder import EMBEDDING, HEAD, Decoder
from graftwork.nn.adapter import WHOLE, Adapter, Factors, Site
from graftwork.nn.linear import GroupedLinear, Projection

log = logging.getLogger(__name__)

_WRAPPERS = re.compile(r"^(base_model\.|model\.|language_model\.)*")
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.default(?=\.weight$)")


def read_adapter(source: str, decoder: Decoder, read_base: Callable[[str], Tensor]) -> Adapter:
    """`read_base` gives a weight of the base by name, for adapters that hold a copy of one."""
    folder = _locate(source)
    if not (folder / CONFIG_FILE).exists() and (folder / "adapter" / CONFIG_FILE).exists():
        raise UserError(f"adapter={source} is a run's folder. Give adapter={folder / 'adapter'}.")
    if not (folder / CONFIG_FILE).exists() and folder.resolve().parent.name == "checkpoints":
        raise UserError(f"adapter={source} is a checkpoint, for resume=true. Give the adapter folder of its run.")
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise UserError(f"adapter={source} holds a pickle, adapter_model.bin. Load it in PEFT and save it again.")
    return _Reader(folder, decoder, read_base).read()


def warn_of_another_base(source: str, model: str) -> None:
    """Models of one shape, such as a base and its instruct version, take each other's adapters without an error."""
    made_for = PeftConfig.read(_locate(source)).base_model_name_or_path
    if made_for and Path(made_for).name.lower() not in model.lower().replace("--", "/").split("/"):
        log.warning("adapter=%s was made for %s, and model= is %s.", source, made_for, model)


def _locate(source: str) -> Path:
    return locate(source, (CONFIG_FILE, WEIGHTS_FILE), setting="adapter")


class _Reader:
    def __init__(self, folder: Path, decoder: Decoder, read_base: Callable[[str], Tensor]) -> None:
        self.config, self.path = PeftConfig.read(folder), folder / WEIGHTS_FILE
        self.decoder, self.read_base = decoder, read_base
        self.unread: dict[str, tuple[str, Tensor]] = {}  # by the decoder's name: the key as stored, and the tensor
        self.absent: list[str] = []  # modules that the config targets and the file lacks
        self.absent_experts: list[str] = []
        with open_tensors(self.path) as file:
            for key in file.offset_keys():
                name = _ADAPTER_NAME.sub("", _WRAPPERS.sub("", key))
                name = name if name.startswith(f"{HEAD}.") else f"model.{name}"
                if name in self.unread:
                    self.fail(f"{key} and {self.unread[name][0]} are the same tensor")
                self.unread[name] = key, file.get_tensor(key)

    def fail(self, problem: str) -> NoReturn:
        raise UserError(f"{self.path}: {problem}.")

    def read(self) -> Adapter:
        adapter: Adapter = {}
        projections = self.decoder.projections()
        for name, projection in projections.items():
            if isinstance(projection, GroupedLinear):
                adapter |= self.experts(name, projection)
            elif self.holds(name):
                is_parameter = self.config.targets_parameter(f"{name}.weight")
                rank, alpha = self.config.size(f"{name}.weight" if is_parameter else name)
                adapter[Site(name)] = Factors(*self.take(name, *projection.factor_shapes(WHOLE, rank)), alpha)
            elif self.config.targets_module(name) or self.config.targets_parameter(f"{name}.weight"):
                self.absent.append(name)
        # A bare `down_proj` may have meant dense layers alone, unless the adapter knows of routed experts.
        if any(each.a.ndim == 3 for each in adapter.values()) or "experts" in str(self.config.target_modules):
            self.absent += self.absent_experts
        elif self.absent_experts:
            log.warning("%s has no tensors for routed experts, although its targets name their projections.", self.path)
        self.check_saved_embeddings()
        if self.unread:
            key, _ = next(iter(self.unread.values()))
            if ".lora_embedding_" in key:
                self.fail(f"{key} adapts the embedding, which is not supported")
            others = f" ({len(self.unread) - 1} more like it)" if len(self.unread) > 1 else ""
            self.fail(f"{key} fits no projection of this model{others}. Check that model= is the adapter's base")
        if self.absent:
            self.fail(f"{CONFIG_FILE} targets {self.absent[0]}, but the file has no tensors for it")
        # A pair of zeros stands in for a projection that was not trained, and could never learn.
        adapter = {site: factors for site, factors in adapter.items() if factors.a.any() or factors.b.any()}
        if not adapter:
            self.fail("it holds no trained or trainable tensor")
        return adapter

    def holds(self, module: str) -> bool:
        return any(f"{module}.lora_{side}.weight" in self.unread for side in "AB")

    def take(self, module: str, *shapes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        pair = []
        for side, shape in zip("AB", shapes, strict=True):
            name = f"{module}.lora_{side}.weight"
            if name not in self.unread:
                self.fail(f"{KEY_PREFIX}{name} is missing{self.misspelling(name)}")
            key, tensor = self.unread.pop(name)
            if tensor.shape != shape:
                self.fail(
                    f"{key} has shape {tuple(tensor.shape)}, but the model and the rank in {CONFIG_FILE} give {shape}. "
                    "Check that model= is the adapter's base"
                )
            if not tensor.is_floating_point() or not tensor.float().isfinite().all():
                self.fail(f"{key} holds values that are not finite floats")
            pair.append(tensor.float())
        return pair[0], pair[1]

    def misspelling(self, name: str) -> str:
        """Names a key of the same layer and side that has no partner, as a misspelt key would be."""
        layer, side = ".".join(name.split(".")[:3]), name.split(".")[-2]
        for other, (key, _) in self.unread.items():
            partner = other.replace(side, "lora_B" if side == "lora_A" else "lora_A")
            if other.startswith(f"{layer}.") and f".{side}." in other and partner not in self.unread:
                return f", and {key} has no partner"
        return ""

    def experts(self, name: str, projection: Projection) -> Adapter:
        adapter = self.per_expert(name, projection)
        if not adapter and (adapter := self.fused(name, projection)):
            return adapter
        block, _, leaf = name.rpartition(".")
        for part in projection.parts or (leaf,):
            targeted = any(map(self.config.targets_module, (f"{block}.{part}", f"{block}.0.{part}")))
            if targeted and not adapter.keys() & {Site(name), Site(name, part)}:
                self.absent_experts.append(f"{block}.{part}")
        return adapter

    def per_expert(self, name: str, projection: Projection) -> Adapter:
        block, _, leaf = name.rpartition(".")
        parts = projection.parts or (WHOLE,)
        adapter = {}
        for part in parts:
            modules = [f"{block}.{e}.{leaf if part == WHOLE else part}" for e in range(len(projection.weight))]
            if not any(map(self.holds, modules)):
                continue
            sizes = {self.config.size(module, name, len(parts)) for module in modules}
            if len(sizes) > 1:
                self.fail(f"the experts of {block} differ in rank or alpha, and graftwork takes one for all")
            ((rank, alpha),) = sizes
            shapes = [shape[1:] for shape in projection.factor_shapes(part, rank)]
            a, b = map(torch.stack, zip(*(self.take(module, *shapes) for module in modules), strict=True))
            adapter[Site(name, part)] = Factors(a, b, alpha)

        return _join_shared_a(name, adapter)

    def fused(self, name: str, projection: Projection) -> Adapter:
        """PEFT wraps a block once for each targeted parameter, the first innermost, so the config tells them apart."""
        block, _, leaf = name.rpartition(".")
        siblings = [f"{block}.{child}" for child, _ in self.decoder.get_submodule(block).named_children()]
        targeted = [sibling for sibling in siblings if self.config.targets_parameter(sibling)]
        if not targeted and self.holds(block):
            self.fail(f"{CONFIG_FILE} has no target_parameters to say which weight {block}.lora_A.weight adapts")
        if name not in targeted:
            return {}
        module = block + ".base_layer" * (len(targeted) - 1 - targeted.index(name))
        if not self.holds(module):
            self.absent.append(name)
            return {}
        if self.config.transposes_experts:
            self.fail(f"PEFT {self.config.peft_version} stored {leaf} transposed; files of 0.19.1 and later load")
        rank, alpha = self.config.size(name)
        (experts, _, in_features), (_, out_features, _) = projection.factor_shapes(WHOLE, rank)
        a, b = self.take(module, (experts * rank, in_features), (out_features, rank * experts))
        # A's rows are expert-major, but B's columns are rank-major.
        whole = Factors(a.unflatten(0, (experts, rank)), b.unflatten(1, (rank, experts)).permute(2, 0, 1), alpha)
        return _split_block_diagonal(name, projection, whole)

    def check_saved_embeddings(self) -> None:
        """With the head among its targets, PEFT also saves the base's head and embedding."""
        head = EMBEDDING if self.decoder.spec.tied else HEAD
        for name, module in ((f"{HEAD}.base_layer", head), (HEAD, head), (EMBEDDING, EMBEDDING)):
            if f"{name}.weight" in self.unread:
                key, saved = self.unread.pop(f"{name}.weight")
                base = self.read_base(f"{module}.weight")
                if not torch.equal(saved, base.to(saved.dtype)):
                    self.fail(f"{key} differs from the base's weight, and an adapter cannot replace it")


def _join_shared_a(name: str, parts: Adapter) -> Adapter:
    """The per-expert layout holds a shared A once for each part."""
    if len(parts) < 2:
        return parts
    first, *others = parts.values()
    if not all(torch.equal(first.a, each.a) and first.alpha == each.alpha for each in others):
        return parts
    return {Site(name): Factors(first.a, torch.cat([each.b for each in parts.values()], dim=1), first.alpha)}


def _split_block_diagonal(name: str, projection: Projection, whole: Factors) -> Adapter:
    """Undoes the stacking that gives separate A's a fused form: there, each rank index serves exactly one part."""
    if not projection.parts:
        return {Site(name): whole}
    blocks = {part: whole.b[:, projection.columns(part)] for part in projection.parts}
    used = {part: block.flatten(0, 1).any(0) for part, block in blocks.items()}  # [r] each
    if (torch.stack(list(used.values())).sum(0) != 1).any():
        return {Site(name): whole}
    return {
        Site(name, part): Factors(whole.a[:, ranks], blocks[part][..., ranks], whole.scale * int(ranks.sum()))
        for part, ranks in used.items()
        if ranks.any()
    }
