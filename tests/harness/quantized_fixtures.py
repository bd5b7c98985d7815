"""The checkpoints in tests/golden/quantized, which the real quantizers wrote, and the checks that any such one passes.

Beside each lies the SHA-256 of every tensor as its quantizer dequantized it. tests/checkpoint/check_quantizers.py
writes them again.
"""

import hashlib
import json
from pathlib import Path

from graftwork.checkpoint.hf_checkpoint import HfCheckpoint
from graftwork.models.family_schema import FamilySchema
from harness.checks import assert_close
from harness.engines import all_samples, logprob_gap, loss_and_gradients, make_engine, randomized
from harness.oracles import assert_same_scores, load_oracle
from harness.rows import random_examples, random_prompts

FIXTURES = Path(__file__).parents[1] / "golden/quantized"
DIGESTS = "dequantized.json"


def digests(tensors, dtype):
    """Adding zero makes -0 and 0 alike."""
    values = {name: tensor.to(dtype).float() + 0 for name, tensor in tensors.items()}
    return {name: hashlib.sha256(values[name].contiguous().numpy()).hexdigest()[:16] for name in sorted(values)}


def stored_weights(folder):
    config = folder / "config.json"
    return HfCheckpoint(str(folder), FamilySchema(json.loads(config.read_text()), config)).dequantized().tensors


def assert_trains_as_dequantized(folder, plain, command, scratch, **settings):
    """Checks training, sampling and merging against `plain`, which has the same values unquantized."""
    engine, reference = (randomized(make_engine(base, **settings)) for base in (folder, plain))
    assert_close(loss_and_gradients(engine, random_examples()), loss_and_gradients(reference, random_examples()))
    assert logprob_gap(reference, all_samples(engine.sample(random_prompts(), n=1, max_new_tokens=3))) < 2e-4
    engine.export(adapter := scratch / "adapter")
    command("adapter merge", {"model": folder, "adapter": adapter, "output": scratch / "merged", "dtype": "float32"})
    assert_same_scores(engine, load_oracle(scratch / "merged"), atol=3e-4)
    return engine
