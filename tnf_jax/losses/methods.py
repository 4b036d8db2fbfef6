"""Each way of learning from noisy labels, as a function from a batch's `Evidence` to [B] losses."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from tnf_jax.config import LossSettings
from tnf_jax.losses.guard import HEALTHY_SLIDE, INSIDE, OUTSIDE, History, may_rectify, noise_shares
from tnf_jax.losses.nr import nr_loss

CM_TRACE_WEIGHT = 0.01
SCE_WEIGHTS = (0.1, 9.21)  # of CE, and of reverse CE with log 0 taken as log 1e-4
ELR_MOMENTUM = 0.7
ELR_CLAMP = 1e-4


@dataclass(frozen=True)
class Evidence:
    logits: Float[Array, "B K"]
    labels: Int[Array, " B"]
    reversed_labels: Int[Array, " B"]
    targets: Float[Array, "B K"]  # the labels one-hot, or a blend of two under mixup
    epoch: Int[Array, ""]  # from 0
    beta: Float[Array, ""]  # 1 − epoch / epochs
    history: History  # the latest tiles' scores, this batch's included
    noise: Float[Array, " B"]  # the noise head's output, if the network has one
    confusion: Float[Array, "K K"] | None = None  # CM's learned weights
    remembered: Float[Array, "B K"] | None = None  # ELR's running predictions for these tiles

    def log_probability(self, of: Int[Array, " B"]) -> Float[Array, " B"]:
        return -optax.softmax_cross_entropy_with_integer_labels(self.logits, of)

    @property
    def p(self) -> Float[Array, " B"]:
        return jnp.exp(self.log_probability(self.labels))


def ce(batch: Evidence, settings: LossSettings) -> Array:
    return optax.softmax_cross_entropy(batch.logits, batch.targets)


def applied_alpha(batch: Evidence, settings: LossSettings) -> Array:
    """α as Eq. 2 sees it: 0 in the first epoch, and wherever the guard withholds it."""
    alpha = batch.noise if settings.name == "anr" else jnp.full_like(batch.noise, settings.alpha)
    allowed = batch.epoch > 0
    if settings.guard:
        shares = noise_shares(batch.history)
        allowed &= may_rectify(batch.p, batch.labels, batch.reversed_labels, shares)
    return jnp.where(allowed, alpha, 0)


def cnr(batch: Evidence, settings: LossSettings) -> Array:
    """Eq. 2."""
    alpha = applied_alpha(batch, settings)
    return nr_loss(batch.logits, batch.labels, batch.reversed_labels, alpha)


def anr(batch: Evidence, settings: LossSettings) -> Array:
    """Eq. 3, with α from the polymer. 1 − p is its target, so no gradient flows through that."""
    target = jax.lax.stop_gradient(1 - batch.p)
    return cnr(batch, settings) + batch.beta * jnp.abs(target - batch.noise)


def mixture(batch: Evidence, settings: LossSettings) -> Array:
    """−log(p + c · p̂), the likelihood of the outline when the network predicts the truth.

    By Bayes' rule, c is the odds that such a label is wrong, times the prevalence of the label
    over that of the reversed label. Both come from the guard's noise estimate, so accurate
    outlines give c near 0, which is cross-entropy.
    """
    benign_inside, tumour_outside = noise_shares(batch.history)
    inside, outside, healthy = (
        (batch.history.places == place).sum() for place in (INSIDE, OUTSIDE, HEALTHY_SLIDE)
    )
    tumour = inside * (1 - benign_inside) + outside * tumour_outside
    benign = inside + outside + healthy - tumour
    grade_over_benign = (tumour + 1) / (batch.logits.shape[-1] - 1) / (benign + 1)
    c = jnp.where(
        batch.labels > 0,
        benign_inside / (1 - benign_inside) * grade_over_benign,
        tumour_outside / (1 - tumour_outside) / grade_over_benign,
    )
    # Under 1, so that the label itself always explains a tile best.
    c = jnp.where((batch.epoch > 0) & (batch.labels != batch.reversed_labels), c.clip(0, 0.5), 0)
    log_reversed = jnp.log(c) + batch.log_probability(batch.reversed_labels)
    return -jnp.logaddexp(batch.log_probability(batch.labels), log_reversed)


def cm(batch: Evidence, settings: LossSettings) -> Array:
    """A learned confusion matrix A (Tanno et al. 2019): −log (P·A)_y + 0.01 · trace(A)."""
    assert batch.confusion is not None
    weights = jax.nn.softplus(batch.confusion)
    matrix = weights / weights.sum(axis=1, keepdims=True)
    log_joint = jax.nn.log_softmax(batch.logits) + jnp.log(batch.targets @ matrix.T)
    return -jax.nn.logsumexp(log_joint, axis=1) + CM_TRACE_WEIGHT * jnp.trace(matrix)


def gce(batch: Evidence, settings: LossSettings) -> Array:
    """Generalised cross-entropy (Zhang and Sabuncu 2018): (1 − p^q) / q."""
    return -jnp.expm1(settings.gce_q * batch.log_probability(batch.labels)) / settings.gce_q


def sce(batch: Evidence, settings: LossSettings) -> Array:
    """Symmetric cross-entropy (Wang et al. 2019)."""
    return SCE_WEIGHTS[0] * ce(batch, settings) + SCE_WEIGHTS[1] * (1 - batch.p)


def _smoothed(batch: Evidence, epsilon: Array | float) -> Array:
    targets = (1 - epsilon) * batch.targets + epsilon / batch.targets.shape[-1]
    return optax.softmax_cross_entropy(batch.logits, targets)


def lsr(batch: Evidence, settings: LossSettings) -> Array:
    """Static label smoothing: CE against (1 − ε) · y + ε / K."""
    return _smoothed(batch, settings.epsilon)


def dls(batch: Evidence, settings: LossSettings) -> Array:
    """The diagnosis paper's dynamic label smoothing, with ε from the polymer."""
    return _smoothed(batch, settings.epsilon * batch.noise[:, None])


def _clamped(logits: Array) -> Array:
    return jax.nn.softmax(logits).clip(ELR_CLAMP, 1 - ELR_CLAMP)


def remember(remembered: Float[Array, "B K"], logits: Float[Array, "B K"]) -> Array:
    """ELR's update of its running predictions."""
    probabilities = jax.lax.stop_gradient(_clamped(logits))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return ELR_MOMENTUM * remembered + (1 - ELR_MOMENTUM) * probabilities


def elr(batch: Evidence, settings: LossSettings) -> Array:
    """Early-learning regularisation (Liu et al. 2020): CE + λ · log(1 − ⟨t, P⟩)."""
    assert batch.remembered is not None
    agreement = (batch.remembered * _clamped(batch.logits)).sum(axis=1)
    return ce(batch, settings) + settings.elr_weight * jnp.log1p(-agreement)
