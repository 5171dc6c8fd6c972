"""Runs a traced loss on `Factored` weights. Where no rule applies it forms them, so it is always right."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util
from jaxtyping import Array, PyTree

from ffbjax.run.tracing import Traced
from ffbjax.search.lowrank import rules
from ffbjax.search.lowrank.factored import DoesNotFactorError, Factored

# The parameter that holds the body of each kind of call. Any derivatives that a loss takes are in its trace.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Interpreter:
    """`formed` says why, for the index of each leaf that it has had to form."""

    def __init__(self) -> None:
        self.formed: dict[int, str] = {}

    def __call__(self, function: Traced, *args: PyTree) -> Any:
        results = self._run(function.code.jaxpr, *function.constants, *jax.tree.leaves(args))
        arrays = map(jnp.asarray, self.form(results, "the loss returns it"))
        return jax.tree.unflatten(jax.tree.structure(function.code.result_type), arrays)

    def _run(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *args], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results = self._apply(equation, [*map(read, equation.invars)])
            results = results if equation.primitive.multiple_results else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: core.JaxprEqn, operands: list[Any]) -> Any:
        primitive, params = equation.primitive, equation.params

        def bind(*arrays: Any) -> Any:
            return primitive.bind(*arrays, **primitive.get_bind_params(params))

        if not any(isinstance(operand, Factored) for operand in operands):
            return bind(*operands)
        name = primitive.name
        reason = f"{name} needs it whole, at {source_info_util.summarize(equation.source_info)}"
        with contextlib.suppress(DoesNotFactorError):
            if name in CALLS:
                return self._run(params[CALLS[name]], *operands)
            if name in ("scan", "while", "cond"):
                return getattr(self, f"_{name}")(
                    functools.partial(self.form, reason=reason), equation, *operands
                )
            if name in rules.RULES:
                return rules.RULES[name](bind, *operands, **params)
        if name == "dot_general" and all(isinstance(operand, Factored) for operand in operands):
            return self._apply(equation, [*self.form(operands[:1], reason), operands[1]])
        return bind(*self.form(operands, reason))

    def form(self, values: Sequence[Any], reason: str) -> list[Any]:
        for value in values:
            if isinstance(value, Factored):
                self.formed = dict.fromkeys(value.leaves, reason) | self.formed
        return [value.formed() if isinstance(value, Factored) else value for value in values]

    def _scan(self, form: Callable[..., list[Any]], equation: core.JaxprEqn, *operands: Any) -> list[Any]:
        """Weights that do not change come as constants, or stacked. JAX moves those that are only carried."""
        params = equation.params
        fixed, carried, _ = map(len, params["ft_in"].unpack())
        constants, first, stacked = operands[:fixed], operands[fixed:][:carried], operands[fixed + carried :]

        def body(carry: list[Any], turn: tuple[Array, list[Any]]) -> tuple[list[Any], list[Any]]:
            index, bases = turn
            pairs = zip(stacked, bases, strict=True)
            layers = [
                rules.layer(x, base, index, 0) if isinstance(x, Factored) else base for x, base in pairs
            ]
            results = form(self._run(params["jaxpr"], *constants, *carry, *layers))
            return results[:carried], results[carried:]

        turns = jnp.arange(params["length"]), [x.base if isinstance(x, Factored) else x for x in stacked]
        carry, outputs = lax.scan(
            body, form(first), turns, reverse=params["reverse"], unroll=params["unroll"]
        )
        return [*carry, *outputs]

    def _while(self, form: Callable[..., list[Any]], equation: core.JaxprEqn, *operands: Any) -> list[Any]:
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self._run(params["cond_jaxpr"], *operands[:first], *carry)[0],
            lambda carry: form(self._run(params["body_jaxpr"], *operands[first:last], *carry)),
            form(operands[last:]),
        )

    def _cond(
        self, form: Callable[..., list[Any]], equation: core.JaxprEqn, index: Any, *operands: Any
    ) -> Any:
        """Each branch is a loop of one turn or none. Where children differ, `cond` would copy the weights."""
        if equation.effects or equation.params.get("branches_platforms"):
            raise DoesNotFactorError
        results = [jnp.zeros(var.aval.shape, var.aval.dtype) for var in equation.outvars]  # type: ignore[attr-defined]
        for number, branch in enumerate(equation.params["branches"]):

            def take(_: Any, branch: Any = branch) -> tuple[bool, list[Any]]:
                return False, form(self._run(branch, *operands))

            _, results = lax.while_loop(lambda carry: carry[0], take, (index == number, results))
        return results
