"""Recording a pass on a CPU, and replaying it."""

from unittest.mock import patch

import pytest
import torch
from harness.checks import assert_identical, random
from harness.engines import all_samples, logprob_gap, make_engine, randomized
from harness.rows import random_prompts
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from graftwork.kernels.cpu.backend import CpuKernels
from graftwork.kernels.cpu.graphs import BatchPadding, CpuGraphRecorder

KERNELS = CpuKernels()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_sees_new_inputs_and_weights_without_running_the_function(mode):
    x, weight, addresses = random(8, 40), random(40, 40) / 6, []

    def run():
        hidden = x
        for _ in range(20):  # compiled kernels, PyTorch's own operations, views, copies and a constant
            product = KERNELS.matmul(hidden, weight)
            addresses.append(product.data_ptr())
            first, second = product.double().tanh().float().chunk(2, dim=1)
            hidden = KERNELS.add(x, torch.cat([second, first], dim=1).mul_(torch.tensor([0.5])), 0.3)
        return [hidden, *hidden.topk(2)]

    with mode():
        padding = BatchPadding()
        replay = CpuGraphRecorder(padding).capture(run)
        assert len(set(addresses)) < 8  # the layers take turns in a few blocks
        for padding.real_rows, padding.padded_rows in ((8, 8), (3, 8)):
            x.cos_()[padding.real_rows :] = x[0]
            weight.neg_()
            expected, calls = run(), len(addresses)
            assert_identical(replay(), expected)
            assert len(addresses) == calls


def test_a_read_on_the_host_cannot_be_recorded():
    x = random(3)
    with pytest.raises(RuntimeError, match="reads a value on the host"):
        CpuGraphRecorder(BatchPadding()).capture(lambda: [x * float(x.sum())])


@pytest.mark.parametrize("settings", [{}, {"tuning": "full", "dtype": "bfloat16"}], ids=["lora", "full"])
def test_an_update_is_seen_without_recording_again(model, settings):
    engine, counts, rollouts = randomized(make_engine(model("qwen3_moe"), device="cpu", **settings)), [], []
    with patch.object(CpuGraphRecorder, "capture", autospec=True, side_effect=CpuGraphRecorder.capture) as capture:
        for _ in range(2):
            rollouts.append(all_samples(engine.sample(random_prompts((9,)), seed=0, n=4, max_new_tokens=4)))
            counts.append(capture.call_count)
            assert logprob_gap(engine, rollouts[-1]) == 0
            engine.forward_backward([sample.example() for sample in rollouts[-1]])
            engine.optim_step(lr=0.01)
    assert counts == [1, 1] and rollouts[0][0].logprobs != rollouts[1][0].logprobs


def test_a_kept_sampler_survives_inference_mode_and_parameters_that_move(model):
    engine, options = randomized(make_engine(model("llama"), device="cpu")), {"seed": 0, "n": 2, "max_new_tokens": 4}
    with torch.inference_mode():
        engine.sample(random_prompts((9,)), **options)
    parameters = list(engine.trainable_parameters().values())
    old_memory = [parameter.data for parameter in parameters]
    vector_to_parameters(2 * parameters_to_vector(parameters).detach(), parameters)
    assert old_memory[0].data_ptr() != parameters[0].data_ptr()
    assert logprob_gap(engine, all_samples(engine.sample(random_prompts((9,)), **options))) == 0
