"""The noise-rectifying loss of the TNF paper, and its closed-form gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

# Below this, log(1 − e^x) = −e^x to every digit, also in float64.
LOG_NEGLIGIBLE = -40.0
# ∂L/∂α can exceed float32. It is exact up to logit gaps of 80, and finite past them.
LOG_LARGEST_SLOPE = 85.0


class _Side(NamedTuple):
    """One of the two labels, whose probability is p."""

    log_p: Float[Array, " B"]
    log_miss: Float[Array, " B"]  # log(−log(1 − p)), which neither under- nor overflows
    direction: Float[Array, "B K"]  # ∂log(1 − p)/∂z over p, by Eq. 5


def _side(logits: Float[Array, "B K"], labels: Int[Array, " B"]) -> _Side:
    chosen = labels[..., None] == jnp.arange(logits.shape[-1]).reshape(labels.ndim * (1,) + (-1,))
    others = jnp.where(chosen, -jnp.inf, logits)
    lead = jnp.where(chosen, logits, 0).sum(-1) - jax.nn.logsumexp(others, -1)
    log_miss = jnp.where(lead < LOG_NEGLIGIBLE, lead, jnp.log(jax.nn.softplus(lead)))
    return _Side(jax.nn.log_sigmoid(lead), log_miss, jax.nn.softmax(others) - chosen)


def _forward(
    logits: Array, labels: Array, reversed_labels: Array, alpha: Array
) -> tuple[Array, tuple]:
    given, other = _side(logits, labels), _side(logits, reversed_labels)
    log_weights = jnp.log1p(-alpha), jnp.log(alpha)
    # (1 − p)^(1−α) · (1 − p̂)^α = exp(−miss)
    log_miss = jnp.logaddexp(log_weights[0] + given.log_miss, log_weights[1] + other.log_miss)
    miss = jnp.exp(log_miss)
    loss = jnp.where(log_miss < LOG_NEGLIGIBLE, -log_miss, -jax.nn.log1mexp(miss))
    return loss, (given, other, log_weights, loss - miss)


def _backward(saved: tuple, upstream: Array) -> tuple[Array, None, None, Array]:
    given, other, log_weights, log_odds = saved  # the odds are the first factor of Eq. 7
    # Eq. 4 times Eq. 5. That is Eq. 6 for the two labels' logits, and covers the rest too.
    by_logit = sum(
        jnp.exp(log_odds + log_weight + side.log_p)[..., None] * side.direction
        for side, log_weight in zip((given, other), log_weights, strict=True)
    )
    # Eq. 7: the odds times log((1 − p̂) / (1 − p)).
    gap = given.log_miss - other.log_miss
    log_ratio = jnp.maximum(given.log_miss, other.log_miss) + jax.nn.log1mexp(jnp.abs(gap))
    by_alpha = jnp.sign(gap) * jnp.exp(jnp.minimum(log_odds + log_ratio, LOG_LARGEST_SLOPE))
    return upstream[..., None] * by_logit, None, None, upstream * by_alpha


@jax.custom_vjp
def _nr_loss(logits: Array, labels: Array, reversed_labels: Array, alpha: Array) -> Array:
    return _forward(logits, labels, reversed_labels, alpha)[0]


# Autodiff of Eq. 2 gives NaN at α = 0, at α = 1, and once a logit leads by about 20.
_nr_loss.defvjp(_forward, _backward)


def nr_loss(
    logits: Float[ArrayLike, "B K"],
    labels: Int[ArrayLike, " B"],
    reversed_labels: Int[ArrayLike, " B"],
    alpha: Float[ArrayLike, "#B"],
) -> Float[Array, " B"]:
    """Eq. 2: −log(1 − (1 − p)^(1−α) · (1 − p̂)^α), in float32 or wider.

    p and p̂ are the probabilities of the label and of the reversed label. At α = 0, or where the
    two labels are equal, this is cross-entropy.
    """
    dtype = jnp.promote_types(jnp.asarray(logits).dtype, jnp.float32)
    finite_logits = jnp.clip(jnp.asarray(logits, dtype), -1e30, 1e30)  # −inf masks a class
    labels = jnp.asarray(labels)
    alpha = jnp.broadcast_to(jnp.asarray(alpha, dtype), labels.shape)
    return _nr_loss(finite_logits, labels, jnp.asarray(reversed_labels), alpha)
