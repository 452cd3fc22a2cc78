"""Class control for unconditional diffusers models, without retraining them.

Names are imported on first use, so that the command line answers before PyTorch has loaded.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evaluation.evaluator import Evaluator as Evaluator
    from .evaluation.evaluator import evaluate as evaluate
    from .evaluation.paths import log_likelihood as log_likelihood
    from .evaluation.paths import path_diagnostics as path_diagnostics
    from .evaluation.theory import distance_to_manifold as distance_to_manifold
    from .evaluation.theory import distance_to_subspace as distance_to_subspace
    from .evaluation.theory import gaussian_wasserstein as gaussian_wasserstein
    from .evaluation.theory import hessian_bounds as hessian_bounds
    from .evaluation.theory import latent_concavity as latent_concavity
    from .evaluation.theory import noisy_manifold_radius as noisy_manifold_radius
    from .evaluation.theory import split_score as split_score
    from .evaluation.theory import wasserstein as wasserstein
    from .evaluation.trajectories import plot_trajectories as plot_trajectories
    from .evaluation.trajectories import record_trajectories as record_trajectories
    from .models.manifold_net import FeatureManifoldNet as FeatureManifoldNet
    from .models.manifold_net import StandaloneManifoldNet as StandaloneManifoldNet
    from .models.mixture import ExactMixture as ExactMixture
    from .models.subspaces import ClassSubspaces as ClassSubspaces
    from .models.vector import VectorDenoiser as VectorDenoiser
    from .pipelines.classifier import ClassifierGuidancePipeline as ClassifierGuidancePipeline
    from .pipelines.classifier_free import ClassifierFreeGuidancePipeline as ClassifierFreeGuidancePipeline
    from .pipelines.gegm import GeGMPipeline as GeGMPipeline
    from .pipelines.hub import push_folder as push_folder
    from .pipelines.linear import LinearGuidancePipeline as LinearGuidancePipeline
    from .pipelines.loading import attach_guidance as attach_guidance
    from .pipelines.loading import load_example as load_example
    from .pipelines.loading import load_pipeline as load_pipeline
    from .pipelines.transport import TransportPipeline as TransportPipeline
    from .pipelines.unguided import UnguidedPipeline as UnguidedPipeline
    from .pipelines.universal import UniversalGuidancePipeline as UniversalGuidancePipeline
    from .schedulers.bridge import BridgeScheduler as BridgeScheduler
    from .schedulers.ou import OUFlowScheduler as OUFlowScheduler
    from .schedulers.ou import OUSDEScheduler as OUSDEScheduler
    from .training.base import train_base as train_base
    from .training.calibrate import calibrate as calibrate
    from .training.extend import add_classes as add_classes
    from .training.fit import fit_classifier as fit_classifier
    from .training.fit import fit_gegm as fit_gegm
    from .training.fit import fit_linear as fit_linear

_EXPORTS = {
    ".evaluation.evaluator": ["Evaluator", "evaluate"],
    ".evaluation.paths": ["log_likelihood", "path_diagnostics"],
    ".evaluation.theory": [
        "distance_to_manifold",
        "distance_to_subspace",
        "gaussian_wasserstein",
        "hessian_bounds",
        "latent_concavity",
        "noisy_manifold_radius",
        "split_score",
        "wasserstein",
    ],
    ".evaluation.trajectories": ["plot_trajectories", "record_trajectories"],
    ".models.mixture": ["ExactMixture"],
    ".models.manifold_net": ["FeatureManifoldNet", "StandaloneManifoldNet"],
    ".models.subspaces": ["ClassSubspaces"],
    ".pipelines.classifier": ["ClassifierGuidancePipeline"],
    ".pipelines.classifier_free": ["ClassifierFreeGuidancePipeline"],
    ".pipelines.gegm": ["GeGMPipeline"],
    ".pipelines.linear": ["LinearGuidancePipeline"],
    ".pipelines.loading": ["attach_guidance", "load_example", "load_pipeline"],
    ".pipelines.hub": ["push_folder"],
    ".pipelines.universal": ["UniversalGuidancePipeline"],
    ".schedulers.ou": ["OUFlowScheduler", "OUSDEScheduler"],
    ".models.vector": ["VectorDenoiser"],
    ".pipelines.unguided": ["UnguidedPipeline"],
    ".pipelines.transport": ["TransportPipeline"],
    ".schedulers.bridge": ["BridgeScheduler"],
    ".training.base": ["train_base"],
    ".training.calibrate": ["calibrate"],
    ".training.extend": ["add_classes"],
    ".training.fit": ["fit_classifier", "fit_gegm", "fit_linear"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)
# diffusers looks for these two in any package that a `model_index.json` names.
_MODULES |= {"ModelMixin": "diffusers", "SchedulerMixin": "diffusers"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
