"""Each kind of base, trained here with stock diffusers alone, and judged by the classes that guidance gets from it."""

import copy
import json
from functools import partial

import diffusers
import pytest
import torch
from accelerate import cpu_offload
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    DiTPipeline,
    DiTTransformer2DModel,
    LDMPipeline,
    VQModel,
)
from toys import accuracy, bars, judge, minimize, seeded, small_unet, to_dataset, train_denoiser

from diffusers_geoguide import (
    GeGMPipeline,
    LinearGuidancePipeline,
    UniversalGuidancePipeline,
    attach_guidance,
    calibrate,
    fit_gegm,
    fit_linear,
    load_pipeline,
)
from diffusers_geoguide.base.families import view
from diffusers_geoguide.models.sizing import sized_unet

QUICK = {"num_draws": 900, "max_train_steps": 200, "progress": False}
LABELS = torch.arange(90) % 3


def net_alone(pipeline):
    """The options under which only the manifold net guides."""
    return {"guidance_interval": (0, 0.99 * pipeline.configure(linear_weight=0.0).settings.sigma_max)}


def wide_colour(samples):
    return torch.nn.functional.pad(samples, (0, 4), value=-1).expand(-1, 3, -1, -1)


@pytest.mark.parametrize(
    ("network", "schedule", "prepare"),
    [
        (
            {
                "sample_size": (8, 12),
                "in_channels": 3,
                "out_channels": 6,
                "block_out_channels": (16, 16, 16),
                "down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
                "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
            },
            {"beta_schedule": "squaredcos_cap_v2", "variance_type": "learned_range"},
            wide_colour,
        ),
        (
            {
                "down_block_types": ("ResnetDownsampleBlock2D",) * 2,
                "up_block_types": ("ResnetUpsampleBlock2D",) * 2,
                "mid_block_type": None,
                "resnet_time_scale_shift": "scale_shift",
            },
            {"rescale_betas_zero_snr": True},
            lambda samples: samples,
        ),
    ],
    ids=["non-square, attention, learned variance, cosine", "grey, no mid block, zero SNR"],
)
def test_other_unets_and_schedules(network, schedule, prepare):
    torch.manual_seed(0)
    scheduler, labels = DDPMScheduler(prediction_type="v_prediction", **schedule), torch.arange(450) % 3
    base = DDPMPipeline(train_denoiser(small_unet(**network), scheduler, 300, prepare), scheduler)
    pipeline = fit_gegm(base, to_dataset(prepare(bars(labels, seeded())), labels), **QUICK)

    def right(eta=1.0, **options):
        images = pipeline(LABELS, eta, generator=seeded(), output_type="pt", **options).images
        return (judge(images[:, :1, :, :8]) == LABELS).float().mean()

    assert right() > 0.9 and right(0) < 0.5
    ours, pipeline.scheduler = pipeline.scheduler, DDIMScheduler.from_config(scheduler.config)
    assert right() > 0.75
    pipeline.scheduler = ours
    assert right(**net_alone(pipeline)) > 0.7


def autoencoder(kind):
    """From 8x8 to 4x4, and the function that gives its scaled latents."""
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    sizes = {
        "block_out_channels": (8, 16),
        "latent_channels": 2,
        "norm_num_groups": 2,
        "mid_block_add_attention": False,
    }
    vae = kind(in_channels=1, out_channels=1, **blocks, **sizes)

    def encode(images):
        return vae.encode(images).latents if kind is VQModel else vae.encode(images).latent_dist.sample()

    def loss(images):
        latents = encode(images)
        decoded = vae.decode(latents, force_not_quantize=True) if kind is VQModel else vae.decode(latents)
        return (decoded.sample - images).square().mean()

    minimize(vae, loss, 200, 1e-2).requires_grad_(False)
    latents = encode(bars(torch.arange(300) % 3, seeded()))
    if kind is VQModel:
        vectors = latents.movedim(1, -1).flatten(0, 2)
        vae.quantize.embedding.weight.copy_(vectors[torch.randperm(len(vectors))[:256]])
    scale = 1 / latents.std().item()
    vae.register_to_config(scaling_factor=scale)
    return vae, lambda images: encode(images) * scale


