import numpy as np
import pytest
import torch
from make_saved import SAVED
from toys import NAMES, judge, seeded

from diffusers_geoguide import load_pipeline
from diffusers_geoguide.guidance.confidence import confidence
from diffusers_geoguide.labels.classes import Classes
from diffusers_geoguide.sampling.redraws import Check

LABELS = torch.arange(24) % 3


def call(pipeline, eta=0.05, labels=LABELS, **options):
    return pipeline(labels, eta, **{"generator": seeded(), "output_type": "pt"} | options)


def test_redraws_are_bounded_and_the_surest_is_kept():
    samples, asked = torch.tensor([0.95, 0.3, 0.1]), []
    later = iter([torch.tensor([0.2, 0.92]), torch.tensor([0.6]), torch.tensor([0.5])])
    check = Check(lambda drawn, rows: drawn.clone(), minimum=0.9, redraws=3)
    best = check.apply(samples, lambda rows: asked.append(rows.tolist()) or next(later), batch_size=2)
    assert asked == [[1, 2], [1], [1]] and best.tolist() == samples.tolist() == pytest.approx([0.95, 0.6, 0.92])


def test_redraws_replace_only_doubtful_images(pipeline):
    once, again = call(pipeline, min_confidence=0), call(pipeline, min_confidence=0.8)
    sure = once.confidence >= 0.8
    assert sure.any() and torch.equal(once.images[sure], again.images[sure])
    assert (again.confidence >= once.confidence).all()
    assert (judge(again.images) == LABELS).sum() > (judge(once.images) == LABELS).sum()


def test_seeds_decide_whatever_the_batch(gegm):
    together = call(gegm, min_confidence=0.8, generator=[*map(seeded, range(24))])
    for row in range(6):
        alone = call(gegm, labels=LABELS[row], min_confidence=0.8, generator=seeded(row))
        torch.testing.assert_close(alone.images[0], together.images[row], atol=1e-3, rtol=0)
    whole, parts = (call(gegm, min_confidence=0.8, max_batch_size=size) for size in (24, 7))
    torch.testing.assert_close(whole.images, parts.images, atol=1e-3, rtol=0)
    np.testing.assert_allclose(whole.confidence, parts.confidence, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{"eta": 0}, {"latents": torch.randn(24, 1, 8, 8, generator=seeded(5))}, {"callback_on_step_end": lambda *_: None}],
)
def test_some_calls_redraw_only_when_asked(linear, options):
    linear.configure(min_confidence=0.9)
    default, never, asked = (call(linear, min_confidence=least, **options).images for least in (None, 0, 0.9))
    assert torch.equal(default, never) and not torch.equal(default, asked)


def test_confidence_adds_a_blend_and_multiplies_attributes():
    logits, cpu = torch.tensor([[0.5, 0.3, 0.1, 0.3, 0.2]]).log(), torch.device("cpu")
    plain, both = Classes(list("abcd")), Classes(["k=a", "k=b", "c=x", "c=y"], attributes=["k", "c"])
    assert confidence(logits, plain.target({"a": 3, "b": 1}, "c", 1, cpu)) == pytest.approx(0.8 / 1.4)
    # The background holds the combinations that were not fitted, so it is no rival to one.
    assert confidence(logits, both.target({"k": "a", "c": "y"}, None, 1, cpu)) == pytest.approx(0.5 / 0.8 * 0.3 / 0.4)
    assert confidence(logits, both.target("k=b", None, 1, cpu)) == pytest.approx(0.3)


def test_guidance_with_no_calibration_says_how_to_get_one(linear):
    old = load_pipeline(SAVED / "format-1" / "classifier")
    assert old(NAMES).confidence is None
    with pytest.raises(ValueError, match="geoguide fit"):
        old(NAMES, min_confidence=0.5)
    with pytest.raises(ValueError, match="min_confidence"):
        linear(NAMES, min_confidence=1.5)
