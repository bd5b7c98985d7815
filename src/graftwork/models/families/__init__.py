"""A file a family, and the table of them by `model_type`."""

from graftwork.models.families.granitemoe import GraniteMoe
from graftwork.models.families.llama import Llama
from graftwork.models.families.mistral import Mistral
from graftwork.models.families.qwen2 import Qwen2
from graftwork.models.families.qwen3 import Qwen3
from graftwork.models.families.qwen3_moe import Qwen3Moe
from graftwork.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
