"""How the layers are divided among pipeline stages."""

from itertools import combinations, pairwise

import pytest

from graftwork.config.settings import Settings
from graftwork.models.partition import stage_layers
from graftwork.models.source import ModelSource


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("vocabulary", [272, 3000])
def test_pipeline_stages_minimize_the_work_of_the_heaviest(model, stages, vocabulary):
    folder = model(
        "qwen3_moe", num_hidden_layers=9, mlp_only_layers=[0, 1], intermediate_size=200, vocab_size=vocabulary
    )
    attention = 2 * (4 + 2) * 12 * 32
    work = [attention + 3 * 32 * 200] * 2 + [attention + 32 * (3 * 2 * 10 + 4)] * 7
    work[-1] += 32 * vocabulary
    found = stage_layers(ModelSource.open(Settings(model=str(folder))).family.decoder_spec(), stages)
    assert [layer for stage in found for layer in stage] == list(range(9)) and len(found) == stages and all(found)
    best = min(
        max(sum(work[a:b]) for a, b in pairwise([0, *cuts, 9])) for cuts in combinations(range(1, 9), stages - 1)
    )
    assert max(sum(work[layer] for layer in stage) for stage in found) == best
