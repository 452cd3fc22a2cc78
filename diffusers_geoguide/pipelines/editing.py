"""Edits of real images, for the pipelines whose guidance was fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ..checks import check_choice, check_number, check_request, to_builtin
from ..guidance.anchors import Anchored, Held, Kept, WithinMask
from ..guidance.base import Combined, Guidance, saturate
from ..guidance.limits import Limits
from ..guidance.pacing import scaled
from ..guidance.start import GaussianStart
from ..labels.classes import Labels, as_list
from ..labels.target import Target
from ..models.scales import DataScales
from ..pictures.given import Pictures, paired, read_given
from ..sampling import edits
from ..sampling.batch import GuidedOutput, Progress, in_batches
from ..sampling.loop import from_noise, sample
from ..sampling.planning import plan_levels
from ..schedulers.ou import OUFlowScheduler, OUSDEScheduler
from .guided import Callback, GuidedPipeline

# Repainting takes stochastic steps, and more of them: each gives the network a chance to blend the two parts.
VARIATION_STEPS, REPAINT_STEPS, REPAINT_STRENGTH = 10, 20, 0.7
# An image that is this surely of its class is left as it is, and one that is less sure than the first is changed fully.
UNSURE, SURE = 0.5, 0.9
MIN_CONFIDENCE = 0.98  # at most, by default


@dataclass
class _Edit:
    """One request. Its methods take rows of it."""

    pipeline: EditingPipeline
    pixels: Tensor
    masks: Tensor | None
    sources: Tensor  # each row's place in those two
    target: Target | None
    eta: float
    strength: float | None
    steps: int
    limits: Limits
    callback: Any

    def __post_init__(self) -> None:
        self.base, self.device = self.pipeline.base, self.pipeline._execution_device
        self.scales = DataScales.from_subspaces(self.pipeline.subspaces)
        self.tries, self.shares = torch.zeros(len(self.sources)), torch.ones(len(self.sources))

    def images(self, rows: Tensor) -> Tensor:
        return self.pixels[self.sources[rows]].to(self.device) / 255

    def mask(self, rows: Tensor) -> Tensor:
        assert self.masks is not None
        return self.masks[self.sources[rows]].to(self.device)

    def clean(self, rows: Tensor) -> Tensor:
        images = 2 * self.images(rows) - 1
        is_hidden = self.masks is not None and self.strength == 1  # An autoencoder would leak what is under the mask.
        return self.base.encode(images.masked_fill(self.mask(rows), 0) if is_hidden else images)

    def guidance(self, rows: Tensor) -> Guidance:
        if self.target is None or not self.eta:
            return Guidance()
        return self.limits.apply(self.pipeline.guidance_terms(self.target[rows], saturate(self.eta)))

    def choose_shares(self) -> Tensor:
        """How much of the change each image needs: none if it is what is asked for already."""
        assert self.target is not None
        pipeline, rows = self.pipeline, torch.arange(len(self.sources))
        parts = rows.split(pipeline.default_batch_size)
        before = torch.cat([pipeline._confidence(self.clean(p), self.target[p], by_weight=True) for p in parts]).cpu()
        self.shares = ((SURE - before) / (SURE - UNSURE)).clamp(0, 1)
        return self.shares

    def unchanged(self, rows: Tensor, *_: Any) -> Tensor:
        return self.clean(rows)

    def change(self, rows: Tensor, noise: Tensor, generator: Any, progress: Progress) -> Tensor:
        """Along the image's own path; or where that has failed from fresh noise, since pushing harder seldom helps."""
        change, scales, base, clean = edits.CHANGE, self.scales, self.base, self.clean(rows)
        plan = {"sigma_max": change.top * scales.noise, "sigma_min": change.bottom * scales.std, "pace": edits.PACE}
        tries, everything = int(self.tries[rows[0]]), self.pipeline.subspaces.select(None, self.device)
        self.tries[rows] += 1

        def held(moved: Tensor) -> Tensor:
            share = (change.redrawn_hold**tries if tries else change.hold) / max(saturate(self.eta), 1) ** 2
            return share * everything.shrink(moved, change.outline * scales.detail)

        path = None if tries else edits.invert(base, clean, noise, self.steps, plan)
        levels = plan_levels(base.scheduler, self.steps, self.device, **plan)
        anchor: Guidance
        if path is None:
            start, anchor = clean + levels[0].sigma * noise, Held(clean, held, scales.std)
        else:
            shares, tolerance = self.shares[rows].to(self.device), change.tolerance * scales.std
            start, anchor = path.states[0], Anchored(path, shares, held, base.scheduler.clip, tolerance)
        return sample(base, Combined([self.guidance(rows), anchor]), levels, start, generator, progress, self.callback)

    def redraw(self, rows: Tensor, noise: Tensor, generator: Any, progress: Progress) -> Tensor:
        assert self.strength
        settings, clean, terms = self.pipeline.settings, self.clean(rows), [self.guidance(rows)]
        steps, plan = edits.strength_to_plan(self.strength, self.steps, settings.sigma_max, settings.sigma_min)
        levels = plan_levels(self.base.scheduler, steps, self.device, **plan)
        x = start = clean + levels[0].sigma * noise
        if self.strength == 1:
            start = from_noise(Combined([GaussianStart(self.pipeline.subspaces), *terms]), levels, noise)
        if self.masks is not None:
            mask = max_pool2d(self.mask(rows).float(), self.pixels.shape[-1] // clean.shape[-1]) > 0
            terms, start = [WithinMask(mask), *terms, Kept(clean, mask)], torch.where(mask, start, x)
        return sample(self.base, Combined(terms), levels, start, generator, progress, self.callback)

    def decode(self, samples: Tensor, rows: Tensor) -> Tensor:
        """What is kept comes from the image itself, with none of an autoencoder's error."""
        images, decoded = self.images(rows), self.base.decode(samples)
        if not self.strength:
            return (images + (decoded - self.base.decode(self.clean(rows)))).clamp(0, 1)
        return decoded if self.masks is None else torch.where(self.mask(rows), decoded, images)


class EditingPipeline(GuidedPipeline):
    def _edit_settings(self, is_change: bool, is_masked: bool) -> Any:
        settings = self._saved_settings()
        if settings.check_sigma is None:  # Uncalibrated, it can still tell whether an image is of its class already.
            settings = replace(
                settings, check_sigma=getattr(settings, "guided_sigma_min", 0) or settings.linear_sigma_min
            )
        return scaled(
            settings, edits.CHANGE.factors if is_change else {"strength": REPAINT_STRENGTH if is_masked else 1}
        )

    @torch.inference_mode(False)
    @torch.no_grad()
    def edit(
        self,
        image: Pictures,
        class_label: Labels | None,
        eta: float = 1.0,
        *,
        strength: float | None = None,
        mask_image: Pictures | None = None,
        pixel_range: Sequence[float] | None = None,
        num_inference_steps: int | None = None,
        num_images_per_label: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        callback_on_step_end: Callback | None = None,
        return_dict: bool = True,
        method: str | None = None,
        negative_label: Labels | None = None,
        guidance_interval: Sequence[float] | None = None,
        guidance_rescale: float = 0.0,
        max_batch_size: int | None = None,
        min_confidence: float | None = None,
    ) -> GuidedOutput | tuple[Any]:
        """Make the smallest change that turns each image into its class; or draw all or part of it again.

        Args:
            image: A path, a PIL image, an array (channels last) or a tensor (channels first), as uint8 or in [0, 1];
                or a batch or a sequence of these. It is scaled to cover the base's size, and cropped about its centre.
            class_label: As in a call, for all images or for each. With `strength` or a mask, `None` is unguided.
            eta: For the smallest change, 0 returns the image and 1 makes it the class. Otherwise as in a call.
            strength: From 0 to 1, how far to noise the image before it is drawn again.
            mask_image: White is repainted, wholly unless `strength` is given, and black is kept exactly.
            pixel_range: The values of black and white in pictures of over 8 bits, as in a fit.
            num_inference_steps: By default 9 up and 9 down for the smallest change. Otherwise 10, or 20 with a mask,
                of which `strength` takes its share.
            num_images_per_label: How many edits of each image; they are adjacent in the output.
            min_confidence: A less sure edit is made again. By default up to 0.98; but 0 below `eta=1`, with a
                `strength` below 1, and where a call would not draw again.

        The other arguments, and the result, are those of a call.

        Example:
            >>> horse = pipe.edit("deer.png", "horse").images[0]
        """
        if not self.image_shape.is_picture:
            raise ValueError("This pipeline draws vectors, rows or arrays of bands, and only pictures can be edited.")
        check_choice("method", self.check_call(method, num_inference_steps)[0], self.methods[:1])
        eta, strength, is_masked = to_builtin(eta), to_builtin(strength), mask_image is not None
        check_number("eta", eta)
        strength = 1.0 if strength is None and is_masked else strength
        if strength is not None:
            check_number("strength", strength, high=1)
        if class_label is None and (strength is None or negative_label is not None or min_confidence):
            raise ValueError("`class_label` is None. Name a class, or give just `strength` or `mask_image`.")
        limits, given = (
            Limits(guidance_interval, guidance_rescale),
            read_given(image, mask_image, self.image_shape, pixel_range),
        )
        count = paired(images=len(given.pixels), labels=len(labels := as_list(class_label)))
        check_request("num_images_per_label", num_images_per_label, count, self.image_shape)
        sources = (torch.arange(count) % len(given.pixels)).repeat_interleave(num_images_per_label)
        is_change, is_still = strength is None and eta > 0, strength == 0 or (strength is None and not eta)

        target = check = None
        if class_label is not None:
            target = self.classes.target(
                labels * (count // len(labels)), negative_label, num_images_per_label, self._execution_device
            )
            if min_confidence is None:
                is_plain = eta >= 1 and strength in (None, 1) and latents is None and callback_on_step_end is None
                min_confidence = min(self.settings.min_confidence, MIN_CONFIDENCE) if is_plain else 0.0
            check = self._check(target, to_builtin(min_confidence))
        usual = edits.CHANGE.steps if strength is None else REPAINT_STEPS if is_masked else VARIATION_STEPS
        flow = OUFlowScheduler.from_config(self.scheduler.config).with_defaults()
        scheduler = OUSDEScheduler.from_config(flow.config) if is_masked else flow
        callback = partial(callback_on_step_end, self) if callback_on_step_end else None

        with self._calling(scheduler), self._using(self._edit_settings(is_change, is_masked)):
            steps = num_inference_steps or usual
            work = _Edit(self, given.pixels, given.masks, sources, target, eta, strength, steps, limits, callback)
            changes = torch.full((len(sources),), not is_still)
            if is_change:
                changes = work.choose_shares() == 1
            elif given.masks is not None:
                changes &= given.masks.flatten(1).any(1)[sources]
            check = check and replace(check, minimum=check.minimum * changes)
            draw = work.unchanged if is_still else work.change if is_change else work.redraw
            return in_batches(
                self,
                draw,
                len(sources),
                max_batch_size,
                generator,
                latents,
                output_type,
                return_dict,
                check,
                work.decode,
            )
