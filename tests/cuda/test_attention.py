"""The CUDA kernels of softmax and linear attention against the PyTorch reference."""

import random

import pytest
import torch
from harness.checks import assert_close
from harness.engines import all_samples, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.flex_stand_in import listed
from harness.rows import random_examples, random_prompts

from graftwork.batch.forward_batch import Segment
from graftwork.kernels.cuda import attention, delta_mixer, delta_rule
from graftwork.kernels.cuda.attention import AttentionSizes
from graftwork.kernels.cuda.backend import CudaKernels
from graftwork.kernels.cuda.block_mask import BLOCK, Forest, forest_mask
from graftwork.kernels.cuda.self_check import ProbeInputs, probe_error
from graftwork.models import base

FAST = CudaKernels(self_check=False)
PLAIN, UNEQUAL = AttentionSizes(4, 2, 16, 16, 0.2), AttentionSizes(2, 2, 12, 5, 0.3, window=20)
SINKS = AttentionSizes(2, 1, 16, 16, 0.2, window=20, has_sinks=True)
RELATIVE, SPARSE = AttentionSizes(2, 1, 12, 12, 0.2, max_distance=30), AttentionSizes(2, 2, 20, 16, 0.2, top_k=40)
CAPPED = AttentionSizes(2, 1, 16, 16, 0.5, window=20, soft_cap=1.5)
CASES = [
    (attention.probe_tree_attention, (CAPPED,)),
    (attention.probe_prefill_attention, (CAPPED,)),
    (attention.probe_decode_attention, (CAPPED,)),
    *((attention.probe_packed_attention, (sizes,)) for sizes in (PLAIN, UNEQUAL)),
    *((attention.probe_tree_attention, (sizes,)) for sizes in (PLAIN, UNEQUAL, SINKS, RELATIVE, SPARSE)),
    *((attention.probe_prefill_attention, (sizes,)) for sizes in (PLAIN, UNEQUAL, SINKS, RELATIVE, SPARSE)),
    (attention.probe_cache_write, (3, 12)),
    (attention.probe_decode_attention, (AttentionSizes(36, 2, 12, 12, 0.2, window=1),)),
    (attention.probe_decode_attention, (AttentionSizes(2, 1, 16, 16, 0.2, has_sinks=True, max_distance=30),)),
    (attention.probe_decode_attention, (AttentionSizes(3, 1, 27, 20, 0.2, top_k=70),)),
    (delta_mixer.probe_convolution, (10, 1, 4)),
    (delta_mixer.probe_delta_qkv, (44, (4, 6, 5), torch.bfloat16)),
    *((delta_mixer.probe_gated_rms_norm, (3, 8, 1e-2, uses_silu)) for uses_silu in (False, True)),
    (delta_rule.probe_gated_delta_rule, (2, 16, 32)),
    (delta_rule.probe_kimi_delta_rule, (2, 16, 32)),
    (delta_rule.probe_recurrent_delta_rule, (2, 16, 32)),
]
FUSION_CASES = [
    (delta_mixer.probe_convolution, 256, 1, 4),
    (delta_mixer.probe_delta_qkv, 1024, (4, 128, 128), torch.float16),
    (delta_mixer.probe_gated_rms_norm, 4, 128, 1e-6, True),
]
HOPPER_CASES = [
    (attention.probe_cache_write, 4, 128),
    (attention.probe_decode_attention, AttentionSizes(28, 4, 128, 128, 0.1, 20, has_sinks=True, max_distance=512)),
    (attention.probe_decode_attention, AttentionSizes(64, 1, 576, 512, 0.1, top_k=2048)),
    (attention.probe_decode_attention, AttentionSizes(16, 8, 256, 256, 0.06, 20, soft_cap=50.0)),
    (attention.probe_decode_attention, AttentionSizes(8, 1, 512, 512, 1.0)),
]


@pytest.mark.parametrize(("probe", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel_matches_the_reference(like, probe, sizes):
    assert probe_error(FAST, probe, like, sizes) < 1


@pytest.mark.parametrize(("probe", "sizes"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_a_kernel_has_the_same_shapes_on_the_meta_device(probe, sizes):
    def layouts(device):
        results = probe(FAST, ProbeInputs(torch.device(device), torch.half, upcast=False), *sizes)
        return [(result.shape, result.dtype) for result in results]

    assert layouts("meta") == layouts("cuda" if torch.cuda.is_available() else "cpu")


class AttentionOnly(attention.CudaAttention, delta_rule.CudaDeltaRule):
    pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in fp32, where no rounding changes the selected keys")
@pytest.mark.parametrize("family", ["gpt_oss", "inkling_text", "glm_moe_dsa", "qwen3_next", "gemma2", "qwen4_text"])
def test_a_model_trains_and_samples_as_on_the_reference(model, monkeypatch, family):
    reference, batch = randomized(make_engine(model(family), kernels="torch")), random_examples(prefix=20)
    monkeypatch.setattr(base, "get_kernels", lambda _: AttentionOnly(self_check=False))
    fast = randomized(make_engine(model(family), kernels="torch"))
    assert_close(loss_and_gradients(fast, batch), loss_and_gradients(reference, batch), 1e-4)
    samples = fast.sample(random_prompts((17, 5), prefix=20), max_new_tokens=2)
    assert logprob_gap(reference, all_samples(samples)) < 1e-4


@pytest.mark.parametrize("seed", range(20))
def test_the_block_mask_lists_exactly_the_visible_blocks_of_a_random_forest(seed):
    rng, segments, paths, tokens = random.Random(seed), [], [], 0
    window = rng.choice([None, None, 1, 128, 129, 255, 256])
    for index in range(rng.randint(1, 7)):
        length, parent = rng.choice([1, 5, 127, 128, 129, 256]), rng.choice([None, *range(index)])
        segments.append(Segment(length, parent))
        paths.append(([] if parent is None else paths[parent]) + list(range(tokens, tokens + length)))
        tokens += length
    query_lengths = tuple(rng.randint(1, length) if seed % 2 else length for length, _ in segments)
    runs = [(path, len(path) - back) for i, path in enumerate(paths) for back in reversed(range(query_lengths[i]))]
    visible = torch.zeros([max(2 * BLOCK, size + -size % BLOCK) for size in (len(runs), tokens)], dtype=torch.bool)
    for row, (path, end) in zip(visible.numpy(), runs, strict=False):
        row[path[max(0, end - (window or end)) : end]] = True
    counts = visible.view(len(visible) // BLOCK, BLOCK, -1, BLOCK).sum((1, 3))

    lists = forest_mask(Forest(tuple(segments), query_lengths), window, torch.device("cpu")).blocks
    assert torch.equal(listed(*lists[:2]).bool(), (counts > 0) & (counts < BLOCK**2))
    assert torch.equal(listed(*lists[2:4]).bool(), counts == BLOCK**2)
