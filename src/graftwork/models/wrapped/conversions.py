"""Finds each weight of a wrapped model among a checkpoint's tensors, by the rules that transformers loads them with.

Those rules are restated as `CheckpointTensors`, so that loading, quantizing, merging and exporting need no second path.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from graftwork.errors import UserError
from graftwork.models.tensor_names import CheckpointTensors

_EXPERT_INDEX = re.compile(r"\.\d+\.(?!.*\.\d+\.)")  # the last number in a name


class CheckpointConversions:
    def __init__(self, model: Any, path: Path) -> None:
        """`model` is as transformers builds it."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._path, self._prefix = path, model.base_model_prefix
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        rules: list[Any] = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def targets(self, tensors: Sequence[str]) -> dict[str, tuple[str, str | None]]:
        """For each tensor that the model loads: the weight that it goes into, and the converter's matching pattern."""
        from transformers.core_model_loading import rename_source_key

        found = {}
        for tensor in tensors:
            for renamings, converters in ((self._renamings, self._converters), ([], [])):
                target, pattern = rename_source_key(tensor, renamings, converters, self._prefix, self._shapes)
                if target in self._shapes:
                    found[tensor] = target, pattern
                    break
        return found

    def describe(
        self, targets: Mapping[str, tuple[str, str | None]], shapes: Mapping[str, Sequence[int]]
    ) -> dict[str, CheckpointTensors]:
        """How the checkpoint stores each weight, by the weight's name in transformers."""
        sources: dict[str, dict[str | None, str]] = defaultdict(dict)  # weight -> pattern -> one of its tensors
        for tensor, (target, pattern) in targets.items():
            sources[target][pattern] = tensor
        return dict(
            pair for weight, by_pattern in sources.items() for pair in self._describe(weight, by_pattern, shapes)
        )

    def _describe(
        self, weight: str, by_pattern: Mapping[str | None, str], shapes: Mapping[str, Sequence[int]]
    ) -> Iterator[tuple[str, CheckpointTensors]]:
        """Where one tensor holds several weights, `weight` is the first of them, and all are yielded."""
        if None in by_pattern:
            yield weight, CheckpointTensors((by_pattern[None],))
            return
        converter = next(rule for rule in self._converters if by_pattern.keys() & set(rule.source_patterns))
        if missing := [pattern for pattern in converter.source_patterns if pattern not in by_pattern]:
            raise UserError(f"The weights in {self._path.parent} lack the {missing[0]} of {weight}.")
        stored = CheckpointTensors(tuple(by_pattern[pattern] for pattern in converter.source_patterns))
        axes, row_axis = len(self._shapes[weight]), 0
        for operation in converter.operations:
            kind = type(operation).__name__
            if kind == "MergeModulelist" and operation.dim == 0:
                stored, row_axis = stored.renamed(lambda name: _EXPERT_INDEX.sub(".{expert}.", name)), 1
            elif kind == "Transpose" and {operation.dim0 % axes, operation.dim1 % axes} == {axes - 2, axes - 1}:
                is_skipped = operation.check_dims and tuple(shapes.get(stored.tensors[0], ())) == self._shapes[weight]
                stored = stored._replace(is_transposed=not is_skipped)
            elif (
                kind in ("Chunk", "Split")
                and operation.dim == 0
                and len(converter.operations) == 1 < len(converter.target_patterns)
            ):
                weights = [
                    weight.replace(converter.target_patterns[0], pattern) for pattern in converter.target_patterns
                ]
                heights = [self._shapes[name][0] for name in weights]
                for index, name in enumerate(weights):
                    yield name, stored._replace(other_rows=(sum(heights[:index]), sum(heights[index + 1 :])))
                return
            elif not (kind == "Force16BytesAlignment" or (kind == "Concatenate" and operation.dim % axes == row_axis)):
                raise UserError(
                    f"{self._path.parent} stores {weight} in a form that graftwork does not read ({kind}). Load the "
                    "model in transformers, and save it with save_pretrained(folder, save_original_format=False)."
                )
        yield weight, stored
