"""The start-up check of a wrapped model. It finds the fastest way of running the model that changes no result.

The reference is each row alone, through the model's own attention. Packed rows, padded rows and each use of the model's
own cache are compared with that, in fp32 and on stand-in weights. So the check needs only config.json.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext, Segment
from graftwork.errors import UserError, error_summary
from graftwork.kernels.runtime import Runtime
from graftwork.layers.moe import Experts, MoeSpec
from graftwork.models.wrapped.attention import CannotPackError, use_packed_attention
from graftwork.models.wrapped.context import ModelCall
from graftwork.models.wrapped.model import WrappedModel
from graftwork.models.wrapped.modules import GeneralExperts, GraftedLinear
from graftwork.models.wrapped.own_cache import OwnCacheRunner, cache_tensors
from graftwork.models.wrapped.spec import OwnCacheUse, WrappedSpec
from graftwork.models.wrapped.stand_in import StandInWeights

log = logging.getLogger(__name__)

_TOLERANCE = 1e-4  # of a token's hidden state, relative to how far the tokens' states lie apart
_PREFIX, _LENGTHS = 4, (10, 7, 8)  # the first two rows share a prefix, as a prompt's samples do
_NO_ADAPTER = LoraContext()
# With one of these set, attention takes a token's index in the batch for its position, which only long rows would show.
# Llama 4 and Inkling scale their queries by that index, and MiniMax-M3 starts its blocks of keys from it.
_INDEX_AS_POSITION_FIELDS = ("attn_temperature_tuning", "log_scaling_n_floor", "index_block_size")


class _Rows:
    """Three short rows, and the hidden states of each when it runs alone."""

    def __init__(self, model: WrappedModel, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        size = min(256, model.embedding.weight.shape[0])
        special = {
            value
            for key, value in model.model.config.get_text_config().to_dict().items()
            if key.endswith(("token_id", "_index")) and isinstance(value, int)
        }
        ordinary = torch.tensor([token for token in range(size) if token not in special])
        first, second, third = (
            ordinary[torch.randint(len(ordinary), (length,), generator=generator)] for length in _LENGTHS
        )
        self.tokens = [first, torch.cat([first[:_PREFIX], second[_PREFIX:]]), third]
        self.alone = [model.run_adapter(None, row[None], use_cache=False)[0][0] for row in self.tokens]


class ModelCheck:
    """`spec` is the result. `model` is the stand-in, and `called` holds those of its modules that text reaches."""

    def __init__(self, unchecked: WrappedSpec, is_multimodal: bool) -> None:
        self.model = model = WrappedModel(unchecked, Runtime(torch.device("cpu"), torch.float32, "loop"))
        self.called: set[nn.Module] = set()
        self._input_rows: set[int] = set()  # how many rows the projections have been given
        self._moe: MoeSpec | None = None
        text_config = model.model.config.get_text_config()
        self._takes_index_as_position = any(getattr(text_config, field, None) for field in _INDEX_AS_POSITION_FIELDS)
        with torch.no_grad(), StandInWeights(model), self._watching():
            try:
                rows = self._rows = _Rows(model, seed=0)
                logits = model.run_head(rows.alone[0], _NO_ADAPTER)
                is_causal = self._passes(self._padding_is_harmless)
            except Exception as error:  # the model's code can raise anything
                raise UserError(f"it cannot run on token ids alone ({error_summary(error)})") from error
            if not is_causal:
                raise UserError("it is not causal: later tokens change what it computes for earlier ones")
            if logits.ndim != 2 or len(logits) != _LENGTHS[0]:
                raise UserError("it does not give one row of logits for each token")
            towers = tuple(self._unreached(model.model, "")) if is_multimodal else ()
            spec = replace(unchecked, vocab_size=logits.shape[1], hidden_size=rows.alone[0].shape[1], moe=self._moe)
            spec = replace(spec, towers=towers, logit_scale=self._logit_scale())
            # Trying graftwork's attention changes the model, so this keeps what is needed to change it back.
            configs = [module.config for module in model.modules() if hasattr(module, "config")]
            own_attention = [(config, getattr(config, "_attn_implementation", None)) for config in configs]
            self._use_own_attention = partial(_set_attention, own_attention)
            self.spec = self._try_packing(spec)
            if self.spec.pads_rows:
                self.spec = self._try_own_cache(self.spec)

    @cached_property
    def _other_rows(self) -> _Rows:
        return _Rows(self.model, seed=1)

    def _passes(self, comparison: Callable[[_Rows], bool]) -> bool:
        """Rounding can change a router's choice, but hardly on two sets of rows. A leak shows on both."""
        return comparison(self._rows) or comparison(self._other_rows)

    def _padding_is_harmless(self, rows: _Rows) -> bool:
        segments = tuple(Segment(length, None) for length in _LENGTHS)
        batch = ForwardBatch(torch.cat(list(map(torch.arange, _LENGTHS))), segments, _NO_ADAPTER)
        return _agree([self.model(torch.cat(rows.tokens), batch)[0]], rows.alone)

    def _try_packing(self, spec: WrappedSpec) -> WrappedSpec:
        if self._takes_index_as_position:
            return replace(spec, why_padded="its attention counts positions from the start of the batch")
        calls: list[ModelCall] = []

        def nothing_leaks(rows: _Rows) -> bool:
            first, second, third = _LENGTHS
            spans = [(2, 0, third, None), (0, 0, _PREFIX, None), (0, _PREFIX, first, 1), (1, _PREFIX, second, 1)]
            positions = torch.cat([torch.arange(start, stop) for _, start, stop, _ in spans])
            tokens = torch.cat([rows.tokens[row][start:stop] for row, start, stop, _ in spans])
            segments = tuple(Segment(stop - start, parent) for _, start, stop, parent in spans)
            calls.append(ModelCall(_NO_ADAPTER, self.model.kernels))
            self._input_rows.clear()
            use_packed_attention(self.model.model)
            try:
                hidden = self.model.run_packed(tokens, ForwardBatch(positions, segments, _NO_ADAPTER), calls[-1])
            finally:
                self._use_own_attention()
            if self._input_rows != {len(tokens)}:  # then no projection could tell which adapter a row is for
                raise CannotPackError("its projections do not see one row for each token")
            return _agree([hidden], [rows.alone[row][start:stop] for row, start, stop, _ in spans])

        try:
            if self._passes(nothing_leaks):
                return replace(spec, why_padded=None, cache_shapes=tuple(calls[0].attended))
            reason = "packed rows would affect one another"
        except CannotPackError as error:
            reason = str(error)
        except Exception:
            log.debug("The model failed on packed rows.", exc_info=True)
            reason = "it does not take graftwork's attention"
        return replace(spec, why_padded=reason)

    def _try_own_cache(self, spec: WrappedSpec) -> WrappedSpec:
        sizes: list[int] = []  # of the cache of two sequences, after each of two tokens

        def decodes_alike(use: OwnCacheUse, rows: _Rows) -> bool:
            runner, (first, _, third) = OwnCacheRunner(self.model.run_adapter, use), rows.tokens
            other = 3 if use == "batched" else _PREFIX  # a shorter prompt is padded
            prompts, prefilled = runner.prefill(None, [third[:other], first[:_PREFIX]])
            found, expected = [*prefilled], [rows.alone[2][:other], rows.alone[0][:_PREFIX]]
            # Two samples start from one prompt, and one of the three sequences then ends.
            cohort, members = prompts, [(0, _PREFIX), (2, other), (1, _PREFIX)]
            for step, sources in enumerate(([1, 0, 1], [1, 2], [0, 1])):
                members = members[-len(sources) :]
                tokens = torch.stack([rows.tokens[row][start + step] for row, start in members])
                cohort, decoded = runner.decode(cohort, sources, tokens)
                found += decoded
                expected += [rows.alone[row][start + step, None] for row, start in members]
                sizes.append(sum(map(Tensor.numel, cache_tensors(cohort.cache))))
            return _agree(found, expected)

        for use in get_args(OwnCacheUse)[:-1]:
            if use == "batched" and self._takes_index_as_position:
                continue
            try:
                if self._passes(partial(decodes_alike, use)):
                    per_token = (sizes[-1] - sizes[-2]) // 2
                    state_values = max(0, sizes[-1] // 2 - per_token * (_PREFIX + 3))
                    return replace(
                        spec, own_cache_use=use, cache_shapes=(((1, per_token),),), state_values=state_values
                    )
            except Exception:  # the next way is slower, and asks less of the model
                log.debug("The model's cache cannot be used as %s.", use, exc_info=True)
        return replace(spec, cache_shapes=(((1, spec.hidden_size),),))

    def _logit_scale(self) -> float | None:
        """The largest of the hidden states give logits that any soft cap would bend."""
        if not isinstance(head := self.model.lm_head, GraftedLinear) or head.bias is not None:
            return None
        hidden = self._rows.alone[0][:4] * torch.logspace(0, 6, 4)[:, None]
        if hidden.shape[1] != head.in_features:
            return None
        logits, plain = self.model.run_head(hidden, _NO_ADAPTER).double(), head.graft(hidden, _NO_ADAPTER).double()
        if logits.shape != plain.shape:
            return None
        scale = float(logits[0] @ plain[0] / plain[0].square().sum())
        is_linear = ((logits - scale * plain).norm(dim=1) < 1e-5 * logits.norm(dim=1)).all()
        return float(torch.tensor(scale, dtype=torch.float32)) if is_linear else None

    def _unreached(self, module: nn.Module, prefix: str) -> Iterator[str]:
        """The largest modules outside the layers that have weights, and no part that was called."""
        for name, child in module.named_children():
            if f"{prefix}{name}" == self.model.spec.layers_path or next(child.parameters(), None) is None:
                continue
            if self.called.isdisjoint(child.modules()):
                yield f"{prefix}{name}"
            else:
                yield from self._unreached(child, f"{prefix}{name}.")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        def record(module: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
            self.called.add(module)
            inputs = [*arguments, *keywords.values()]
            if isinstance(module, GraftedLinear):
                self._input_rows.add(inputs[0].shape[:-1].numel())
            elif isinstance(getattr(module, "graft", None), Experts | GeneralExperts):
                # Stacked experts get the tokens, and each one's choices.
                self._input_rows.add(len(inputs[0]))
                self.called.update(module.graft.children())
                self._moe = self._moe or replace(module.graft.spec, top_k=inputs[1].shape[-1])

        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
            yield


def _set_attention(implementations: Sequence[tuple[Any, str | None]]) -> None:
    for config, implementation in implementations:
        config._attn_implementation = implementation


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether two lists of [tokens, width] are the same, token by token."""
    ours, theirs = torch.cat(list(found)), torch.cat(list(expected))
    spread = (theirs - theirs.mean(0)).norm(dim=1).mean()
    return ours.shape == theirs.shape and bool((ours - theirs).norm(dim=1).max() < _TOLERANCE * spread)