@pytest.fixture(scope="module")
def kl():
    return autoencoder(AutoencoderKL)


@pytest.fixture(scope="module", params=["VQ", "KL", "DiT"])
def latent_base(request, kl):
    vae, encode = autoencoder(VQModel) if request.param == "VQ" else kl
    torch.manual_seed(0)
    scheduler = DDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    if request.param != "DiT":
        unet = small_unet(sample_size=4, in_channels=2, out_channels=2)
        return LDMPipeline(vae, train_denoiser(unet, scheduler, 300, encode), scheduler)
    dit = DiTTransformer2DModel(
        2, 16, in_channels=2, out_channels=4, num_layers=3, sample_size=4, num_embeds_ada_norm=5
    )
    return DiTPipeline(
        train_denoiser(dit, scheduler, 400, encode, 4e-3, class_labels=torch.full((48,), 5)), vae, scheduler
    )


def test_latent_models_and_transformers(latent_base, dataset, tmp_path):
    latent_base.save_pretrained(tmp_path / "base")
    for path in tmp_path.rglob("*.json"):  # As the first DiT checkpoints name it.
        path.write_text(path.read_text().replace("DiTTransformer2DModel", "Transformer2DModel"))
    fit_gegm(tmp_path / "base", dataset, output_dir=tmp_path / "fit", **QUICK)
    pipeline = load_pipeline(tmp_path / "fit")
    assert accuracy(pipeline) > 0.9 and accuracy(pipeline, 0) < 0.5
    assert accuracy(LinearGuidancePipeline.from_pipe(pipeline)) > 0.85
    latents = pipeline(LABELS, generator=seeded(), output_type="latent").images
    assert latents.shape[1:] == (2, 4, 4) and latents.abs().max() > 1.2 and pipeline(0).images[0].size == (8, 8)

    given, line = (
        pipeline(LABELS[:12], generator=seeded(1), output_type="pt").images.mul(255).round() / 255,
        torch.eye(8) > 0,
    )
    edit = partial(pipeline.edit, class_label=LABELS[1:13], output_type="pt")
    assert edit(given, eta=0).images.equal(given)
    assert (judge(edit(given, generator=seeded()).images) == LABELS[1:13]).float().mean() > 0.7
    first, second = (
        edit(given.masked_fill(line, value), mask_image=line, generator=seeded()).images for value in (0.3, 0.7)
    )
    assert first.equal(second) and first[..., ~line].equal(given[..., ~line])

    attached = attach_guidance(latent_base, tmp_path / "fit")
    parts = {name: pipeline.components[name] for name in ("subspaces", "manifold_net")}
    shared = GeGMPipeline.from_pipe(latent_base, **parts)
    assert attached.vae is shared.vae is not None and type(shared.scheduler) is DDIMScheduler
    assert accuracy(shared) > 0.75 and accuracy(attached) == accuracy(pipeline)
    with pytest.raises(ValueError, match="autoencoder"):
        LinearGuidancePipeline(pipeline.unet, pipeline.scheduler, pipeline.subspaces)

    assert accuracy(copy.deepcopy(pipeline).to(dtype=torch.bfloat16), count=30) > 0.85
    assert accuracy(pipeline, **net_alone(pipeline)) > 0.6


def test_a_latent_model_is_calibrated_on_images_or_on_its_own_samples(latent_base):
    data = None if isinstance(latent_base, DiTPipeline) else to_dataset(bars(LABELS, seeded()), LABELS)
    pipeline = calibrate(latent_base, data, num_inference_steps=5, num_paths=40)
    images = pipeline(90, num_inference_steps=5, generator=seeded(), output_type="pt").images
    assert judge(images).bincount().min() > 10 and 0.15 < images.mean() < 0.3


