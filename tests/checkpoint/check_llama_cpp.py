"""Compares our log-probabilities with those of a real llama.cpp on GGUF adapters. `make test-llama-cpp` runs this.

LLAMA_SERVER is the path of llama-server, and LLAMA_CONVERTER that of convert_hf_to_gguf.py. Every base is in fp32.
"""

import io
import multiprocessing
import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import sentencepiece
import torch
from harness.engines import make_engine, randomized
from harness.models import save_model
from harness.sizes import MULTIMODAL

from graftwork import Example
from graftwork.checkpoint.gguf_export import ARCHITECTURES
from graftwork.hub import SMALL_FILES, resolve_folder

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
TOLERANCE, NEW_TOKENS = 1e-3, 16
MIXED = {"rank": 6, "rslora": True, "alpha": 8, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {"o_proj": 3}}
# llama.cpp takes some sizes and constants for granted, so these models are plainer than those of other tests.
TINY = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "initializer_range": 0.1}
TINY |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
# Its GELU comes from a table in fp16, which at larger weights puts even the base model 1e-3 away.
_GEMMA = {"query_pre_attn_scalar": 16, "tie_word_embeddings": True, "sliding_window": 128, "initializer_range": 0.05}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
CHANGES = {
    "qwen2": {"vocab_size": 400},
    "qwen2_moe": _SHARED,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "glm4_moe": _EXPERTS | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0},
    "minimax_m2": {"rotary_dim": 8, "scoring_func": "sigmoid"},
    "mixtral": {"sliding_window": None},
    "ministral3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "phi3": {"rope_parameters": _ROPE, "original_max_position_embeddings": 256},
    "gemma2": _GEMMA | {"vocab_size": 400, "attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": None},
    "olmo3": {"num_hidden_layers": 4, "layer_types": None, "rope_parameters": None},
    "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _ROPE},
}
GLM_TOKENS = {"<repo_name>": "[gMASK]", "<reponame>": "<|user|>", "<file_sep>": "<|observation|>"}
EXTRA_TARGETS = {"qwen2_moe": ["*.mlp.gate", "shared_expert_gate"], "qwen3_moe": ["*.mlp.gate"], "gpt_oss": ["router"]}
EXTRA_TARGETS |= {"granitemoe": ["router"], "mixtral": ["*.mlp.gate"], "glm4_moe": ["*.mlp.gate"]}


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # Granite takes 5 GB


