"""How a family's checkpoints name and store its weights. Loading, saving and merging all derive from this."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from graftwork.lora.projections import TargetRules

AdapterLayout = Literal["per_expert", "fused", "shared_outer", "inkling"]

# The two usual spellings of an expert's gate, up and down projections.
HF_EXPERT_NAMES = "gate_proj", "up_proj", "down_proj"
NUMBERED_EXPERT_NAMES = "w1", "w3", "w2"

MTP = "multi-token prediction"
MTP_PREFIXES = dict.fromkeys(("mtp.", "model.mtp."), MTP)
TOWER_PREFIXES = {
    f"{prefix}{name}.": "the audio tower" if "audio" in name else "the vision tower"
    for prefix in ("", "model.")
    for name in ("visual", "vision_tower", "mm_projector", "multi_modal_projector", "audio", "audio_tower")
}
# Multimodal checkpoints of the LLaVA kind keep a whole causal model under `language_model`.
LLAVA_RENAMES = {"model.language_model.": "language_model.model.", "lm_head": "language_model.lm_head"}


class CheckpointTensors(NamedTuple):
    """The tensors in which a checkpoint stores one of the decoder's weights."""

    tensors: tuple[str, ...]  # equal blocks of the output rows; `{expert}` in a name means one tensor per expert
    is_transposed: bool = False
    is_interleaved: bool = False  # rows of gate and up alternate, even if the decoder has them as two weights
    other_rows: tuple[int, int] = (0, 0)  # before and after this weight's, in a tensor that fuses several weights

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return self._replace(tensors=tuple(map(rename, self.tensors)))


@dataclass(frozen=True, kw_only=True)
class TensorNames(TargetRules):
    """The defaults describe a checkpoint that uses the names of the decoder's modules."""

    # The suffix of a weight's name -> the suffixes of its tensors' names, where they differ.
    stored: Mapping[str, CheckpointTensors] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)  # any substring of a name -> its spelling in checkpoints
    resaved: tuple[str, str] | None = None  # one more rename, in checkpoints that transformers has saved
    skipped: Mapping[str, str] = field(default_factory=dict)  # prefix of tensors that are not loaded -> what they are
    padded: Mapping[str, int] = field(default_factory=dict)  # a vector's name -> the multiple it is zero-padded to
    expert_names: tuple[str, ...] = HF_EXPERT_NAMES  # where each expert has its own tensors
    default_layout: AdapterLayout = "fused"  # of expert adapters: what PEFT loads exactly, and most servers accept
    ungrouped: tuple[str, ...] = ()  # suffixes of the projections that are in no target group
    # The vision tower's depth -> the names of its projections. A target can match those, but they are never trained.
    towers: Callable[[int], Iterable[str]] = lambda depth: ()

    def to_checkpoint_name(self, name: str) -> str:
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name

    def with_towers(self, towers: Callable[[int], Iterable[str]]) -> Self:
        """The names of this text model inside a multimodal checkpoint."""
        return replace(self, towers=towers, skipped=TOWER_PREFIXES | dict(self.skipped))


def per_expert_tensors(names: tuple[str, str, str] = HF_EXPERT_NAMES) -> dict[str, CheckpointTensors]:
    """The value of `stored` for a checkpoint that has separate gate, up and down tensors for each expert."""
    gate, up, down = (f"experts.{{expert}}.{name}.weight" for name in names)
    return {"experts.gate_up_proj": CheckpointTensors((gate, up)), "experts.down_proj": CheckpointTensors((down,))}
