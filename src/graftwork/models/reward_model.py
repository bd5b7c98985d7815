"""Finds and checks the reward models of `rl.reward` without their weights. trainers/rewards/classifier.py runs them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from graftwork import hub
from graftwork.config.reward_specs import is_reward_model, split_label
from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.distributed.downloads import node_leaders
from graftwork.errors import UserError, error_summary, suggest
from graftwork.files import read_json
from graftwork.kernels.runtime import Runtime
from graftwork.models.wrapped.skeleton import quietly

_AUTO_CLASS = "AutoModelForSequenceClassification"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_BATCH_TOKENS = 4096  # with padding; a longer sample is a batch of its own
_ASSUMED_PROMPT_TOKENS = 2048  # for the estimate of memory, unless data.max_length is set
_PROCESS_BYTES = 2**30  # Python and the libraries, or on a GPU the context
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class RewardModelSource:
    """A transformers sequence classifier, and how to run it."""

    spec: str  # its entry in rl.reward
    folder: Path
    label: int | None  # whose probability is the reward; None if the reward is its only output
    context: int  # the most tokens that it reads
    memory_bytes: int  # an estimate of what its process takes on the device
    device_type: str
    dtype: torch.dtype
    trust_remote_code: bool
    batch_tokens: int = _BATCH_TOKENS

    def downloaded(self, spread: bool | None) -> Self:
        """Fetches the weights, and returns the model with this node's folder. Every rank must call it.

        While `rl.spread` is unset, only the first node must get them. One that cannot then fails to load the model.
        """
        world, (source, _) = parallel_state.get_untimed_group(), split_label(self.spec)
        weights, is_on_hub = world.run_on_rank0(lambda: (self._download_weights(), hub.is_hub_id(source)))
        if spread is False or not is_on_hub:
            return self
        leaders, files = node_leaders(world), [*_small_files(self.trust_remote_code), weights]

        def fetch() -> Path:
            if world.rank and world.rank in leaders:
                try:
                    return hub.download(source, files, self.folder.name, "rl.reward")
                except UserError:
                    if spread:
                        raise
            return self.folder

        return replace(self, folder=world.run_on_all(fetch)[leaders[world.rank]])

    def _download_weights(self) -> str:
        """Returns the pattern of their files."""
        source, _ = split_label(self.spec)
        for pattern in _WEIGHT_FILES:
            if hub.is_hub_id(source):
                hub.download(source, [pattern], self.folder.name, "rl.reward")
            if any(self.folder.glob(pattern)):
                return pattern
        raise UserError(f"rl.reward={self.spec} has no weights: neither {' nor '.join(_WEIGHT_FILES)} is there.")


def find_reward_models(settings: Settings, runtime: Runtime) -> dict[str, RewardModelSource]:
    """By their entries in `rl.reward`. Every rank must call it, though only rank 0 reads their files."""
    if not (specs := list(filter(is_reward_model, settings.rl.reward))):
        return {}
    world = parallel_state.get_untimed_group()
    return world.run_on_rank0(lambda: {spec: _find(spec, settings, runtime) for spec in specs})


def _small_files(trusts: bool) -> list[str]:
    return [*hub.SMALL_FILES, *["*.py"] * trusts]


def _find(spec: str, settings: Settings, runtime: Runtime) -> RewardModelSource:
    import transformers

    (source, label), trusts, what = split_label(spec), settings.trust_remote_code, f"rl.reward={spec}"
    folder = hub.resolve_folder(source, _small_files(trusts), "rl.reward")
    if not (folder / "config.json").exists():
        is_adapter = (folder / "adapter_config.json").exists()
        fix = "It is an adapter: merge it into its base first" if is_adapter else "A function is given as file.py:name"
        raise UserError(f"{what} has no config.json, so it is not a reward model. {fix}.")
    _check_is_classifier(what, read_json(folder / "config.json"), trusts)
    # On a CPU, `auto` depends on the processor, which must not decide the rewards.
    dtype = torch.float32 if settings.dtype == "auto" and runtime.device.type == "cpu" else runtime.dtype
    with _explain_errors(what), quietly(), torch.random.fork_rng(devices=()):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts)
        with torch.device("meta"):
            model = getattr(transformers, _AUTO_CLASS).from_config(config, trust_remote_code=trusts)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # what transformers makes up if there are no files
        raise UserError(f"{what} has no tokenizer. Save the one that it was trained with into its folder.")
    context = int(min(tokenizer.model_max_length, _positions(model)))
    longest = min(context, (settings.data.max_length or _ASSUMED_PROMPT_TOKENS) + settings.token_limit)
    memory = _PROCESS_BYTES + dtype.itemsize * (model.num_parameters() + _activations(model, longest))
    index = _label_index(what, config.id2label, label)
    return RewardModelSource(spec, folder, index, context, memory, runtime.device.type, dtype, trusts)


def _check_is_classifier(what: str, fields: Mapping[str, Any], trusts: bool) -> None:
    import transformers

    names = [str(name) for name in fields.get("architectures") or ()]
    if _AUTO_CLASS in (fields.get("auto_map") or {}):
        if not trusts and not any(hasattr(transformers, name) for name in names):
            raise UserError(
                f"{what} is defined by Python code that comes with the model. If you have read that code or trust its "
                "authors, set trust_remote_code=true to run it."
            )
    elif names and not any(name.endswith("ForSequenceClassification") for name in names):
        raise UserError(
            f"{what} is a {names[0]}, and a reward model is a sequence classifier. To have a language model judge, "
            "serve it and call it from a reward function."
        )


@contextmanager
def _explain_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises errors of every kind
        raise UserError(f"{what} cannot be read as a sequence classifier: {error_summary(error)}.") from error


def _label_index(what: str, labels: Mapping[int, str], label: str) -> int | None:
    names = [str(labels[index]) for index in sorted(labels)]
    if len(names) == 1:
        if label:
            raise UserError(f"{what} has one output, which is the reward. Remove :{label}.")
        return None
    listed = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    if not label:
        raise UserError(
            f"{what} has {len(names)} labels: {listed}. Name the one whose probability is the reward, as in "
            f"{what.removesuffix(':')}:{names[-1]}."
        )
    for spellings in (names, [name.lower() for name in names], [str(index) for index in range(len(names))]):
        if (wanted := label if spellings is names else label.lower()) in spellings:
            return spellings.index(wanted)
    raise UserError(f"{what}: the model's labels are {listed}.{suggest(label, names)}")


def _positions(model: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return _NO_LIMIT
    # RoBERTa and its kin count positions from after their padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return int(positions if padding is None else positions - padding - 1)


def _activations(model: Any, longest: int) -> int:
    """The elements that one layer holds at once for the largest batch."""
    config, tokens = model.config.get_text_config(), max(longest, _BATCH_TOKENS)
    hidden = getattr(config, "hidden_size", 0)
    width = 8 * hidden + 3 * (getattr(config, "intermediate_size", None) or 4 * hidden)
    # Without fused attention, the scores of every head are held several times over.
    score_copies = 1 if config._attn_implementation == "sdpa" else 4 * getattr(config, "num_attention_heads", 1)
    return int(tokens * (width + score_copies * longest))
