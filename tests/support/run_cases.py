"""Runs and forms of many kinds. With FAULT=1, those in `EXPECTED` go wrong where only rounding shows it."""

import copy
import functools
import os

import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gm

FAULT = os.environ.get("FAULT") == "1"
BF16 = torch.bfloat16
COARSE = ("fp32", "tf32", "bf16") if torch.__version__ >= (2, 2) else ("fp32",)
EXPECTED = {}  # by case: the cause, the step, the phase and the place


def run(*expected, since=(1, 13), **options):
    def declare(build):
        if torch.__version__ >= since:
            gm.case(**options)(build)
            EXPECTED.update({build.__name__: expected} if expected else {})

    return declare


def perceptron(dtype=torch.float32):
    x = gm.randn(32, 8)
    model = gm.seeded(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
    return model.to(dtype), (x.to(dtype), (x[:, :1] * x[:, 1:2]).sin())


def training(model, make, steps=8, after=lambda step: None, loss_of=F.mse_loss):
    def train(x, y):
        optimizer = make(model.parameters())
        for step in range(steps):
            loss = loss_of(model(x).float(), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                after(step)
            yield {"loss": loss}

    return train


OPTIMIZERS = {
    "nesterov": lambda each: optim.SGD(each, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    "amsgrad": lambda each: optim.Adam(each, 0.01, amsgrad=True),
    "rmsprop": lambda each: optim.RMSprop(each, 0.003, momentum=0.5, centered=True),
    "radam": lambda each: optim.RAdam(each, 0.01),
}
if torch.__version__ >= (2, 9):
    OPTIMIZERS["fused"] = lambda each: optim.AdamW(each, 0.01, (0.9, 0.9999), fused=True)
    OPTIMIZERS["adafactor"] = optim.Adafactor
    OPTIMIZERS["muon"] = lambda each: optim.Muon([weight for weight in each if weight.ndim == 2], 0.02)


@run(params={"kind": list(OPTIMIZERS)})
def optimizer(kind):
    model, data = perceptron()
    return training(model, OPTIMIZERS[kind]), data


@run()
def lbfgs():
    model, data = perceptron()

    def train(x, y):
        optimizer = optim.LBFGS(model.parameters(), 0.3, max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        for _ in range(3):
            yield optimizer.step(closure)

    return train, data


@run(since=(2, 2))
def all_in_16_bits():
    model, data = perceptron(BF16)
    return training(model, lambda each: optim.AdamW(each, 0.01), 20), data


class Mean(nn.Module):
    def forward(self, x):
        return (x[0] if isinstance(x, tuple) else x).mean(1)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@run(precisions=COARSE, params={"kind": ["attention", "recurrent", "convolution"]})
def network(kind):
    layers = {
        "attention": lambda: [Checkpointed(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)), Mean()],
        "recurrent": lambda: [nn.GRU(16, 16, batch_first=True), Mean()],
        "convolution": lambda: [nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), Mean()],
    }[kind]()
    model = gm.seeded(nn.Sequential(nn.Embedding(9, 16), *layers, nn.Dropout(0.1), nn.Linear(16, 4)))
    tokens = (gm.rand(8, 4) * 9).long()
    return training(model, lambda each: optim.AdamW(each, 0.01), 6, loss_of=F.cross_entropy), (tokens, tokens[:, 0] % 4)


@run("precision", None, "update", None, since=(2, 2))
def master_weights_by_hand():
    """No optimizer tells gm of the copies, so the loss shows as the weights fall behind."""
    model, data = perceptron(BF16)

    def train(x, y):
        master = [(each if FAULT else each.float()).detach().clone() for each in model.parameters()]
        for _ in range(30):
            loss = F.mse_loss(model(x).float(), y)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for kept, weight, gradient in zip(master, model.parameters(), gradients, strict=True):
                weight.data.copy_(kept.sub_(gradient.sign(), alpha=4e-4))
            yield loss

    return train, data


@run("precision", 17, "update", "2.weight")
def weights_rounded_once():
    model, data = perceptron()

    def after(step):
        if FAULT and step == 17:
            model[2].weight.copy_(model[2].weight.half())

    return training(model, lambda each: optim.AdamW(each, 1e-3), 20, after), data


@run("precision", 11, "forward", "1")
def activations_rounded_late():
    model, data = perceptron()
    late = []
    model[1].forward = lambda x: x.tanh().to(BF16 if late else x.dtype).float()
    return training(
        model, lambda each: optim.SGD(each, 0.01), 12, lambda step: late.extend([1] * FAULT * (step == 10))
    ), data


@run("precision", 9, "backward", None)
def gradients_rounded_late():
    model, data = perceptron()
    late = []

    def loss_of(output, y):
        output.register_hook(lambda gradient: gradient.to(BF16 if late else gradient.dtype).float())
        return F.mse_loss(output, y)

    make = lambda each: optim.SGD(each, 0.01)  # noqa: E731
    return training(model, make, 10, lambda step: late.extend([1] * FAULT * (step == 8)), loss_of), data


@run("precision", 0, "backward", None, since=(2, 4), precisions="fp16")
def scaler_removed():
    """Without it, gradients this small underflow."""
    model, data = perceptron()

    def train(x, y):
        optimizer, scaler = (
            optim.SGD(model.parameters(), 1e5),
            torch.amp.GradScaler(x.device.type, 2.0**26, enabled=not FAULT),
        )
        for _ in range(4):
            loss = F.mse_loss(model(x).float(), y) * 1e-7
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss

    return train, data


@run("precision", 6, "forward", None)
def sampler_rounded_late():
    model = gm.seeded(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))

    @torch.no_grad()
    def sample(x):
        for step in range(8):
            x = x - 0.1 * model(x)
            yield (x := x.half().float() if FAULT and step == 6 else x)

    return sample, gm.randn(4, 16)


@run("precision", None, "update", "(state in float32)")
def average_rounded():
    """The loop alone holds it."""
    model, data = perceptron()

    def train(x, y):
        average = model[0].weight.detach().clone()
        optimizer = optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            average = average.lerp(model[0].weight.detach(), 0.1).to(BF16 if FAULT else x.dtype).float()
            yield average.mean()

    return train, data


@run("precision", None, "backward", "GradScaler", since=(2, 4), precisions="fp16")
def scale_never_lowered():
    model, data = perceptron()

    def train(x, y):
        optimizer = optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(x.device.type, 2.0**20, backoff_factor=0.99 if FAULT else 0.25)
        for _ in range(10):
            loss = F.mse_loss(model(x).float(), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss

    return train, data


@run()
def unfreezing():
    model, data = perceptron()
    model[0].requires_grad_(False)
    return training(model, lambda each: optim.SGD(each, 0.1), 4, lambda step: model.requires_grad_()), data


@run("model", 0, "update", "model.0.weight")
def beside_its_average():
    model, data = perceptron()
    average = copy.deepcopy(model)

    def after(_):
        for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
            kept.lerp_(weight, 0.1)

    steps = training(model, lambda each: optim.SGD(each, 0.011 if FAULT else 0.01), 2, after)
    return lambda x, y: (average and model and step for step in steps(x, y)), data


@run("model", 0, "forward", "0.loss")
def another_loss():
    model, data = perceptron()
    loss_of = lambda output, y: F.huber_loss(output, y, delta=0.5 if FAULT else 1)  # noqa: E731
    return training(model, lambda each: optim.SGD(each, 0.01), 2, loss_of=loss_of), data


@run("model", 38, "update", None)
def chaos():
    model, (x, y) = perceptron()

    def after(step):
        model[0].bias.mul_(0.999 if FAULT and step == 38 else 1)

    make = lambda each: optim.SGD(each, 0.5, momentum=0.9)  # noqa: E731
    return training(model, make, 40, after, lambda output, y: F.l1_loss(output.sin(), y)), (3 * x, y)


class Trainer:
    def __init__(self):
        self.model, self.data = perceptron()

    def train(self, x, y):
        yield from training(self.model, lambda each: optim.SGD(each, 0.05), 14)(x, y)


def stalling(train, _):
    """From the tenth step on, its 16-bit code passes no gradient to the first layer."""
    calls = []

    def hook(_, __, output):
        calls.append(1)
        return output.detach() + 0 * output if FAULT and output.dtype == BF16 and len(calls) > 10 else output

    train.__self__.model[0].register_forward_hook(hook)
    return train


@run("form", 10, "backward", None, since=(2, 2), precisions="bf16", forms=gm.Form("engine", stalling))
def form_of_a_run():
    trainer = Trainer()
    return trainer.train, trainer.data


@run("backend", 5, "backward", "torch.compile", since=(2, 6))
def is_miscompiled_later():
    model, data = perceptron()
    is_late = torch.zeros(())

    def predict(x):
        y = model(x)
        return y + is_late / 2 * (y - y.detach()) if FAULT and torch.compiler.is_compiling() else y

    compiled = torch.compile(predict, backend="aot_eager")

    def train(x, y):
        optimizer = optim.SGD(model.parameters(), 0.05)
        for step in range(8):
            is_late.fill_(step >= 5)
            optimizer.zero_grad()
            (loss := F.mse_loss(compiled(x), y)).backward()
            optimizer.step()
            yield loss

    return train, data


class Averaging(nn.Linear):
    """It mixes each row with those before it, which it keeps in a cache."""

    def forward(self, x, cache, change):
        rows = torch.cat([*cache, change(super().forward(x))])
        cache[:] = [rows]
        return rows.mean(0, keepdim=True)


def decoding(while_computing, once_stored):
    model = gm.seeded(nn.ModuleDict({"embed": nn.Embedding(32, 32), "mix": Averaging(32, 32)}))

    def decode(token):
        cache = []
        for step in range(8):
            with torch.no_grad():
                token = model["mix"](model["embed"](token), cache, functools.partial(while_computing, step)).argmax(-1)
            cache[:] = map(once_stored, cache)
            yield token

    return decode, torch.tensor([3])


def rounded(x):
    return x.half().float() if FAULT else x


@run("precision", 1, "forward", "mix")
def stores_its_cache_in_16_bits():
    return decoding(lambda _, x: x, rounded)


@run("precision", 5, "forward", "mix")
def rounds_late_behind_the_same_tokens():
    return decoding(lambda step, x: rounded(x) if step == 5 else x, lambda x: x)
