"""All that an update changes: the weights, their average, the optimizer, the rate and the loss scale."""

import copy
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torch.optim.swa_utils import get_ema_multi_avg_fn


class TrainingState:
    """`result` is the model to preview and export: the moving average if there is one.

    `options` are `LoopOptions` with every default filled in.
    """

    def __init__(self, model: nn.Module, options: Any, device: torch.device) -> None:
        self.model, self.options, self.step = model, options, 0
        self.result = copy.deepcopy(model).eval() if options.use_ema else model
        self.scaler = torch.amp.GradScaler(device.type, enabled=options.mixed_precision == "fp16")
        self.optimizer = torch.optim.AdamW(
            model.parameters(),
            options.learning_rate,
            (0.9, options.adam_beta2),
            weight_decay=options.weight_decay,
            fused=True,
        )
        self.rates = self._rates()

    def _rates(self) -> LRScheduler:
        options = self.options
        if options.lr_scheduler == "one_cycle":
            return OneCycleLR(self.optimizer, options.learning_rate, total_steps=options.max_train_steps)
        warmup = options.max_train_steps // 20 if options.lr_warmup_steps is None else options.lr_warmup_steps
        return get_scheduler(options.lr_scheduler, self.optimizer, None, warmup, options.max_train_steps)

    @property
    def learning_rate(self) -> float:
        """Of the next update."""
        return float(self.rates.get_last_lr()[0])

    def update(self) -> None:
        """Apply the gradients that have been accumulated."""
        options = self.options
        if options.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), options.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.rates.step()
        self.step += 1
        if options.use_ema:  # It spans about the last tenth of the updates so far, and so forgets the initial weights.
            decay = min(options.ema_max_decay, (self.step - 1) / (self.step + 8))
            get_ema_multi_avg_fn(decay)(list(self.result.parameters()), list(self.model.parameters()), self.step)

    def save(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, and the rest."""
        groups = {"model": self.model.state_dict()} | (
            {"ema": self.result.state_dict()} if self.options.use_ema else {}
        )
        groups |= {f"adam{index}": moments for index, moments in self.optimizer.state_dict()["state"].items()}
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
        parameters = list(self.model.parameters())
        for group, moments in groups.items():
            weight = parameters[int(group.removeprefix("adam"))]
            # The fused optimizer pairs values by their place in memory, so moments take their weight's layout.
            self.optimizer.state[weight] = {
                name: moment.to(weight.device, copy=True) if name == "step" else torch.empty_like(weight).copy_(moment)
                for name, moment in moments.items()
            }
        if record["scaler"]:
            self.scaler.load_state_dict(record["scaler"])
        self.step = record["step"]
        self.optimizer.step()  # With no gradients this changes nothing, and the schedule expects it to come first.
        for _ in range(self.step):
            self.rates.step()
