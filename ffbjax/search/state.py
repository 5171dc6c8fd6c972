"""A search between two generations: as a strategy sees it, and as a user does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.random import threefry_2x32
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Real, UInt32

from ffbjax import checkpoint
from ffbjax.checkpoint import legacy
from ffbjax.run.model import Model
from ffbjax.search.flat import Flattener, Vector

Indices = Int[Array, " chunk"]
Losses = Float[Array, " population"]
CHILDREN, NOISE = range(2)  # what a generation's keys are for
KEY_TYPE = jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))  # and their type


def generation_key(seed: UInt32[Array, " 2"], generation: Int[Array, ""], purpose: int) -> PRNGKeyArray:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(key, 2 * generation.astype(jnp.uint32) + purpose)


class FlatState(NamedTuple):
    """What a `Strategy` works on. The parameters are one vector, of float32 unless some are float64."""

    centre: Vector
    """What the next children are mutations of. It begins as the start."""
    scale: Float[Array, " #size"]
    """A length that suits each parameter: four times the mean magnitude of its leaf at the start, or half
    the width of its bounds if that is less. A strategy may keep the size of its mutations here."""
    memory: Any
    """The strategy's own: any pytree of arrays."""
    low: Float[Array, " #size"]
    """Each parameter's lower bound, or -inf."""
    high: Float[Array, " #size"]
    """Each parameter's upper bound, or inf."""
    best: Vector
    """The best so far."""
    loss: Float[Array, ""]
    """Its loss, which is inf until a finite one is seen."""
    generation: Int[Array, ""]
    """How many are done."""
    seed: UInt32[Array, " 2"]
    """Every random choice of the run derives from this."""
    sizes: tuple[int, ...] = ()
    """How many of the parameters each leaf holds, in order."""

    def key(self, purpose: int = CHILDREN) -> PRNGKeyArray:
        """This generation's key. Fold a child's index into it for a key of that child's own."""
        return generation_key(self.seed, self.generation, purpose)

    def bits(self, indices: Indices, words: int) -> UInt32[Array, "2 chunk words"]:
        """Two rows of random words for each index, which depend on that index and the generation alone."""
        counters = jnp.meshgrid(
            indices.astype(jnp.uint32), jnp.arange(words, dtype=jnp.uint32), indexing="ij"
        )
        return threefry_2x32(jax.random.key_data(self.key()), jnp.stack(counters))


@checkpoint.register("search.Info")
class Info(NamedTuple):
    """How a search is going, as `result.info` and `state.info`."""

    centre: PyTree
    """What the next children are mutations of, in the form that the start had."""
    sigma: Float[Array, ""]
    """The size of those mutations: the root mean square of the strategy's `scale`."""
    step: Float[Array, ""]
    """The root mean square of the centre's last move."""
    losses: Real[Array, " population"]
    """The last generation's, with inf for the children that failed. Before the first, all are the start's."""

    @classmethod
    def of(cls, state: "State", model: Model) -> "Info":
        """That of a state whose params are those of this model."""
        return cls(
            model.join(Flattener.of(model).leaves(state.centre)), rms(state.scale), state.step, state.losses
        )


@checkpoint.register("search.State", upgrade=legacy.search_state)
class State(NamedTuple):
    """What `Strategy.init`, `ask` and `tell` pass along. Other fields are as in `FlatState` and `Info`."""

    params: PyTree
    """The best so far, in the form that the start had."""
    loss: Real[Array, ""]
    """Its loss, which is inf until a finite one is seen."""
    generation: Int[Array, ""]
    seed: UInt32[Array, " 2"]
    centre: Vector
    scale: Float[Array, " #size"]
    memory: Any
    step: Any = None
    losses: Any = None
    remainder: Any = 0.0
    """What rounding took from `loss`, if `tell` was given a float64 or a large integer."""
    state: PyTree = None
    """In a checkpoint of `minimize`, the leaves of its `state`."""
    aux: PyTree = None
    """In a checkpoint of `minimize`, the leaves of the best's `aux`."""

    @property
    def info(self) -> Info:
        """The centre as a pytree, σ, the step and the last generation's losses."""
        return Info.of(self, Model.split(self.params))


@jax.jit
def rms(vector: Vector) -> Float[Array, ""]:
    return jnp.sqrt(jnp.mean(vector**2))
