"""Run a network that a user may have left in training mode, compiled or offloaded, and that other threads use too."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

# The names of diffusers' hooks that replace a layer's weights before and after it runs.
CASTING, GROUP_OFFLOAD = "layerwise_casting", "group_offloading"
# Held while a network runs that changes itself as it does.
TURNS = threading.RLock()


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


@contextmanager
def _switched_off(flag: str, owners: Iterable[Any]) -> Iterator[None]:
    """Clear this attribute for a while, on those of `owners` that have it set."""
    switched = [owner for owner in owners if getattr(owner, flag, False)]
    try:
        for owner in switched:
            setattr(owner, flag, False)
        yield
    finally:
        for owner in switched:
            setattr(owner, flag, True)


def _registries(model: nn.Module) -> Iterator[Any]:
    return filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))


def weight_hooks(model: nn.Module) -> set[str]:
    """Which of `CASTING` and `GROUP_OFFLOAD` are on."""
    return {name for registry in _registries(model) for name in (CASTING, GROUP_OFFLOAD) if registry.get_hook(name)}


def is_on_disk(model: nn.Module) -> bool:
    """Between calls, the parameters of such a model hold uninitialized memory."""
    hooks = filter(None, (registry.get_hook(GROUP_OFFLOAD) for registry in _registries(model)))
    return any(hook.group.offload_to_disk_path for hook in hooks)


def why_unreadable(model: nn.Module) -> str | None:
    """What keeps the true weights from being read between calls, if anything does."""
    hooks = weight_hooks(model)
    if GROUP_OFFLOAD in hooks or any(weight.is_meta for weight in model.parameters()):
        return "offloaded"
    if CASTING in hooks and any(weight.element_size() == 1 for weight in model.parameters()):
        return "rounded to 8 bits by layerwise casting"
    return None


def _twin(module: nn.Module) -> nn.Module:
    """Modules of its own over the same weights: frozen, uncompiled, and with no dropout or checkpointing."""
    twin = object.__new__(type(module))
    own = vars(twin)
    own.update(vars(module), training=False, gradient_checkpointing=False, _compiled_call_impl=None)
    own["_modules"] = {name: None if part is None else _twin(part) for name, part in module._modules.items()}
    own["_parameters"] = {name: w.detach() if type(w) is nn.Parameter else w for name, w in module._parameters.items()}
    own.update({name: own[name].copy() for name in ("_buffers", "_forward_hooks", "_forward_pre_hooks")})
    if "_orig_mod" in module._modules:
        own["forward"] = twin._orig_mod
    return twin


def _compiler(parts: Iterable[nn.Module]) -> Callable[[Any], Any] | None:
    """The `torch.compile` of the first compiled part, with its backend and options, to apply to something else."""
    for part in parts:
        if "_orig_mod" in part._modules:
            return vars(part)["dynamo_ctx"]
        if part._compiled_call_impl is not None:  # `Module.compile` keeps it only in this closure.
            return inspect.getclosurevars(part._compiled_call_impl).nonlocals["self"]
    return None


def _call(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return module(*arguments, **keywords)


def _is_hooked(module: nn.Module) -> bool:
    """Offloading and casting replace `forward` with a function that is bound to this very module."""
    return "_hf_hook" in vars(module) or ("forward" in vars(module) and "_orig_mod" not in module._modules)


class Network:
    """A network as one call uses it: in evaluation mode, and with no trace left for any other call."""

    def __init__(self, module: nn.Module) -> None:
        with TURNS:
            self.module, self._parts = module, list(module.modules())
            self.is_hooked = any(map(_is_hooked, self._parts))
        self._is_training = any(part.training for part in self._parts)

    @cached_property
    def twin(self) -> Any:
        return _twin(self.module)

    def as_compiled(self, private: nn.Module) -> Callable[..., Any]:
        """A private module with its hooks, compiled in the way that the network is, if it is."""
        compiler = None if self.is_hooked else _compiler(self._parts)
        return private if compiler is None else partial(compiler(_call), private)

    @contextmanager
    def running(self, private: bool = False) -> Iterator[Any]:
        """The module to call. A `private` one is frozen and eager, and may be given hooks.

        Where the network is hooked there can be no twin, so calls take turns, and put back what they change.
        """
        if not self.is_hooked:
            yield self.twin if private or self._is_training else self.module
            return
        with TURNS, _switched_off("training", self._parts), ExitStack() as stack:
            if private:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(_switched_off("requires_grad", self.module.parameters()))
            if torch.is_grad_enabled():  # The backward pass needs the weights that a hook will have replaced by then.
                stack.enter_context(_switched_off("gradient_checkpointing", self._parts))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda held: held))
            yield self.module
