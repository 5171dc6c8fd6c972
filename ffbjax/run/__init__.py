"""What all training shares.

A trainer is two pure functions: `init` makes a state, and `step` gives the next one with a `Record` of it.
`model` and `loss` make the user's pytree and function fit for JAX, and `tracing` freezes them as they are
now. `driver` does the rest: it repeats `step` in a `loop`, until a rule of `stopping` ends the run, and keeps
the `history` and the file to `resume` from.
"""
