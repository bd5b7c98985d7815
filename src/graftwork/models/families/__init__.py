"""A file a family, and the table of them by `model_type`."""

from graftwork.models.families.deepseek_v3 import DeepseekV3, KimiK25
from graftwork.models.families.glm4_moe import Glm4Moe
from graftwork.models.families.glm_moe_dsa import GlmMoeDsa
from graftwork.models.families.gpt_oss import GptOss
from graftwork.models.families.granitemoe import GraniteMoe
from graftwork.models.families.inkling import Inkling, InklingText
from graftwork.models.families.kimi_k3 import KimiK3
from graftwork.models.families.kimi_linear import KimiLinear
from graftwork.models.families.llama import Llama
from graftwork.models.families.mistral import Mistral
from graftwork.models.families.qwen2 import Qwen2
from graftwork.models.families.qwen3 import Qwen3
from graftwork.models.families.qwen3_5 import Qwen35, Qwen35Text
from graftwork.models.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from graftwork.models.families.qwen3_moe import Qwen3Moe
from graftwork.models.families.qwen3_next import Qwen3Next
from graftwork.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "deepseek_v3": DeepseekV3,
    "glm4_moe": Glm4Moe,
    "glm_moe_dsa": GlmMoeDsa,
    "gpt_oss": GptOss,
    "granitemoe": GraniteMoe,
    "inkling_mm_model": Inkling,
    "inkling_text": InklingText,
    "kimi_k25": KimiK25,
    "kimi_k3": KimiK3,
    "kimi_linear": KimiLinear,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "qwen3_5_text": Qwen35Text,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}
