"""An adapter file's tensors, each to be taken exactly once."""

import re
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from graftwork.checkpoint.files import open_tensors
from graftwork.checkpoint.peft_config import CONFIG_FILE, KEY_PREFIX
from graftwork.errors import UserError
from graftwork.targets.inventory import unwrapped

QUANTIZE_NOTE = "graftwork_quantize"  # in the file's metadata, where other readers pass over it
_ADAPTER_NAME = re.compile(r"(?<=\.lora_[AB])\.default(?=\.weight$)")
_UNSUPPORTED = {
    ".lora_embedding_": "adapts the embedding",
    ".lora_magnitude_vector": "is DoRA's",
    ".modules_to_save": "is of modules_to_save",
    ".bias": "is a trained bias",
}


class AdapterTensors:
    """Modules are named without their prefixes, and Tinker's `unembed_tokens` as `lm_head`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unread: dict[str, tuple[str, Tensor]] = {}  # the key as stored, and the tensor
        with open_tensors(path) as file:
            self.keys: list[str] = file.offset_keys()
            self.quantize: str | None = (file.metadata() or {}).get(QUANTIZE_NOTE)
            for key in self.keys:
                name = re.sub(r"^unembed_tokens\.", "lm_head.", _ADAPTER_NAME.sub("", unwrapped(key)))
                if name in self.unread:
                    self.fail(f"{key} and {self.unread[name][0]} are the same tensor")
                self.unread[name] = key, file.get_tensor(key)

    def fail(self, problem: str) -> NoReturn:
        raise UserError(f"{self.path}: {problem}.")

    def peek(self, module: str, side: str) -> Tensor | None:
        found = self.unread.get(f"{unwrapped(module)}.lora_{side}.weight")
        return found[1] if found else None

    def holds(self, module: str) -> bool:
        return any(self.peek(module, side) is not None for side in "AB")

    def names(self, module: str) -> list[str]:
        """A module that is not yet taken, as the file and so its patterns spell it, and as it was asked for."""
        found = self.unread.get(f"{unwrapped(module)}.lora_A.weight")
        return [found[0].removeprefix(KEY_PREFIX).rpartition(".lora_")[0], module] if found else [module]

    def take(self, module: str, side: str, *shapes: tuple[int, ...]) -> Tensor:
        """In fp32. It must have one of `shapes`."""
        name = f"{unwrapped(module)}.lora_{side}.weight"
        if name not in self.unread:
            self.fail(f"{KEY_PREFIX}{module}.lora_{side}.weight is missing{self._misspelling(name)}")
        key, tensor = self.unread.pop(name)
        if tensor.shape not in shapes:
            self.fail(
                f"{key} has shape {tuple(tensor.shape)}, but the model and the rank in {CONFIG_FILE} give {shapes[0]}. "
                "Check that model= is the adapter's base"
            )
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            self.fail(f"{key} holds values that are not finite floats")
        return tensor.float()

    def require_all_taken(self) -> None:
        for key, _ in self.unread.values():
            for reason in (reason for sign, reason in _UNSUPPORTED.items() if sign in key):
                self.fail(f"{key} {reason}, which is not supported")
        for key, _ in self.unread.values():
            others = f" ({len(self.unread) - 1} more like it)" if len(self.unread) > 1 else ""
            self.fail(f"{key} fits no projection of the text model{others}. Check that model= is the adapter's base")

    def _misspelling(self, name: str) -> str:
        """Names a key of the same layer and side that has no partner, as a misspelt key would be."""
        layer, side = ".".join(name.split(".")[:2]), name.split(".")[-2]
        for other, (key, _) in self.unread.items():
            partner = other.replace(side, "lora_B" if side == "lora_A" else "lora_A")
            if other.startswith(f"{layer}.") and f".{side}." in other and partner not in self.unread:
                return f", and {key} has no partner"
        return ""
