"""False alarms and planted faults in the built-in forms, over ten small architectures.

    python benchmarks/forms.py [--device cuda] [--workers 16] [--budget 100]

Each architecture gets a CPU baseline. Each form is then checked healthy, and with the output of one layer 0.1% larger
inside the form alone. On a GPU, `compile` and `export` are also checked under bf16 and with bf16 weights.

The architectures are ResNet, MobileNet, ConvNeXt, U-Net, ViT, a transformer encoder, Llama, an LSTM, a GRU and
RetinaNet. torch cannot export RetinaNet or script Llama. Faults in parallel forms are planted by `GM_TEST_RANKS="2 4"
pytest tests/forms/test_ranks.py`.
"""

import argparse
import contextlib
import dataclasses
import importlib
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import warnings
import zlib
from collections import Counter
from pathlib import Path

# torch reads these as it is imported. The last lets libraries ask for a GPU without starting CUDA before a fork.
os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import torch
from torch import nn

import gm
from gm.cases import streams
from gm.cases.discover import discover
from gm.config import Project
from gm.environment.detect import CPU, resolve_device
from gm.forms.engine import Engine
from gm.store.pending import Pending
from gm.store.store import Store
from gm.tensors.tree import mapped, tensors_in
from gm.workflows.accept.apply import settle
from gm.workflows.check.case import check_case
from gm.workflows.request import Decision, Policy, Request

FORMS = ("compile", "export", "onnx", "script", "ddp", "fsdp")  # in the order in which they are checked
WITH_FAULTS = ("compile", "export", "script", "onnx")
IN_BF16 = ("compile", "export")
GAIN = 1.001
_NO_KERNEL = ("detector", "bf16 weights")  # torchvision has no NMS in bf16


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.mix = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.rnn, self.head = kind(16, 16, batch_first=True), nn.Linear(16, 8)

    def forward(self, tokens):
        return self.head(self.rnn(self.mix(self.embed(tokens)))[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.down = nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1), nn.GroupNorm(2, 16), nn.SiLU())
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.stem(x)
        return self.head(torch.cat([self.up(self.down(skip)), skip], 1))


def tokens():
    return (gm.rand(4, 6) * 50).long()


def resnet():
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(*stem, BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut), *head), gm.randn(4, 3, 16, 16)


def mobilenet():
    from torchvision.models import MobileNetV2

    return MobileNetV2(10, 0.25, [[1, 16, 1, 1], [4, 32, 2, 2]]), gm.randn(4, 3, 16, 16)


def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)], num_classes=10), gm.randn(4, 3, 16, 16)


def vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=10), gm.randn(4, 3, 16, 16)


def encoder():
    layers = [nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", norm_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 16), *layers, nn.Linear(16, 8)), gm.randn(6, 4, 8)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)), tokens()


def detector():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    model = RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors, topk_candidates=40, detections_per_img=10)
    return model, [gm.rand(3, 32, 32)]


ARCHITECTURES = {
    "detector": detector,
    "llama": llama,
    "vit": vit,
    "mobilenet": mobilenet,
    "lstm": lambda: (Tagger(nn.LSTM), tokens()),
    "gru": lambda: (Tagger(nn.GRU), tokens()),
    "encoder": encoder,
    "convnext": convnext,
    "resnet": resnet,
    "unet": lambda: (UNet(), gm.randn(4, 3, 8, 8)),
}


