"""The loss of one child that is given as factors, and the leaves that this has to form."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PRNGKeyArray

from ffbjax.run import devices, tracing
from ffbjax.search.lowrank.factored import Factored, Term
from ffbjax.search.lowrank.interpreter import Interpreter
from ffbjax.search.lowrank.moves import is_matrix
from ffbjax.search.state import KEY_TYPE


class Centre(NamedTuple):
    """What the children share. Called as `workers.each` does, it scores one."""

    leaves: list[Array]
    bounds: list[tuple[Array, Array] | None]

    def __call__(
        self, score: tracing.Traced, state: list[Array], moves: list[Term], key: PRNGKeyArray
    ) -> Any:
        return self._score(Interpreter(), score, state, moves, key)

    def formed(self, score: tracing.Traced, moves: list[Term], mesh: devices.Mesh) -> dict[int, str]:
        """Why, for the index of each leaf that scoring forms. Only the types of arrays are read."""
        interpreter = Interpreter()

        def run(centre: Centre, constants: list[Array], *args: Any) -> Any:
            return centre._score(interpreter, tracing.Traced(constants, score.code), *args)

        arguments = self, score.constants, score.code.result_type[0], moves, KEY_TYPE
        jax.eval_shape(devices.everywhere(run, mesh), *jax.tree.map(tracing.type_of, arguments))
        return interpreter.formed

    def _score(
        self,
        interpreter: Interpreter,
        score: tracing.Traced,
        state: list[Array],
        moves: list[Term],
        key: Array,
    ) -> Any:
        weights = []
        for index, (leaf, term, bounds) in enumerate(zip(self.leaves, moves, self.bounds, strict=True)):
            child: Any = Factored(leaf, [term], frozenset([index]))
            if bounds is not None or not is_matrix(leaf.shape):
                reason = "it has bounds" if bounds else "it has fewer than two axes"
                (child,) = interpreter.form([child], reason)
            weights.append(child if bounds is None else jnp.clip(child, *bounds))
        return interpreter(_without_aux(score), state, weights, key)


def _without_aux(score: tracing.Traced) -> tracing.Traced:
    """Only the best's `aux` is kept, so a leaf that nothing else needs whole stays factored."""
    state, record = score.code.result_type
    result = state, record._replace(aux=None)
    used = [index < len(jax.tree.leaves(result)) for index in range(len(score.code.jaxpr.outvars))]
    jaxpr, _ = dce_jaxpr(score.code.jaxpr, used, instantiate=True)
    return score._replace(code=dataclasses.replace(score.code, jaxpr=jaxpr, result_type=result))
