"""Searches and training, as compiled for H100s."""

import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest

from ffbjax import FFBNet, checks, fit, search
from ffbjax.run import devices, driver, loop, tracing

pytestmark = pytest.mark.optimised
CHILDREN, GENERATIONS = 4096, 50
KEY = jax.random.key_data(jax.random.key(0))


@pytest.fixture(autouse=True)
def _memory_of_an_h100(monkeypatch):
    monkeypatch.setattr(checks, "device_memory", lambda device=None: 60 * 2**30)  # JAX takes three quarters


class Task:
    def __init__(self, cards, net, samples):
        self.cards, self.net = cards, net
        self.params = cards.like(jax.eval_shape(net.init, jax.random.key(0)))
        self.data = cards.array(samples, net.in_dim), cards.array(samples, net.out_dim)

    def loss(self, params, x, y):
        return jnp.sum((self.net.apply(params, x) - y) ** 2)

    def scoring(self, count):
        children = {name: self.cards.array(count, *shape) for name, shape in self.net.shapes.items()}
        return self.cards.compile(jax.vmap(self.loss, (0, None, None)), children, *self.data)

    def search(self, strategy, **options):
        def run(key, params, *data):
            key, mesh = jax.random.wrap_key_data(key), self.cards.mesh if self.cards.count > 1 else None
            given = {"generations": GENERATIONS, "strategy": strategy, "mesh": mesh, **options}
            return search.minimize(self.loss, params, key=key, args=data, throw=False, **given)

        return self.cards.compile(run, self.cards.like(KEY), self.params, *self.data)


def generation_of(program):
    (generation,) = [inner for inner in program.main.loops if inner.turns in (GENERATIONS, None)]
    return generation


@pytest.mark.parametrize("strategy", [search.Mirrored, search.HillClimb])
def test_a_generation_is_few_kernels_and_never_waits_for_the_host(cards, one, backend_name, strategy):
    net = FFBNet.classic(64, 5, backend=backend_name)
    program = Task(cards, net, 64).search(strategy(population=CHILDREN, bounds=(-1, 1)), chunk=CHILDREN)
    generation = generation_of(program)
    besides = generation.launches - Task(one, net, 64).scoring(CHILDREN // cards.count).main.launches
    assert not program.main.waits_for_host
    assert generation.all_turns == ([] if backend_name else [net.depth])
    assert besides <= 40, "\n".join(generation.kernels)
    assert program.collectives == ["all-gather"] * (cards.count > 1)


def test_16384_children_of_a_plain_model_are_never_formed(four):
    def loss(params, tokens):
        def layer(x, w):
            return x + jax.nn.gelu(x @ w["up"] + w["bias"][None]) @ w["down"], None

        x, _ = jax.lax.scan(layer, params["embedding"][tokens], params["layers"])
        return jax.nn.logsumexp(x @ params["embedding"].T, 1).mean()

    def run(key, params, tokens):
        options = {
            "strategy": search.Mirrored(population=16384),
            "mesh": four.mesh,
            "generations": GENERATIONS,
        }
        key = jax.random.wrap_key_data(key)
        return search.minimize(loss, params, key=key, args=(tokens,), throw=False, **options).params

    layers = {
        "up": four.array(30, 576, 3072),
        "bias": four.array(30, 3072),
        "down": four.array(30, 3072, 576),
    }
    params = {"embedding": four.array(49152, 576), "layers": layers}
    size = sum(leaf.size for leaf in jax.tree.leaves(params))  # that of SmolLM2-135M
    program = four.compile(run, four.like(KEY), params, four.array(32, dtype="int32"))
    shapes = [[*map(int, shape.split(","))] for shape in re.findall(r"\bf32\[([\d,]+)\]", program.text)]
    assert max(map(math.prod, shapes)) < 16 * size  # the logits of a chunk
    assert program.scratch < 6 * 4 * size + checks.device_memory() / 8
    (gathered,) = re.findall(r"f32\[([\d,]+)\]\S*\)? all-gather(?:-start)?\(", program.text)
    assert 16383 <= math.prod(map(int, gathered.split(","))) < 17000  # the losses, in equal chunks
    assert program.collectives == ["all-gather"] and not program.main.waits_for_host


def test_a_run_that_can_stop_waits_once_a_generation(one):
    program = Task(one, FFBNet.classic(64, 5), 64).search(search.Mirrored(), target=1.0, chunk=256)
    assert generation_of(program).turns is None and not generation_of(program).waits_for_host


def test_a_large_population_is_probed_small_and_scored_in_chunks(one, monkeypatch):
    """Whole, its activations would be 32 GiB a layer, and an autotuner would allocate them to compile."""
    needs, compile_ = [], jax.stages.Lowered.compile

    def spy(lowered, *options):
        needs.append((compiled := compile_(lowered, *options)).memory_analysis().temp_size_in_bytes)
        return compiled

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    task = Task(one, FFBNet(in_dim=784, out_dim=10, depth=5, width=1024, backend="matmul"), 2048)
    program = task.search(search.Mirrored(population=CHILDREN))
    assert len(needs) > 1 and max(needs[:-1]) <= 2**29
    assert 2**31 <= program.scratch <= checks.device_memory() / 4
    chunks, layers = generation_of(program).all_turns
    assert chunks <= 32 and layers == 5


def test_an_epoch_of_fit_loops_only_over_steps_and_layers(one, backend_name):
    task = Task(one, FFBNet(in_dim=784, out_dim=10, depth=3, width=1024, backend=backend_name), 4096)

    def run(key, params, *data):
        options = {"optimizer": optax.adam(1e-3), "epochs": 2, "batch_size": 256, "throw": False}
        return fit(task.loss, params, data, key=jax.random.wrap_key_data(key), **options).params

    program = one.compile(run, one.like(KEY), task.params, *task.data)
    (epoch,) = program.main.loops
    assert not epoch.waits_for_host  # between epochs it asks whether the loss is still finite
    assert epoch.all_turns[0] == 4096 // 256 and set(epoch.all_turns[1:]) == {task.net.depth}


@pytest.mark.parametrize("trainer", ["fit", "minimize"])
def test_outside_jit_no_step_waits_for_the_host(one, monkeypatch, trainer):
    """The CPU runs the programs that would be queued on a card, and each is also compiled for one."""

    def spy(*arguments):
        arrays, static = tracing._split(arguments)
        if (lengths := arguments[2:]) not in programs:
            programs[lengths] = one.compile(lambda arrays: loop.run(*static.join(arrays)), one.like(arrays))
        return on_the_cpu(*arguments)

    programs, on_the_cpu = {}, loop._compiled_run
    monkeypatch.setattr(devices, "on_cpu", lambda _: False)
    monkeypatch.setattr(loop, "_compiled_run", spy)
    monkeypatch.setattr(driver, "STRETCH_SECONDS", 1e6)
    task, x, key = Task(one, FFBNet.classic(64, 2), 0), jnp.ones((170, 64)), jax.random.key(0)
    if trainer == "fit":
        fit(task.loss, task.net.init(key), (x, x), key=key, epochs=2, batch_size=8)
    else:
        search.minimize(task.loss, task.net.init(key), key=key, args=(x, x), generations=20, target=0.0)
    assert len(programs) == (3 if trainer == "fit" else 2)
    assert not any(program.main.waits_for_host for program in programs.values())
    assert any(loop.QUEUED_STEPS in program.main.all_turns for program in programs.values())
