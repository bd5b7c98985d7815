"""Packs a batch into micro-batches of the chosen size, runs them, and repeats the batch if memory runs out."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from graftwork.batch.example import LocalBatch, LossUnit, examples_of
from graftwork.batch.packing import MicroBatch, Packer
from graftwork.distributed.mesh import FirstPassTimeout, Mesh
from graftwork.engine import passes
from graftwork.engine.adapters import NamedAdapter
from graftwork.engine.gradients import reduce_gradients
from graftwork.engine.local_model import LocalModel
from graftwork.engine.losses import CustomLoss, Loss, bind_loss, check_loss
from graftwork.engine.passes import BatchResult
from graftwork.engine.replicas import Replicas
from graftwork.engine.sampler_pool import SamplerPool
from graftwork.engine.sizing import Sizer
from graftwork.engine.teacher_pass import with_teacher_targets
from graftwork.errors import UserError
from graftwork.kernels.cuda.block_mask import BLOCK

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class BatchRunner:
    """With a `teacher`, a position's score is -KL(teacher, adapter). Further keywords are those of `Packer`."""

    def __init__(self, sizer: Sizer, samplers: SamplerPool, mesh: Mesh) -> None:
        self._sizer, self._samplers, self._config = sizer, samplers, sizer.model.config
        self._mesh, self._on_cpu = mesh, self._config.runtime.device.type == "cpu"
        self._first_pass = FirstPassTimeout(mesh, self._config.settings.parallel.timeout, compiles=not self._on_cpu)
        # The load-balancing loss counts each example's tokens.
        self.shares_prefixes = not self._config.settings.moe.aux_loss_coef
        self.replicas = Replicas(mesh, self._packer([], share_prefixes=self.shares_prefixes))

    def prepare_loss(
        self, units: Sequence[LossUnit], loss: Loss | CustomLoss, normalizer: float | None
    ) -> tuple[CustomLoss, float]:
        """Checks a batch, and returns the `loss` and the `normalizer` for `accumulate`."""

        def measure(part: Sequence[LossUnit]) -> list[float]:
            examples = [example for unit in part for example in examples_of(unit)]
            self._config.check_examples(examples)
            check_loss(loss, part)
            chosen_tokens = loss.chosen_tokens(part) if isinstance(loss, Loss) else 0
            return [len(part), sum(example.trained_tokens for example in examples), chosen_tokens]

        count, trained_tokens, chosen_tokens = self.replicas.totals(units, measure, 3)
        if not trained_tokens:
            raise UserError("These examples have nothing to train: no token has a weight.")
        if normalizer is not None and not 0 < normalizer < math.inf:
            raise UserError(f"normalizer={normalizer} should be a positive number.")
        return bind_loss(loss, units, chosen_tokens / count), normalizer or trained_tokens

    def score(
        self,
        units: Sequence[LossUnit],
        adapters: Sequence[NamedAdapter],
        teacher: NamedAdapter | None = None,
        **packing: Any,
    ) -> dict[int, Tensor]:
        model = adapters[0].model

        def run(batches: list[MicroBatch]) -> dict[int, Tensor]:
            with self._taught(teacher, model, units, batches) as taught, self._forward_only(model):
                return passes.score(model.decoder, taught, model.streamer, isinstance(units, LocalBatch))

        return self._until_it_fits(partial(self._pack, units, adapters, **packing), run, trains=False)

    def accumulate(
        self,
        units: Sequence[LossUnit],
        adapters: Sequence[NamedAdapter],
        loss: CustomLoss,
        normalizer: float,
        teacher: NamedAdapter | None = None,
        **packing: Any,
    ) -> BatchResult:
        """Adds to the adapters' pending gradients. After an error in the pass, they have none."""
        pack = partial(self._pack, units, adapters, self._mesh.pp.size, **packing)

        def run(batches: list[MicroBatch]) -> BatchResult:
            with self._taught(teacher, adapters[0].model, units, batches) as taught:
                return self._forward_backward(adapters, loss, normalizer, taught, isinstance(units, LocalBatch))

        tensors = [shard.tensor for adapter in adapters for shard in adapter.parameters.local.values()]
        pending = {tensor: tensor.grad for tensor in tensors if tensor.grad is not None}
        # A failed pass leaves part of its gradient behind, so an earlier one survives only if it is kept apart. That
        # takes a second gradient's memory, which is too much under full tuning. On a CPU no allocation fails this way.
        if pending and (self._config.tunes_base or self._on_cpu):
            return self._until_it_fits(pack, run, trains=True, can_repeat=False)
        for tensor in pending:
            tensor.grad = None
        result = self._until_it_fits(pack, run, trains=True)
        if both := [(earlier, tensor.grad) for tensor, earlier in pending.items() if tensor.grad is not None]:
            torch._foreach_add_(*map(list, zip(*both, strict=True)))
        for tensor, earlier in pending.items():
            tensor.grad = earlier
        return result

    def _pack(
        self, units: Sequence[LossUnit], adapters: Sequence[NamedAdapter], at_least: int = 1, **options: Any
    ) -> list[MicroBatch]:
        packer = self._packer(adapters, **options)
        batches = list(packer.pack(units, self.replicas.own_indices(units, packer), at_least))
        return passes.with_dummies(adapters[0].model.decoder, packer, batches)

    def _packer(self, adapters: Sequence[NamedAdapter], **options: Any) -> Packer:
        for adapter in adapters:
            adapter.refresh_copies()
        spec = (adapters[0].model if adapters else self._config).decoder.spec
        options |= {"short_context": spec.short_context, "pads_rows": spec.pads_rows, "split": self._mesh.token_split}
        lora_ids = tuple(adapter.lora_id for adapter in adapters)
        runtime = self._config.runtime
        block = BLOCK if runtime.compiled and not self._on_cpu and not spec.pads_rows else 1
        budget = self._config.micro_batch_tokens * self._mesh.cp.size
        return Packer(budget, runtime.device, lora_ids, adapter_block=block, **options)

    @contextmanager
    def _forward_only(self, model: LocalModel) -> Iterator[None]:
        try:
            with self._first_pass.during("forward"), model.streaming():
                yield
        finally:
            model.finalize_grads()

    @contextmanager
    def _taught(
        self, teacher: NamedAdapter | None, student: LocalModel, units: Sequence[LossUnit], batches: list[MicroBatch]
    ) -> Iterator[list[MicroBatch]]:
        """Runs the teacher on this replica's units, which it packs in its own way, and yields `batches` with it."""
        if not teacher:
            yield batches
            return
        model, packer = teacher.model, self._packer([teacher])
        own = [index for batch in batches for index in batch.units]
        packed = passes.with_dummies(model.decoder, packer, list(packer.pack(units, own)))
        with self._forward_only(model):
            hidden = passes.hidden_states(model.decoder, packed, model.streamer)
        with nullcontext() if model is student else model.with_head():
            yield with_teacher_targets(batches, teacher, hidden, self._config.vocab_size)

    def _forward_backward(
        self,
        adapters: Sequence[NamedAdapter],
        loss: CustomLoss,
        normalizer: float,
        batches: list[MicroBatch],
        is_local: bool,
    ) -> BatchResult:
        model, sizer, aux_coef = adapters[0].model, self._sizer, self._config.settings.moe.aux_loss_coef
        mesh = self._mesh
        try:
            longest = mesh.dp.all_reduce_max(max(batch.size for batch in batches))
            sizer.check_micro_batch(longest)
            mode = sizer.recompute(longest)
            if (idle := self._samplers.idle_bytes) and not sizer.fits(longest, mode, beside=idle):
                self._samplers.drop_idle()
            # A layer that is recomputed in full sends its tokens to the experts again, so those ranks need one mode.
            recompute = sizer.recompute if mesh.dispatch.size == 1 else lambda _: mode
            with self._first_pass.during("backward"), ExitStack() as stack:
                for adapter in adapters:
                    stack.enter_context(reduce_gradients(adapter.parameters))
                stack.callback(model.finalize_grads)
                stack.enter_context(model.streaming())
                options = normalizer, recompute, aux_coef, model.streamer, is_local
                return passes.forward_backward(model.decoder, batches, loss, *options)
        except BaseException:
            for adapter in adapters:
                adapter.zero_grad()
            raise

    def _until_it_fits(
        self,
        pack: Callable[[], list[MicroBatch]],
        run: Callable[[list[MicroBatch]], Result],
        trains: bool,
        can_repeat: bool = True,
    ) -> Result:
        """Where a batch cannot be repeated, the error is raised, and the caller's next batch gets the room."""
        world = self._mesh.world
        while True:
            batches = pack()
            try:
                return run(batches)
            except torch.OutOfMemoryError as error:
                if world.size > 1 and not isinstance(error, passes.SharedOutOfMemoryError):
                    raise  # the other ranks are waiting in a collective of the pass
                sizes = [(batch.size, len(batch.units) > 1) for batch in batches]
                shared = world.all_gather_object((max(sizes), bool(self._samplers.idle_bytes)))
                (tokens, can_split), _ = max(shared)
                if any(has_idle for _, has_idle in shared):
                    self._samplers.drop_idle()
                    change: str | None = "the last rollout's KV cache freed"
                else:
                    change = self._sizer.back_off(tokens, can_split) if trains or can_split else None
                if change and not can_repeat:
                    error.add_note(f"The pending gradient is lost. Begin the step again: it will run with {change}.")
                if not change or not can_repeat:
                    raise
            log.warning("The device ran out of memory. Repeating the batch with %s.", change)
            gc.collect()  # the failed pass's tensors, which its traceback kept in cycles
            if not self._on_cpu:  # or small tensors of the next pass would split, and so pin, the large blocks
                torch.get_device_module(self._config.runtime.device).empty_cache()
