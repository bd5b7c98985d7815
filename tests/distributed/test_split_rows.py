"""What a micro-batch carries beside its tokens survives context parallelism and sequence parallelism."""

from functools import partial

import numpy as np
import pytest
import torch
from harness import split_rows
from harness.checks import assert_close, assert_identical
from harness.engines import make_engine, randomized
from harness.marks import slow_except
from harness.rows import random_examples
from harness.sizes import EXPERTS, TOP_K, VOCABULARY

from graftwork import Example, launch, load_settings
from graftwork.batch.example import Replay
from graftwork.batch.packing import Packer
from graftwork.batch.token_split import TokenSplit
from graftwork.distributed.collectives import RankGroup
from graftwork.distributed.head_split import HeadSplit

LAYOUTS = {"cp2": {"cp": 2}, "cp5-over-4-heads": {"cp": 5}, "tp2-sequence": {"tp": 2, "sequence": True}}


def as_sampled(example, rng):
    """With random routes, which no router would choose, and a few kept tokens at most positions."""
    positions = len(example.weights)
    routes = rng.random((positions, 2, EXPERTS)).argsort()[..., :TOP_K].astype(np.int16)
    kept = [np.unique([token, *rng.integers(VOCABULARY, size=4)])[: 5 * (token % 3)] for token in example.tokens[1:]]
    replay = Replay(0.7, routes, np.array(list(map(len, kept))), np.concatenate(kept).astype(np.int32))
    return Example(example.tokens, example.weights, replay)


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "cp2"))
def test_replay_whole_row_losses_mixed_adapters_and_offloading_equal_one_process(model, tmp_path, layout):
    rng = np.random.default_rng(0)
    batch = [*(as_sampled(example, rng) for example in random_examples((31, 8, 12))), Example([5, 6])]
    batch += random_examples((4, 9), prefix=25, seed=1)
    variants = [{}, {"offload": "disk"}, *[{"batch_invariant": True}] * ("tp" not in LAYOUTS[layout])]
    randomized(make_engine(folder := model("qwen3_moe"))).export(tmp_path / "adapter")
    common = {"model": folder, "adapter": tmp_path / "adapter", "dtype": "float32", "train.micro_batch_tokens": 30}

    def run(parallel):
        cases = [load_settings(**common | variant, parallel=parallel) for variant in variants]
        return launch(partial(split_rows.measure, cases=cases, batch=batch), cases[0])

    for variant, found, expected in zip(variants, run(LAYOUTS[layout]), run({}), strict=True):
        assert_close(found, expected)
        if "batch_invariant" in variant:
            assert_identical(*({name: side[name] for name in side if "scores" in name} for side in (found, expected)))


@pytest.mark.parametrize("cp", [2, 3, 8])
def test_ranks_get_equal_shares_of_a_rows_tokens_and_of_its_trained_ones(cp):
    row = Example(np.arange(1002), np.arange(1001) >= 900)
    splits = (TokenSplit(rank, cp) for rank in range(cp))
    batches = [next(Packer(10, torch.device("cpu"), split=split).pack([row])) for split in splits]
    assert {batch.size for batch in batches} == {-(-1001 // cp)}
    assert {len(batch.outputs) for batch in batches} <= {101 // cp, 101 // cp + 1}
    assert sorted(torch.cat([batch.tokens[batch.outputs] for batch in batches]).tolist()) == list(range(900, 1001))


@pytest.mark.parametrize(("heads", "cp"), [(9, 2), (32, 8), (96, 7), (3, 8)])
def test_no_rank_attends_for_more_heads_than_it_must(heads, cp):
    shares = [HeadSplit(RankGroup(rank=rank, size=cp), heads).own for rank in range(cp)]
    assert len(shares[0]) == max(map(len, shares)) == -(-heads // cp)
    assert set().union(*shares) == set(range(heads))
