"""All that an update changes: the weights, their average, the optimizer, the rate and the loss scale."""

import copy
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .muon import Muon, hidden_weights


class TrainingState:
    """`result` is the model to preview and export: the moving average if there is one.

    `options` are `LoopOptions` with every default filled in.
    """

    def __init__(self, model: nn.Module, options: Any, device: torch.device) -> None:
        self.model, self.options, self.device, self.step = model, options, device, 0
        self.result = copy.deepcopy(model).eval() if options.use_ema else model
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.mixed_precision == "fp16")
        hidden = hidden_weights(model) if options.optimizer == "muon" else []
        taken, betas = set(hidden), (0.9, options.adam_beta2)
        rest = [weight for weight in model.parameters() if weight not in taken]
        self.optimizers: list[Optimizer] = [
            AdamW(rest, options.learning_rate, betas, weight_decay=options.weight_decay, fused=True)
        ]
        if hidden:
            self.optimizers.append(Muon(hidden, options.learning_rate, options.weight_decay))
        self.rates = [self._rates(optimizer) for optimizer in self.optimizers]

    def _rates(self, optimizer: Optimizer) -> LRScheduler:
        options = self.options
        if options.lr_scheduler == "one_cycle":
            return OneCycleLR(optimizer, options.learning_rate, total_steps=options.max_train_steps)
        warmup = options.max_train_steps // 20 if options.lr_warmup_steps is None else options.lr_warmup_steps
        return get_scheduler(options.lr_scheduler, optimizer, None, warmup, options.max_train_steps)

    @property
    def learning_rate(self) -> float:
        """Of the next update."""
        return float(self.optimizers[0].param_groups[0]["lr"])

    def _states(self) -> dict[Tensor, Any]:
        """Each weight's optimizer's table of states."""
        return {weight: each.state for each in self.optimizers for weight in each.param_groups[0]["params"]}

    def update(self) -> None:
        """Apply the gradients that have been accumulated."""
        options = self.options
        if options.max_grad_norm:
            # Clipping spreads one NaN to every gradient, so it comes before each optimizer's check for overflow.
            limit = self.scaler.scale(torch.full((), options.max_grad_norm, device=self.device))
            norm = nn.utils.get_total_norm(
                [weight.grad for weight in self.model.parameters() if weight.grad is not None]
            )
            nn.utils.clip_grads_with_norm_(self.model.parameters(), 1.0, norm / limit)
        for optimizer, rates in zip(self.optimizers, self.rates, strict=True):
            self.scaler.step(optimizer)
            optimizer.zero_grad()
            rates.step()
        self.scaler.update()
        self.step += 1
        if options.use_ema:  # It spans about the last tenth of the updates so far, and so forgets the initial weights.
            decay = min(options.ema_max_decay, (self.step - 1) / (self.step + 8))
            get_ema_multi_avg_fn(decay)(list(self.result.parameters()), list(self.model.parameters()), self.step)

    def save(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, and the rest."""
        groups = {"model": self.model.state_dict()} | (
            {"ema": self.result.state_dict()} if self.options.use_ema else {}
        )
        states = self._states()
        groups |= {f"optimizer{i}": states[weight].get(weight, {}) for i, weight in enumerate(self.model.parameters())}
        tensors = {f"{group}/{name}": tensor for group, part in groups.items() for name, tensor in part.items()}
        return tensors, {"step": self.step, "scaler": self.scaler.state_dict()}

    def load(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        weights = groups.pop("model")
        self.result.load_state_dict(groups.pop("ema", weights))
        self.model.load_state_dict(weights)
        parameters, states = list(self.model.parameters()), self._states()
        for group, moments in groups.items():
            weight = parameters[int(group.removeprefix("optimizer"))]
            # The fused optimizer pairs values by their place in memory, so moments take their weight's layout.
            states[weight][weight] = {
                name: moment.to(weight.device, copy=True) if name == "step" else torch.empty_like(weight).copy_(moment)
                for name, moment in moments.items()
            }
        if record["scaler"]:
            self.scaler.load_state_dict(record["scaler"])
        self.step = record["step"]
        for optimizer, rates in zip(self.optimizers, self.rates, strict=True):
            optimizer.step()  # With no gradients this changes nothing, and the schedule expects it to come first.
            for _ in range(self.step):
                rates.step()
