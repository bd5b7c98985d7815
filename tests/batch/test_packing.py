import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graftwork import Example, UserError
from graftwork.batch.balance import assign_replicas, outline
from graftwork.batch.packing import Packer

CPU = torch.device("cpu")


@st.composite
def examples(draw):
    """Builds examples from runs of few distinct tokens, so that they often share prefixes of any length."""
    runs = draw(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 3, 16, 20])), min_size=1, max_size=4))
    tokens = [token for token, length in runs for _ in range(length)]
    weights = draw(st.lists(st.sampled_from([0, 0, 1, 0.5]), min_size=len(tokens) - 1, max_size=len(tokens) - 1))
    return Example(tokens, weights)


def path_to(batch, token):
    """Returns the indices of the tokens that `token` attends to, itself included."""
    segments = batch.forward_batch.context
    ends = np.cumsum([segment.length for segment in segments])
    index, seen = int(np.searchsorted(ends, token, side="right")), []
    while index is not None:
        seen = [*range(ends[index] - segments[index].length, min(ends[index], token + 1)), *seen]
        index = segments[index].parent
    return seen


@given(st.lists(examples(), max_size=8), st.integers(1, 150), st.booleans())
def test_each_weighted_token_is_scored_once_in_its_own_context(batch, budget, share):
    found = {}
    for micro in Packer(budget, CPU, share_prefixes=share).pack(batch):
        assert len(micro.tokens) <= budget or len(micro.units) == 1
        owners = np.repeat(micro.units, micro.counts)
        for owner, output, target, weight in zip(
            owners, micro.outputs, micro.targets.tokens, micro.weights, strict=True
        ):
            path = path_to(micro, int(output))
            assert micro.forward_batch.positions[path].tolist() == list(range(len(path)))
            found.setdefault(owner, []).append(([*micro.tokens[path].tolist(), int(target)], float(weight)))
    for index, example in enumerate(batch):
        expected = [(example.tokens[: at + 2].tolist(), weight) for at, weight in enumerate(example.weights) if weight]
        assert found.get(index, []) == expected


def test_a_common_prefix_is_packed_once():
    batch = [Example([*range(40), 100 + index, 7, 8]) for index in range(5)]
    (micro,) = Packer(1000, CPU).pack(batch)
    assert len(micro.tokens) == 40 + 5 * 2


@pytest.mark.parametrize(
    ("tokens", "weights", "named"),
    [([], None, "non-empty"), ([1.5], None, "integers"), ([1, 2], [1, 1], "1 weights"), ([1, 2], [np.nan], "finite")],
)
def test_a_malformed_example_is_refused(tokens, weights, named):
    with pytest.raises(UserError, match=named):
        Example(tokens, weights)


def test_a_long_shared_prefix_does_not_let_a_micro_batch_grow_without_bound():
    batch = [Example([*range(900), index, 0]) for index in range(50)]
    assert max(len(micro.outputs) for micro in Packer(1200, CPU).pack(batch)) <= 16 * 1200


def micro_batches_per_replica(batch, replicas):
    packer = Packer(10**6, torch.device("cpu"))
    owners = assign_replicas(outline(packer, batch), replicas)
    return [list(packer.pack(batch, np.flatnonzero(owners == replica))) for replica in range(replicas)]


@given(st.lists(st.integers(2, 300), min_size=1, max_size=20), st.integers(2, 5))
def test_replicas_differ_by_at_most_one_row_of_tokens(lengths, replicas):
    found = micro_batches_per_replica([Example([index] * length) for index, length in enumerate(lengths)], replicas)
    assert sorted(unit for replica in found for micro in replica for unit in micro.units) == list(range(len(lengths)))
    tokens = [sum(len(micro.tokens) for micro in replica) for replica in found]
    assert max(tokens) - min(tokens) <= max(lengths)


def test_units_with_little_or_nothing_to_score_are_shared_out():
    batch = [(Example([1]), Example([1, 2])), Example([3]), Example([4, 5], [0]), Example([6, 7])]
    found = micro_batches_per_replica(batch, 5)
    assert sorted(micro.units for own in found for micro in own) == [(0,), (3,)]


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("groups", "expected"), [(4, [2 * 180, 2 * 180]), (1, [140, 140])])
def test_a_group_stays_on_one_replica_unless_another_would_idle(groups, expected, is_shuffled):
    batch = [
        Example([group] * 100 + [place + 9] * 11, [0] * 99 + [1] * 11) for group in range(groups) for place in range(8)
    ]
    batch = np.random.default_rng(0).permutation(batch).tolist() if is_shuffled else batch
    assert [len(micro.tokens) for (micro,) in micro_batches_per_replica(batch, 2)] == expected


@pytest.mark.parametrize(
    ("system_prompts", "group_size", "question", "spread"),
    [(1, 1, 0, 1.02), (1, 8, 0, 1.1), (1, 8, 20, 1.1), (2, 1, 0, 1.1)],
)
def test_many_replicas_compute_about_as_many_tokens(system_prompts, group_size, question, spread):
    """With a `question`, the rows of a group share a document and not their whole prompt, and come in any order."""
    random, batch = np.random.default_rng(0), []

    def tokens(typical):
        return random.integers(9, 999, int(random.lognormal(np.log(typical), 0.5)) + 1).tolist()

    for group in range(256 // group_size):
        shared = [group % system_prompts] * 60 + tokens(200)
        for _ in range(group_size):
            prompt, answer = shared + (tokens(question) if question else []), tokens(300)
            batch.append(Example(prompt + answer, [0] * (len(prompt) - 1) + [1] * len(answer)))
    batch = random.permutation(batch).tolist() if question else batch
    loads = [len(micro.tokens) for (micro,) in micro_batches_per_replica(batch, 16)]
    ((together,),) = micro_batches_per_replica(batch, 1)
    assert max(loads) < spread * (len(together.tokens) / 16 + 60)


@given(st.lists(st.tuples(examples(), st.integers(0, 2)), max_size=8), st.integers(1, 300))
def test_no_block_holds_the_tokens_of_two_adapters(items, budget):
    batch, indices = [example for example, _ in items], [index for _, index in items]
    for micro in Packer(budget, CPU, ("a", "b", "c"), adapter_indices=indices, adapter_block=8).pack(batch):
        assert len(micro.tokens) <= budget or len(micro.units) == 1
        owners = micro.forward_batch.lora.mapping.adapter_indices
        assert all(len(block.unique()) == 1 for block in owners.split(8))
        assert owners[micro.outputs].tolist() == np.repeat([indices[i] for i in micro.units], micro.counts).tolist()
