"""Memory and time for a Llama of 7 billion bf16 parameters on one GPU: python benchmarks/large_model.py [LAYERS]"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from sweep import driver
from sweep.architecture import Specimen

import gm

TOKENS = 512


def measured(label, work, plain=None):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, result = time.perf_counter(), work()
    peak, seconds = torch.cuda.max_memory_allocated(), time.perf_counter() - start
    found = [result.get(name) for name in ("status", "cause", "where", "checks", "sees")] if plain else ""
    print(
        f"{label}: {peak / 1e9:.1f} GB, {peak / (plain or peak):.2f} of a plain pass, {seconds:.1f} s {found}",
        flush=True,
    )
    return peak


def main(layers=35):
    config = transformers.LlamaConfig(num_hidden_layers=int(layers), use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    specimen = Specimen(model, {"input_ids": (gm.rand(1, TOKENS) * config.vocab_size).long().cuda()})
    print(f"{model.num_parameters() / 1e9:.2f} billion parameters, {TOKENS} tokens, {torch.cuda.get_device_name()}")
    plain = measured("plain pass", torch.no_grad()(lambda: model(**specimen.inputs)))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        driver.set_up(folder)
        (folder / "pyproject.toml").write_text("[tool.gm]\nmax-git-mb = 200\n")

        def check():
            return driver.check(folder, "llama", specimen, ("fp32",), "cuda", ("fp32",))["fp32"]

        measured("record", lambda: driver.record(folder, "llama", specimen, ("fp32",), "cuda"), plain)
        measured("check", check, plain)
        model.set_attn_implementation("eager")
        measured("check with another attention kernel", check, plain)
        model.model.layers[len(model.model.layers) // 2].mlp.register_forward_hook(lambda _, x, y: y * 1.01)
        measured("check with one MLP 1% larger", check, plain)


if __name__ == "__main__":
    main(*sys.argv[1:])
