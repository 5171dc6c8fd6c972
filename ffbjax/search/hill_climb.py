"""Sean O'Connor's rule: a few mutations of every size at once, kept if they help."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ffbjax import checkpoint, checks
from ffbjax.search.generation import Children
from ffbjax.search.state import FlatState, Indices, Losses
from ffbjax.search.strategy import Strategy

SHORTEST_PLATEAU, LONGEST_PLATEAU = 16, 128  # generations of ties, between which the largest scale doubles
UNROLLED = 32  # changes that XLA fuses into one kernel


@checkpoint.register("search.HillClimb")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class HillClimb(Strategy):
    """The best child replaces its parent if its loss is strictly lower.

    A child is its parent after `mutations` changes, made in order, each to a parameter picked at random:

        w ← w ± 2 · scale · exp(−precision · u),    u uniform in [0, 1)

    A change that would leave the bounds is dropped. Where the bounds are tight, `scale` is half their width,
    and so with `bounds=(-1, 1)` on the classic net this is O'Connor's rule exactly. They are tight if that is
    at most four times the mean magnitude of the parameter's leaf at the start.

    Otherwise no one scale suits every problem, and children differ. Half of them use four times the mean
    magnitude of the leaf, or half that of the parameter if it has grown larger. A quarter use the parameter's
    alone, and the rest use the largest of all, which keeps doubling on a long plateau. Besides that, one
    child in four has all its changes halved up to 16 times.

    Attributes:
        population: Children a generation.
        bounds: `(low, high)` or None, as for any `Strategy`.
        mutations: Changes a child.
        precision: The natural logarithm of the largest change over the smallest.
    """

    population: int = 1
    mutations: int = 25
    precision: float = 25.0

    traced = ("precision",)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("mutations", self.mutations)
        object.__setattr__(self, "precision", checks.real("precision", self.precision, 0))
        if isinstance(self.precision, float) and self.precision == math.inf:
            raise ValueError("precision must be finite")

    def start(self, state: FlatState) -> FlatState:
        return state._replace(memory=jnp.int32(0))  # generations in a row in which every child tied

    def changes(self, state: FlatState, indices: Indices) -> tuple[Array, Float[Array, "chunk mutations"]]:
        """Where each child is changed, and by how much."""
        where, how = state.bits(indices, self.mutations)
        places, dtype = (where % state.centre.size).astype(jnp.int32), state.centre.dtype
        leaf, own = state.scale[places], jnp.abs(state.centre[places]) / 2
        largest = jnp.maximum(state.scale, jnp.abs(state.centre) / 2).max()
        # Bits of the first change that it does not use, or hardly, choose the child's scale.
        kind, halvings = how[:, :1] >> 1 & 3, jnp.maximum((where[:, :1] >> 26).astype(dtype) - 47, 0)
        doublings = jnp.maximum(state.memory % LONGEST_PLATEAU - SHORTEST_PLATEAU, 0).astype(dtype)
        scale = jnp.select(
            [(kind == 0) & (own > 0), kind == 1],
            [own, largest * jnp.exp2(doublings)],
            jnp.maximum(leaf, own),
        )
        half_width = jnp.minimum(state.high / 2 - state.low / 2, jnp.finfo(dtype).max / 4)[places]
        scale = jnp.where(leaf < half_width, jnp.minimum(scale, half_width) * jnp.exp2(-halvings), leaf)
        sizes = 2 * scale * jnp.exp(-self.precision * ((how >> 8).astype(dtype) / 2**24))
        return places, jnp.where(how % 2 == 1, -sizes, sizes)

    def draw(self, state: FlatState, indices: Indices) -> Float[Array, "chunk size"]:
        places, sizes = self.changes(state, indices)
        low, high = state.low[places], state.high[places]

        def mutate(values: Array, change: tuple[Array, Array]) -> tuple[Array, None]:
            """Make one change to every copy of its parameter, so that repeated places end alike."""
            place, size = change
            new = values + size[:, None]
            return jnp.where((places == place[:, None]) & (low <= new) & (new <= high), new, values), None

        values, _ = jax.lax.scan(mutate, state.centre[places], (places.T, sizes.T), unroll=UNROLLED)
        return jax.vmap(lambda places, values: state.centre.at[places].set(values))(places, values)

    def adapt(self, state: FlatState, losses: Losses, children: Children) -> FlatState:
        best = losses.argmin().astype(jnp.int32)
        return state._replace(
            centre=jnp.where(losses[best] < state.loss, children(best[None])[0], state.centre),
            memory=jnp.where((losses == state.loss).all(), state.memory + 1, 0),
        )