def test_taps_can_be_named(base, dataset):
    pipeline = fit_gegm(base, dataset, taps=["mid_block", "up_blocks.0"], **QUICK)
    assert pipeline.manifold_net.config.num_features == 4 * 64 and accuracy(pipeline, **net_alone(pipeline)) > 0.7


def draw(pipeline):
    return pipeline([0, 1, 2], generator=seeded(), output_type="pt").images


@pytest.mark.parametrize("sequential", [False, True])
def test_offloading_changes_no_image(pipeline, sequential):
    expected = draw(pipeline)
    if sequential:  # This is what `enable_sequential_cpu_offload` does, but that asks for "cpu:0", which fails.
        cpu_offload(pipeline.unet, torch.device("cpu"))
    else:
        pipeline.enable_model_cpu_offload(device="cpu")
    assert hasattr(pipeline.unet, "_hf_hook")
    if sequential:
        with pytest.raises(ValueError, match="offloaded"):
            fit_linear(pipeline, "never/opened")
    for _ in range(2):
        torch.testing.assert_close(draw(pipeline), expected, atol=1e-4, rtol=0)


def test_a_compiled_denoiser_runs_compiled_at_every_step_and_is_saved(gegm, tmp_path):
    expected, graphs, calls = draw(gegm.configure(min_confidence=0)), [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(1) or graph(*inputs)

    gegm.unet = torch.compile(gegm.unet, backend=backend, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(draw(gegm), expected, atol=1e-4, rtol=0)
    assert len(graphs) == 2 and len(calls) == 2 * gegm.settings.num_inference_steps
    gegm.save_pretrained(tmp_path)
    torch.testing.assert_close(draw(load_pipeline(tmp_path)), expected, atol=1e-3, rtol=0)


def test_from_pipe_goes_both_ways(base, gegm):
    stock = DDPMPipeline.from_pipe(gegm)
    assert stock.unet is gegm.unet and stock(num_inference_steps=2).images[0].size == (8, 8)
    with pytest.raises(ValueError, match=r"no \['subspaces', 'manifold_net'\]"):
        GeGMPipeline.from_pipe(base)
    universal = UniversalGuidancePipeline.from_pipe(base)
    universal.loss = lambda samples, ids: samples.flatten(1).mean(1)
    assert UniversalGuidancePipeline.from_pipe(universal).loss is universal.loss


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ({"text_encoder": ["transformers", "CLIPTextModel"]}, r"SomePipeline has the components .*text_encoder"),
        ({"unet": ["diffusers", "UNet2DConditionModel"]}, "is a UNet2DConditionModel"),
        ({"unet": ["diffusers", "UNet1DModel"]}, "is a UNet1DModel"),
        ({"vae": ["diffusers", "AutoencoderTiny"]}, "is a AutoencoderTiny"),
    ],
)
def test_an_unsupported_base_is_named_from_its_index_alone(tmp_path, components, message):
    index = {"_class_name": "SomePipeline", "unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "X"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index | components))
    with pytest.raises(ValueError, match=message):
        fit_linear(tmp_path, "never/opened")


def test_unsupported_processes_and_conditions_are_named_before_the_data_is_read(kl):
    with pytest.raises(ValueError, match="not variance-preserving"):
        fit_linear(DDPMPipeline(small_unet(), diffusers.ScoreSdeVeScheduler()), "never/opened")
    with pytest.raises(ValueError, match="conditioned on another image"):
        fit_linear(LDMPipeline(kl[0], small_unet(in_channels=4, out_channels=2), DDIMScheduler()), "never/opened")


@pytest.mark.parametrize(("size", "sides"), [(28, {7}), (64, {8, 16})])
def test_the_default_taps_stop_at_a_quarter_of_the_side_on_the_way_up(size, sides):
    unet, seen = sized_unet((1, size, size), 8, None), set()
    for tap in view(unet, DDPMScheduler()).default_taps():
        if tap.startswith("up_blocks"):
            unet.get_submodule(tap).register_forward_hook(lambda _, inputs, output: seen.add(output.shape[-1]))
    unet(torch.zeros(1, 1, size, size), 0)
    assert seen == sides
