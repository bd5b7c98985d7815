"""What the tests share. Import from the module that has it, as in `from harness.engines import make_engine`.

Most tests take a tiny random model from the `model` fixture (in tests/conftest.py), run graftwork on it, and compare
the result with an oracle: transformers and PEFT running the same model.

Models
    sizes               The sizes of every family's tiny model. A new family gets an entry here.
    models              Saves a tiny random model of a family, and adds a tokenizer to it.
    kimi_k3             Kimi K3, which transformers cannot build: the golden checkpoint and random ones.
    chat                Tokenizers under real chat templates, and messages to encode with them.
    marked_rows         A row as the model sees it, under a very short chat template.
    kimi_tokenizer      A small tokenizer in Kimi's file format.
    adapter_files       LoRA adapters written by hand, in the layouts of other tools.

Inputs and expected values
    rows                Random examples and prompts, and JSON Lines files of them.
    run_events          The events of a made-up training run, for testing callbacks.
    files               Edits a saved config or safetensors file.
    oracles             Log-probabilities, losses and adapters from transformers and PEFT.
    checks              Compares dicts of tensors, and a fast kernel with its reference implementation.

Running graftwork
    engines             Makes an engine in this process or on a rank, and observes it through its public methods.
    offloading          Makes an engine that offloads by a given plan, whatever the memory at hand.
    runs                Starts `graftwork train` in a subprocess, and reads and compares run folders.
    servers             Starts `graftwork serve` on loopback. It alone imports the Tinker and OpenAI clients.
    on_ranks            Functions for `graftwork.launch` to run on every rank.
    sampling_ranks      The same for the sampler: one script of requests, and what its passes overlap and gather.
    meta_ranks          A script that builds the pipeline stages of a recipe on the meta device.
    internals           The few facts that have no public accessor. It alone uses graftwork's private attributes.

CPU stand-ins for a GPU and its libraries
    card                A second device, which runs the CUDA branches and counts their waits.
    fast_interpreter    Spares Triton's interpreter work that has no effect.
    flash_stand_in      PyTorch's varlen flash attention.
    hybridep_stand_in   DeepEP's HybridEP buffer.
    loopback_hub        A small Hugging Face hub, and ranks that download from it.
    cluster_ranks       Ranks that use HybridEP, the second device, or a pipeline's longer time-out.
    cuda_ranks          Ranks that run the fused kernels in Triton's interpreter.

A folder of tests imports graftwork's public names, this package, the package of graftwork that it is named after, and
the types that the package takes as arguments. tests/cuda holds everything that is worth running on a GPU, whatever its
package. The files directly in tests/ check the docs, the recipes, the stored formats and top-level modules.

This file imports nothing, so that ranks start quickly.
"""
