"""A file a family, and the table of them by `model_type`."""

from graftwork.models.families.granitemoe import GraniteMoe
from graftwork.models.families.kimi_k3 import KimiK3
from graftwork.models.families.kimi_linear import KimiLinear
from graftwork.models.families.llama import Llama
from graftwork.models.families.mistral import Mistral
from graftwork.models.families.qwen2 import Qwen2
from graftwork.models.families.qwen3 import Qwen3
from graftwork.models.families.qwen3_moe import Qwen3Moe
from graftwork.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "granitemoe": GraniteMoe,
    "kimi_k3": KimiK3,
    "kimi_linear": KimiLinear,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
