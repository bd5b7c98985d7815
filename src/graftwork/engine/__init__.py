"""`Engine`, which alone touches the model. The trainers and the server import these names, and nothing beneath them."""

from graftwork.batch.example import Example, LocalBatch, LossUnit, Replay, examples_of
from graftwork.checkpoint.adapter_folder import ADAPTER_FILES, resolve_adapter_folder
from graftwork.checkpoint.model_card import Contents, ModelCard, code_block, code_span
from graftwork.checkpoint.peft_import import open_base
from graftwork.checkpoint.state import NewerFormatError, SavedState
from graftwork.engine.adapter_config import AdapterConfig
from graftwork.engine.adapters import BASE_ADAPTER, DEFAULT_ADAPTER, START_ADAPTER
from graftwork.engine.background_save import PendingSave
from graftwork.engine.engine import Engine
from graftwork.engine.losses import DRAW_SHARES, LOSSES, Loss
from graftwork.engine.memory_count import RowLengths
from graftwork.engine.mixed_batch import ExampleResult, MixedExample
from graftwork.engine.model_config import DEFAULT_MICRO_BATCH_TOKENS, ModelConfig
from graftwork.engine.passes import BatchResult, add_expert_loads
from graftwork.engine.replicas import IndexedRows
from graftwork.engine.requests import blank_request
from graftwork.engine.sampler import Sampler
from graftwork.engine.server_sizing import ServerSizer
from graftwork.engine.sizing import Sizer, Sizes
from graftwork.engine.summary import summarize
from graftwork.engine.teacher import open_teacher
from graftwork.lora.selection import tinker_flags
from graftwork.models.reward_model import RewardModelSource
from graftwork.models.source import ModelSource
from graftwork.sampling.detokenizer import Detokenizer
from graftwork.sampling.grammar import check_grammar
from graftwork.sampling.request import FinishReason, Request, Sample, TokenOutput
from graftwork.sampling.token_sampler import SampledToken