def build(name, dtype=torch.float32):
    streams.restart()
    model, inputs = ARCHITECTURES[name]()
    model = gm.seeded(model).eval()
    for each in model.parameters():
        each.data = each.data.to(dtype)
    for buffer_name, each in model.named_buffers():
        if each.is_floating_point() and "inv_freq" not in buffer_name:
            each.data = each.data.to(dtype)
    return model, mapped(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def planted_layer(name, form, number):
    """A layer that the model calls, and whose size its result depends on: a norm behind a layer undoes the fault."""
    model, inputs = build(name)
    called = []
    for label, module in model.named_modules():
        if type(module) in (nn.Linear, nn.Conv2d, nn.ConvTranspose2d):
            module.register_forward_hook(lambda *_, label=label: called.append(label))
    with torch.no_grad():
        healthy, layers = floats(model(inputs)), list(dict.fromkeys(called))
        start = zlib.crc32(f"{name} {form}".encode()) + number * max(1, len(layers) // 3)
        for label in (layers[(start + step) % len(layers)] for step in range(len(layers))):
            faulty = floats(plant(build(name)[0], label)(inputs))
            if faulty.shape != healthy.shape or (faulty - healthy).norm() > 1e-5 * healthy.norm():
                return label
    raise ValueError(f"No layer of {name} has an effect.")


def floats(value):
    return torch.cat([tensor.flatten() for tensor in tensors_in(value) if tensor.is_floating_point()])


def plant(model, label):
    layer = model.get_submodule(label)
    for tensor in (layer.weight, layer.bias):
        if tensor is not None:
            tensor.data = tensor.data * GAIN
    return model


def faulty(form, label):
    """The built-in form, as a user's own that gets one layer wrong."""
    convert = Engine.of(form).form.convert
    return gm.Form(form, lambda model, inputs: convert(plant(model, label), inputs))


def declare():
    """The cases of the project that the benchmark writes. A rank finds them there."""
    for name in ARCHITECTURES:
        forms = {"forms": FORMS, "precisions": ("fp32", "bf16")}
        gm.case(name=name, **forms)(lambda name=name: build(name))
        gm.case(name=f"{name}-bf16-weights", forms=FORMS)(lambda name=name: build(name, torch.bfloat16))


def work(folder, device, name, forms, kind):
    """Record one architecture, for the form `eager`, or check some of its forms. Gives a row for each."""
    store = Store(Project.at(folder))
    case, planted = discover(store.project).cases[name + "-bf16-weights" * (kind == "bf16 weights")], None
    if forms == ("eager",):
        request, pending = Request(Policy("regenerate"), precisions=("fp32",)), Pending(store.project.pending)
        saved = [each.save(pending, request.policy) for each in check_case(store, case, CPU, request)]
        return [row_of(settle(store, saved, Decision())[0])]
    if kind.startswith("fault"):
        planted = planted_layer(name, forms[0], int(kind.split()[1]))
        case = dataclasses.replace(case, forms={forms[0]: faulty(forms[0], planted)})
    asked = Request(precisions=("bf16" if kind == "bf16" else "fp32",), forms=forms)
    results = [each.result for each in check_case(store, case, resolve_device(device), asked)]
    if results[0].form is None:
        return [row_of(results[0]) | {"status": f"eager {results[0].status}"}] * len(forms)
    return [row_of(result) | {"planted": planted} for result in results]


def row_of(result):
    said = result.message or (result.diagnosis.summary if result.diagnosis else "")
    return {"status": result.status, "where": result.where, "sees": result.sees, "said": said, "notes": result.warnings}


def tasks_of(options):
    """The recordings, and the checks. Forms with ranks share one launch."""
    alone, with_ranks = (
        [form for form in FORMS if form in options.forms and (form in WITH_FAULTS) == is_so] for is_so in (True, False)
    )
    in_bf16 = ["bf16", "bf16 weights"] * (options.bf16 or options.device != "cpu")
    faults = [f"fault {number}" for number in range(options.faults)]
    checks = [((form,), kind) for form in alone for kind in ("healthy", *in_bf16 * (form in IN_BF16), *faults)]
    checks += [(tuple(with_ranks), "healthy")] * bool(with_ranks)
    recordings = [(("eager",), kind) for kind in ("healthy", *in_bf16[1:])]
    whole = ([(name, *task) for task in tasks for name in options.only] for tasks in (recordings, checks))
    return ([task for task in tasks if task[::2] != _NO_KERNEL] for tasks in whole)


def child(folder, device, task, pipe):
    os.setsid()
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    pipe.send(work(folder, device, *task))


def context_for(device):
    """Forks share this process's imports. That fails on a GPU if one of those has started CUDA."""
    probe = multiprocessing.get_context("fork").Process(target=torch.zeros, args=(1,), kwargs={"device": device})
    probe.start()
    probe.join()
    return multiprocessing.get_context("spawn" if probe.exitcode else "fork")


def run(tasks, context, folder, options, deadline):
    """Each task in a process of its own. The rows are by architecture, form and kind."""
    waiting, running, rows = list(tasks), {}, {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < options.workers:
                task, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=child, args=(folder, options.device, task, theirs))
                process.start()
                theirs.close()
                running[ours] = task, process, time.monotonic()
            for pipe in multiprocessing.connection.wait(running, 1):
                (name, forms, kind), process, start = running.pop(pipe)
                try:
                    found = pipe.recv()
                except EOFError:
                    found = [{"status": "crashed", "said": (folder / "log").read_text()[-200:]}] * len(forms)
                end(process)
                rows |= {(name, form, kind): row for form, row in zip(forms, found, strict=True)}
                seconds = f"{time.monotonic() - start:.0f} s"
                print(name, *forms, kind, *(row["status"] for row in found), seconds, file=sys.stderr)
    finally:
        for _, process, _ in running.values():
            end(process)
    return {(name, form, kind): {"status": "cut off"} for name, forms, kind in tasks for form in forms} | rows


def end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def report(rows):
    totals, notes = {}, []
    for (name, form, kind), row in rows.items():
        status, is_fault = row["status"], kind.startswith("fault")
        if is_fault and status in ("pass", "fail"):
            status = "missed" if status == "pass" else "named" if row["where"] == row["planted"] else "caught only"
        status = {"fail": "false alarm", "error": "not built"}.get(status, status)
        totals.setdefault((form, "fault" if is_fault else kind), Counter())[status] += 1
        notes += [f"{name}, {form}, {kind}: {note[:100]}" for note in row.get("notes", ()) if "on the CPU" not in note]
        if status not in ("pass", "named", "written", "cut off") and not (is_fault and status == "not built"):
            lines = [line for line in row["said"].splitlines() if line[:1].isalpha() and "Traceback" not in line]
            place = f" (planted in {row['planted']})" if row.get("planted") else ""
            notes.append(f"{name}, {form}, {kind}: {status}{place}. {' '.join(lines)[:200]}")
    for (form, kind), counts in sorted(totals.items()):
        print(f"{form:<8} {kind:<13}", ", ".join(f"{count} {status}" for status, count in counts.items()))
    passes = [(row["sees"], task) for task, row in rows.items() if row["status"] == "pass" and row["sees"]]
    if passes:
        print("The bluntest pass sees {:g}: {}".format(max(passes)[0], ", ".join(max(passes)[1])))
    print(*notes, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="processes, of one thread each")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which the rest is cut off")
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--faults", type=int, default=1, help="for each architecture and form")
    parser.add_argument("--bf16", action="store_true", help="check 16 bits on a CPU too")
    options = parser.parse_args()
    deadline = time.monotonic() + options.budget
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.only:
        build(name)
    for module in ("gm.workflows.check.forms", "torch._dynamo", "torch.onnx", "onnxscript"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    with tempfile.TemporaryDirectory(prefix="gm-forms-") as name:
        folder = Path(name)
        (folder / ".dvc").mkdir()  # gm writes DVC's cache itself, so this makes a project even without DVC
        (folder / "goldens").mkdir()
        (folder / "goldens/cases.py").write_text(f"import runpy\n\nrunpy.run_path({__file__!r})['declare']()\n")
        recordings, checks = tasks_of(options)
        context = context_for(options.device)
        report(run(recordings, context, folder, options, deadline) | run(checks, context, folder, options, deadline))


if __name__ == "__main__":
    main()
