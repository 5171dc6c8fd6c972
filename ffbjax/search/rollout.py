"""A policy's episodes in an environment, as a loss. See docs/reinforcement-learning.md."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ffbjax import checkpoint, checks

CLIP = 5.0  # standard deviations, as in Salimans and others (2017)


@checkpoint.register("search.Moments")
class Moments(NamedTuple):
    """The running mean and variance of a policy's observations. They are part of the trained policy."""

    count: Float[Array, ""]  # type: ignore[assignment]
    """Observations so far, for one child."""
    mean: PyTree
    variance: PyTree

    def normalize(self, observation: PyTree) -> PyTree:
        """In standard deviations from the mean, clipped to ±5. Leading axes are a batch."""

        def standard(x: Array, mean: Array, variance: Array) -> Array:
            x = jnp.asarray(x).astype(mean.dtype)
            least = 1e-10 + (1e-5 * mean) ** 2  # or the rounding of a constant would pass for a signal
            mean, variance = (jnp.broadcast_to(a, x.shape) for a in (mean, variance + least))
            return jnp.clip((x - mean) * jax.lax.rsqrt(variance), -CLIP, CLIP)

        return jax.tree.map(standard, observation, self.mean, self.variance)


class Step(NamedTuple):
    """What an environment gives back."""

    state: Any
    observation: PyTree
    reward: Any = 0.0
    done: Any = False


def episodes(
    policy: Callable[..., Any],
    env: Any,
    *,
    count: int = 4,
    steps: int | None = None,
    carry: PyTree = None,
    normalize: bool = True,
) -> tuple[Callable[..., Any], Moments | None]:
    """Minus a policy's mean return, as a loss, and the first `state` to pass to `minimize` with it.

    The loss is `loss(params, moments, key) -> (cost, moments)`, so pass `noisy=True` too. Without
    `normalize` it is `loss(params, key) -> cost`, and the state is None.

    Args:
        policy: `policy(params, observation) -> action`, for one observation.
        env: What `gymnax.make` returns, or one environment with the interface of Brax and MuJoCo Playground.
        count: Episodes a child.
        steps: The most in an episode. By default gymnax's `max_steps_in_episode`, or `env.episode_length`.
        carry: A recurrent policy's state at the start of an episode. It is then
            `policy(params, carry, observation) -> (carry, action)`, as a Flax cell is.
        normalize: Whether the policy sees `moments.normalize(observation)`.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function of the params and an observation, not {policy!r}")
    reset, advance, limit = _interface(env)
    if steps is None and limit is None:
        raise ValueError("this environment does not say how long an episode may be; pass steps=")
    count, steps = checks.integer("count", count), checks.integer("steps", limit if steps is None else steps)

    def episode(params: PyTree, moments: Moments | None, key: PRNGKeyArray) -> Any:
        def one(walk: tuple[Any, ...], key: PRNGKeyArray) -> tuple[tuple[Any, ...], None]:
            state, seen, memory, over, totals = walk
            inputs = seen if moments is None else moments.normalize(seen)
            memory, action = (
                (None, policy(params, inputs)) if carry is None else policy(params, memory, inputs)
            )
            new = advance(key, state, action)
            totals = _added(totals, _terms(new.reward, seen, moments), over)
            return (new.state, new.observation, memory, over | _scalar("done", new.done, bool), totals), None

        first, later = jax.random.split(key)
        state, seen, *_ = reset(first)
        start = state, seen, carry, jnp.bool(False), jax.tree.map(jnp.zeros_like, _terms(0, seen, moments))
        return jax.lax.scan(one, start, jax.random.split(later, steps))[0][-1]

    def loss(params: PyTree, moments: Moments | None, key: PRNGKeyArray) -> Any:
        totals = jax.vmap(functools.partial(episode, params, moments))(jax.random.split(key, count))
        rewards, *sums = jax.tree.map(lambda x: x.sum(0), totals)
        return -rewards / count if moments is None else (-rewards / count, _merged(moments, *sums))

    if not normalize:
        return lambda params, key: loss(params, None, key), None
    mean = jax.tree.map(lambda x: jnp.asarray(x, float), reset(jax.random.key(0)).observation)
    return loss, Moments(jnp.zeros(()), mean, jax.tree.map(jnp.ones_like, mean))


def _interface(env: Any) -> tuple[Callable[..., Step], Callable[..., Step], Any]:
    """`reset(key)`, `step(key, state, action)`, and the most steps if the environment has a limit."""
    env, *given = env if isinstance(env, tuple) else (env,)
    if not (hasattr(env, "reset") and hasattr(env, "step")) or hasattr(env, "np_random"):
        raise TypeError(
            f"env must be a JAX environment of gymnax, Brax or MuJoCo Playground, not {env!r}; "
            "for a simulator outside JAX, use ask and tell"
        )
    if given or hasattr(env, "default_params"):
        (settings,) = given or [env.default_params]

        def step(key: PRNGKeyArray, state: Any, action: Any) -> Step:
            # gymnax 1 has two flags, for an end and for the time limit, where earlier versions have one.
            seen, state, reward, *ends, _ = env.step(key, state, action, settings)
            return Step(state, seen, reward, functools.reduce(jnp.logical_or, ends))

        return lambda key: Step(*env.reset(key, settings)[::-1]), step, settings.max_steps_in_episode

    def read(state: Any) -> Step:
        return Step(state, state.obs, state.reward, state.done)

    return (
        lambda key: read(jax.jit(env.reset)(key)),
        lambda _, state, action: read(env.step(state, action)),
        getattr(env, "episode_length", None),
    )


def _scalar(name: str, value: Any, dtype: type) -> Array:
    if jnp.size(value) != 1:
        raise ValueError(
            f"the environment's {name} must be one number, but has shape {jnp.shape(value)}; "
            "pass an environment that is not batched, and a policy that gives one action"
        )
    return jnp.reshape(value, ()).astype(dtype)


def _terms(reward: Any, seen: PyTree, moments: Moments | None) -> tuple[Any, ...]:
    """One step's part in the return and the moments. Offsets from the old mean keep their precision."""
    reward = _scalar("reward", reward, float)
    if moments is None:
        return (reward,)
    offsets = jax.tree.map(lambda x, mean: jnp.asarray(x).astype(mean.dtype) - mean, seen, moments.mean)
    return reward, jnp.ones_like(moments.count), offsets, jax.tree.map(jnp.square, offsets)


def _added(totals: PyTree, terms: PyTree, over: Bool[Array, ""]) -> PyTree:
    """After its end an episode may hold anything, NaN included."""
    return jax.tree.map(lambda total, term: jnp.where(over, total, total + term), totals, terms)


def _merged(old: Moments, count: Array, offsets: PyTree, squares: PyTree) -> Moments:
    """Chan, Golub and LeVeque's pairwise update (1979)."""
    total = old.count + count

    def variance(old_variance: Array, offset: Array, square: Array) -> Array:
        return jnp.maximum((old.count * old_variance + square) / total - (offset / total) ** 2, 0)

    mean = jax.tree.map(lambda mean, offset: mean + offset / total, old.mean, offsets)
    return Moments(total, mean, jax.tree.map(variance, old.variance, offsets, squares))