@contextmanager
def llama_server(*arguments, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-np", "1", "-t", "1", "--no-warmup"]
    argv = [os.environ["LLAMA_SERVER"], *arguments, *exact, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file, subprocess.Popen(argv, stdout=file, stderr=file) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
                while True:
                    assert process.poll() is None, log.read_text(errors="replace")
                    with suppress(httpx.TransportError):
                        if client.get("/health").is_success:
                            break
                    time.sleep(0.1)
                yield client
        finally:
            process.kill()


def convert(model, output):
    """Runs the converter in a fork, which has imported PyTorch already. It needs its own copy of `gguf`."""

    def run():
        script = Path(os.environ["LLAMA_CONVERTER"])
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        sys.path.insert(0, str(script.parent))
        sys.argv = [str(script), str(model), "--outtype", "f32", "--outfile", str(output)]
        with output.with_suffix(".log").open("w", buffering=1) as sys.stderr:
            try:
                runpy.run_path(str(script), run_name="__main__")
            except Exception:
                traceback.print_exc()
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    log = output.with_suffix(".log").read_text()
    assert output.exists() and "Traceback" not in log, log[-2000:]
    return output


def greedy(client, prompt, scale):
    """The tokens that llama.cpp writes with the adapter at this scale, and its log-probabilities of them."""
    request = {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0, "n_probs": 1, "cache_prompt": False}
    # The server reports on whole characters only, so the text is held to ASCII. That changes no log-probability.
    request |= {"grammar": "root ::= [ -~]+", "ignore_eos": True, "lora": [{"id": 0, "scale": scale}]}
    answer = client.post("/completion", json=request)
    assert answer.is_success, answer.text
    steps = answer.json()["completion_probabilities"]
    return prompt + [step["id"] for step in steps], torch.tensor([step["logprob"] for step in steps])


def compare(name, command, folder, scratch, prompts, lora):
    engine = randomized(make_engine(folder, lora=lora))
    engine.export(scratch / "peft")
    keys = {"model": folder, "adapter": scratch / "peft", "lora.export": "gguf", "output": scratch / "gguf"}
    command("adapter convert", keys)
    base = convert(folder, scratch / "base.gguf")
    with llama_server("-m", base, "--lora", scratch / "gguf/adapter.gguf", log=scratch / "log") as client:
        with_adapter, without = ([greedy(client, prompt, scale) for prompt in prompts] for scale in (1, 0))

    def gaps(answers, policy):
        scores = engine.score([Example(tokens) for tokens, _ in answers], policy=policy)
        pairs = zip(scores, answers, strict=True)
        return torch.cat([ours[len(ours) - len(theirs) :] - theirs for ours, (_, theirs) in pairs]).abs()

    gap, of_base, effect = gaps(with_adapter, "live"), gaps(without, "base"), gaps(with_adapter, "base")
    figures = f"differs by {gap.max():.1e} (the base alone by {of_base.max():.1e}) over {len(gap)} tokens"
    print(f"\n{name}: {figures}, and the adapter moves them by {effect.max():.2f}")
    assert len(gap) == len(prompts) * NEW_TOKENS and gap.max() < TOLERANCE and effect.max() > 100 * TOLERANCE


def add_tokenizer(folder, family):
    """The converter knows a tokenizer by its hash, so tiny models borrow SmolLM2's. Two need SentencePiece's."""
    if family not in ("gemma2", "qwen2"):
        for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
            text = (resolve_folder(SMOLLM2) / name).read_text()
            for spare, wanted in GLM_TOKENS.items() if family == "glm4_moe" else ():
                text = text.replace(spare, wanted)
            (folder / name).write_text(text)
        return
    words, trained = iter(Path(__file__).read_text().splitlines()), io.BytesIO()
    options = {"vocab_size": 400, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=words, model_writer=trained, **options)
    (folder / "tokenizer.model").write_bytes(trained.getvalue())


@pytest.mark.parametrize("family", [*ARCHITECTURES, "gemma3", "mistral3"])
def test_a_tiny_model(command, scratch, family):
    text_family = MULTIMODAL.get(family, [family])[0]
    sizes = TINY | CHANGES.get(text_family, {})
    folder = save_model(scratch / "model", family, **sizes)
    add_tokenizer(folder, text_family)
    targets = ["attn", "mlp", *EXTRA_TARGETS.get(family, ()), *([] if "gemma" in family else ["unembed"])]
    experts = {"qwen3_moe": "separate", "olmoe": "shared_outer"}.get(family, "fused")
    lora = MIXED | {"targets": targets, "experts": experts} | ({"rank_pattern": {}} if family == "phi3" else {})
    if family == "glm4_moe":
        lora |= {"exclude": ["o_proj", "*.mlp.down_proj", "*.shared_experts.down_proj"], "alpha_pattern": {"v_proj": 3}}
    prompts = torch.randint(260, 400, (4, 12), generator=torch.Generator().manual_seed(0)).tolist()
    compare(family, command, folder, scratch, prompts, lora)


@pytest.mark.parametrize(
    ("family", "target", "symptom"),
    [
        ("llama", "unembed", "'output.weight' does not exist"),
        ("glm4_moe", "o_proj", "GGML_OP_MUL_MAT"),
        ("glm4_moe", "*.shared_experts.down_proj", "GGML_OP_MUL_MAT"),
    ],
)
def test_llama_cpp_fails_on_what_graftwork_refuses(scratch, monkeypatch, family, target, symptom):
    monkeypatch.setattr("graftwork.checkpoint.gguf_export.llama_cpp_failures", lambda *_: ())
    folder = save_model(scratch / "model", family, **TINY | CHANGES.get(family, {}), tie_word_embeddings=True)
    add_tokenizer(folder, family)
    make_engine(folder, lora={"targets": target, "export": "gguf"}).export(scratch / "gguf")
    arguments = "-m", convert(folder, scratch / "base.gguf"), "--lora", scratch / "gguf/adapter.gguf"
    with pytest.raises(AssertionError, match=symptom), llama_server(*arguments, log=scratch / "log"):
        pass


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_a_real_model(command, scratch, name):
    from transformers import AutoTokenizer

    folder = resolve_folder(name, (*SMALL_FILES, "*.safetensors"))
    questions = ("Why is the sky blue?", "Write a limerick about a cat.", "What is 17 times 23?", "Name three rivers.")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    compare(name, command, folder, scratch, prompts, MIXED | {"alpha": 2, "alpha_pattern": {"o_proj": 1}})
