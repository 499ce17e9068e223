"""Faults in positions, masks and caches. Each changes what one module is given, from inside its `forward`.

They keep no state and close over nothing, so a faulty model can be copied and called any number of times.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Arguments = dict[str, Any]  # of one call of `forward`, by name
_CACHES = ("cache", "past_key_values", "past_key_value", "layer_past", "cache_params")
# What a layer's cache holds, under the names of transformers 5 and 4.
_KEYS, _VALUES = ("keys", "key_cache"), ("values", "value_cache")
_RECURRENT, _CONVOLUTION = ("recurrent_states", "ssm_states", "linear_cache"), ("conv_states", "conv_cache")


@dataclass(frozen=True)
class Fault:
    form: str
    places: Callable[[nn.Module], list[str]]
    change: Callable[[nn.Module, Arguments], None]

    @property
    def name(self) -> str:
        return self.change.__name__.strip("_").replace("_", " ")

    def planted(self, model: nn.Module, place: str) -> nn.Module:
        """A copy of the model with this fault in the module `place`."""
        model = copy.deepcopy(model)
        module = model.get_submodule(place)
        module.forward = functools.partial(_forward, module, self.change)
        return model


def _forward(module, change, /, *args, **kwargs):
    call = _signature(type(module)).bind(module, *args, **kwargs)
    change(module, call.arguments)
    return type(module).forward(*call.args, **call.kwargs)


@functools.cache
def _signature(kind: type[nn.Module]) -> inspect.Signature:
    return inspect.signature(kind.forward)


def _embeddings(model: nn.Module) -> list[str]:
    names = ("rotary_emb", "wpe", "embed_positions")
    return [name for name, _ in model.named_modules() if name.endswith(names)][::-1]


def _mixers(model: nn.Module) -> list[str]:
    """The innermost modules that take a cache, which is where tokens meet. The last layer comes first."""
    taking = [
        name
        for name, module in model.named_modules()
        if set(_CACHES) & _signature(type(module)).parameters.keys() and name
    ]
    return [name for name in taking if not any(other.startswith(f"{name}.") for other in taking)][::-1]


def _attentions(model: nn.Module) -> list[str]:
    return [name for name in _mixers(model) if not hasattr(model.get_submodule(name), "conv1d")]


def _scans(model: nn.Module) -> list[str]:
    """The mixers other than attention, which in Falcon-H1 shares its layer's cache with a scan."""
    return [name for name in _mixers(model) if not hasattr(model.get_submodule(name), "k_proj")]


def _held(module: nn.Module, arguments: Arguments, names: tuple[str, ...]) -> Iterator[Tensor]:
    """The tensors of these names in this layer's cache."""
    layer = arguments.get("layer_idx", getattr(module, "layer_idx", getattr(module, "layer_id", None)))
    cache = next((arguments[name] for name in _CACHES if arguments.get(name) is not None), None)
    if cache is None or layer is None:
        return
    layers = getattr(cache, "layers", ())
    for name in names:
        found = getattr(layers[layer], name, None) if layer < len(layers) else None
        if found is None and layer < len(lists := getattr(cache, name, ())):
            found = lists[layer]
        for tensor in found.values() if isinstance(found, dict) else [found]:
            if isinstance(tensor, Tensor) and tensor.numel():
                yield tensor


def _follows_cache(module: nn.Module, arguments: Arguments) -> bool:
    return any(True for _ in _held(module, arguments, _KEYS))


def _replace(arguments: Arguments, names: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> None:
    arguments.update({name: change(arguments[name]) for name in names if isinstance(arguments.get(name), Tensor)})


def _position_one_early(module, arguments):
    _replace(arguments, ("position_ids", "input"), lambda positions: positions - (positions.min() > 0).long())


def _positions_count_padding(module, arguments):
    _replace(arguments, ("position_ids", "input"), lambda positions: positions[:1].expand_as(positions))


def _layer_does_not_rotate_after_cache(module, arguments):
    if _follows_cache(module, arguments):
        _replace(arguments, ("position_ids",), torch.zeros_like)
        if isinstance(angles := arguments.get("position_embeddings"), tuple):
            arguments["position_embeddings"] = torch.ones_like(angles[0]), torch.zeros_like(angles[1])
        _replace(arguments, ("position_embeddings",), torch.ones_like)  # complex numbers


def _padding_ignored(module, arguments):
    _replace(arguments, ("attention_mask",), lambda mask: mask[:1].expand_as(mask).contiguous())


def _chunk_sees_next_token(module, arguments):
    if _follows_cache(module, arguments):
        _replace(arguments, ("attention_mask",), lambda mask: torch.cat([mask[..., 1:, :], mask[..., -1:, :]], -2))


def _oldest_entry_lost(module, arguments):
    for tensor in _held(module, arguments, _KEYS + _VALUES):
        tensor[..., 0, :] = 0


def _values_scaled(module, arguments):
    for tensor in _held(module, arguments, _VALUES):
        tensor.mul_(1.001)


def _recurrent_state_reset(module, arguments):
    for tensor in _held(module, arguments, _RECURRENT):
        tensor.zero_()


def _recurrent_state_decayed(module, arguments):
    for tensor in _held(module, arguments, _RECURRENT):
        tensor.mul_(0.9)


def _convolution_state_reset(module, arguments):
    for tensor in _held(module, arguments, _CONVOLUTION):
        tensor.zero_()


def _convolution_state_decayed(module, arguments):
    for tensor in _held(module, arguments, _CONVOLUTION):
        tensor.mul_(0.99)


# An architecture gets one fault of each group, if any of them changes its result.
GROUPS = (
    (
        Fault("alone", _embeddings, _positions_count_padding),
        Fault("cached", _embeddings, _position_one_early),
        Fault("cached", _attentions, _layer_does_not_rotate_after_cache),
    ),
    (Fault("alone", _mixers, _padding_ignored),),
    (Fault("cached", _attentions, _chunk_sees_next_token),),
    (Fault("cached", _attentions, _oldest_entry_lost), Fault("cached", _attentions, _values_scaled)),
    (Fault("cached", _scans, _recurrent_state_reset), Fault("cached", _scans, _recurrent_state_decayed)),
    (Fault("cached", _scans, _convolution_state_reset), Fault("cached", _scans, _convolution_state_decayed)),
)
