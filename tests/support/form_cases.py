"""Tiny models, and conversions of them that are right or have one known fault."""

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

import gm

GAIN = 1.001


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(12, 8), Block(), nn.Linear(8, 4)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


def net(dtype=torch.float32):
    return gm.seeded(Net()).to(dtype).eval(), torch.arange(40).view(8, 5) * 5 % 12


class Trainer:
    def __init__(self, dropout=0.0):
        self.model, self.dropout = net()[0].train(), dropout
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2)

    def train(self, tokens):
        for _ in range(4):
            batch = tokens[torch.randperm(len(tokens))[:4]]
            loss = F.cross_entropy(F.dropout(self.model(batch), self.dropout).flatten(0, 1), batch.flatten() % 4)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            yield {"loss": loss}


def training():
    return Trainer(0.1).train, net()[1]


def built_in(name):
    from gm.forms.engine import Engine

    return Engine.of(name).form.convert


def traced(model, x):
    """A graph of the operators of one call, as a user's own form would make it."""
    if hasattr(torch, "export"):
        return torch.export.export(model, (x,), strict=False).module()
    return torch.jit.trace(model, x, check_trace=False)


def larger(layer, gain=GAIN):
    for parameter in layer.parameters():
        parameter.data = parameter.data * gain


def with_fault(name, layer="block.up"):
    """A built-in form that gets one layer 0.1% too large."""

    def convert(model, inputs):
        larger(model.get_submodule(layer))
        return built_in(name)(model, inputs)

    return gm.Form(f"bad-{name}", convert, libraries=["onnxruntime"] * (name == "onnx"))


def int8(model, inputs):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


def int8_with_doubled_scale(model, inputs):
    quantised = int8(model, inputs)
    layer = quantised.block.down
    weight = layer.weight()
    doubled = torch.quantize_per_tensor(weight.dequantize() * 2, weight.q_scale() * 2, 0, torch.qint8)
    layer.set_weight_bias(doubled, layer.bias())
    return quantised


def tensor_parallel(model, inputs=None):
    """By DTensor. The output stays one."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "block.up": ColwiseParallel(),
        "block.down": RowwiseParallel(),
        "head": ColwiseParallel(use_local_output=False),
    }
    return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def tensor_parallel_training(train, inputs):
    trainer = train.__self__
    tensor_parallel(trainer.model).head.register_forward_hook(lambda _, args, output: output.full_tensor())
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-2)
    return train


class _Reduce(torch.autograd.Function):
    """Megatron's pair: an all-reduce in one direction, and nothing in the other."""

    @staticmethod
    def forward(ctx, x, is_forward):
        ctx.is_forward, x = is_forward, x.clone()
        if is_forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not ctx.is_forward:
            dist.all_reduce(gradient)
        return gradient, None


def by_hand(fault=None):
    """Megatron's tensor parallelism, with plain tensors."""

    def convert(model, inputs):
        rank, count = dist.get_rank(), dist.get_world_size()
        embed, up, down = model.embed, model.block.up, model.block.down

        def shard(layer, name, axis, number=rank):
            setattr(layer, name, nn.Parameter(getattr(layer, name).data.chunk(count, axis)[number].clone()))

        for name in ("weight", "bias"):
            shard(up, name, 0, count - 1 - rank if fault == "order" else rank)
        shard(down, "weight", 1)
        shard(embed, "weight", 0)
        rows = len(embed.weight)

        def look_up(tokens):
            own = tokens - rank * rows
            is_own = (own >= 0) & (own <= rows if fault == "mask" else own < rows)
            return _Reduce.apply(F.embedding(own.clamp(0, rows - 1), embed.weight) * is_own[..., None], True)

        def project(x):
            if fault == "bias":
                return _Reduce.apply(F.linear(x, down.weight, down.bias), True)
            partial = F.linear(x, down.weight)
            return (partial if fault == "all-reduce" else _Reduce.apply(partial, True)) + down.bias

        embed.forward, down.forward = look_up, project
        up.forward = lambda x: F.linear(_Reduce.apply(x, False), up.weight, up.bias)
        return model

    return convert


def summed(model, inputs):
    def add_up(_, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, add_up)
    return wrapped


def summed_training(train, inputs):
    train.__self__.model = summed(train.__self__.model, inputs)
    return train


def other_weights(model, inputs):
    wrapped = nn.parallel.DistributedDataParallel(model)
    larger(model.block.up, GAIN if dist.get_rank() == 1 else 1)
    return wrapped


def unsynchronised(model, inputs):
    model._ddp_params_and_buffers_to_ignore = ["block.norm.weight"]
    return built_in("ddp")(model, inputs)


PLACES = {
    "all-reduce": "block.down",
    "bias": "block.down",
    "order": "block.up",
    "mask": "embed",
    "summed": "head.weight",
    "weights": "block.up",
    "unsynchronised": "block.norm.weight",
}


def parallel_forms(count, *, faults=True):
    converts = {"ddp": built_in("ddp"), "fsdp": built_in("fsdp"), "tp": tensor_parallel, "by-hand": by_hand()}
    if faults:
        converts |= {fault: by_hand(fault) for fault in ("all-reduce", "bias", "order", "mask")}
        converts |= {"summed": summed, "weights": other_weights, "unsynchronised": unsynchronised}
    return [gm.Form(name, convert, processes=count) for name, convert in converts.items()]


def parallel_training_forms(count):
    converts = {"ddp": built_in("ddp"), "fsdp": built_in("fsdp"), "tp": tensor_parallel_training}
    return [gm.Form(name, each, processes=count) for name, each in (converts | {"summed": summed_training}).items()]
