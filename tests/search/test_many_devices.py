import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ffbjax
from ffbjax import search
from tests.search.problems import GOAL, KEY, START, noisy_spike, spike
from tests.trees import assert_close, assert_identical


def solve(strategy, loss=noisy_spike, **options):
    options = {"key": KEY, "generations": 100, "args": (GOAL,), "noisy": True} | options
    return search.minimize(loss, START, strategy=strategy, **options)


def test_the_same_key_gives_the_same_children_on_1_2_and_8_devices(mesh_of):
    strategy = search.Mirrored(population=22)

    def children(mesh):
        seen = set()

        def loss(x):
            jax.debug.callback(lambda x: seen.add(tuple(x.tolist())), x)
            return x[0]

        search.minimize(loss, START, key=KEY, generations=1, strategy=strategy, mesh=mesh, chunk=2)
        jax.effects_barrier()
        return seen

    asked, _ = strategy.ask(strategy.init(KEY, START, 0.0))
    for mesh in (mesh_of(2), mesh_of(8)):
        assert children(mesh) == {tuple(x) for x in [START.tolist(), *asked.tolist()]}


def test_a_whole_run_on_a_mesh_of_two_axes_matches_one_device(mesh_of, strategy):
    assert_close(solve(strategy, mesh=mesh_of(2, 4), generations=10), solve(strategy, generations=10))


def test_six_children_on_four_devices_in_chunks_under_jit(mesh_of):
    strategy, mesh = search.Mirrored(population=6), mesh_of(4, kind=jax.sharding.AxisType.Auto)
    assert_close(jax.jit(lambda: solve(strategy, mesh=mesh, chunk=1))(), solve(strategy))


def test_a_mesh_that_is_set_as_the_context_works(mesh_of):
    strategy, mesh = search.Mirrored(population=22), mesh_of(2)
    with jax.set_mesh(mesh):
        result = solve(strategy, mesh=mesh, callback=lambda _: None)
    assert_close(result, solve(strategy))


def test_an_ffb_net_is_searched_alike_on_two_devices(mesh_of):
    net, x = ffbjax.FFBNet.classic(4, 2), jnp.eye(4)

    def run(mesh):
        loss = lambda params: spike(net.apply(params, x), x)  # noqa: E731
        return search.minimize(loss, net.init(KEY), key=KEY, generations=20, mesh=mesh)

    np.testing.assert_allclose(run(mesh_of(2)).history, run(None).history, rtol=1e-4)


def test_only_the_losses_cross_the_wire(mesh_of, strategy):
    def run(start):
        return search.minimize(jnp.sum, start, key=KEY, strategy=strategy, mesh=mesh_of(2), throw=False)

    hlo = jax.jit(run).lower(jnp.ones(30)).compile().as_text()
    traffic = re.findall(r"= \w+\[(.*?)]\S* (all-[\w-]+|collective-\w+|reduce-scatter)\(", hlo)
    assert [(np.prod([*map(int, shape.split(","))]), name) for shape, name in traffic] == [
        (strategy.population, "all-gather")
    ]


WORKER = """
import functools, sys
import jax
from jaxlib import _jax
# JAX has no setting for this, and would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
port, rank, folder = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)  # to round as the run alone does
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)

import contextlib
import ffbjax
from ffbjax import search
from tests.search.problems import *

def solve(**options):
    mesh, strategy = jax.make_mesh((4,), ("children",)), search.Mirrored(population=22)
    options |= dict(generations=100, args=(GOAL,), strategy=strategy, noisy=True, mesh=mesh)
    return search.minimize(noisy_spike, START, key=KEY, **options)

def stop(result):
    raise KeyboardInterrupt

seen, path = [], f"{folder}/disk-{rank}.npz"
with contextlib.suppress(KeyboardInterrupt):
    solve(checkpoint=path, callback=stop, every=40)
resumed = solve(checkpoint=path, callback=seen.append, every=10)

def stop_alone(result):
    if rank == "1":
        raise StopIteration

assert solve(callback=stop_alone, every=7).generations == 7
assert solve(seconds=0).generations == 1
ffbjax.save(f"{folder}/result-{rank}.npz", (solve(), resumed, seen[0].generations))
"""


@pytest.mark.slow
def test_two_processes_agree_with_one_and_resume_from_the_leaders_disk(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    commands = [[sys.executable, "-c", WORKER, str(port), str(rank), tmp_path] for rank in range(2)]
    workers = [subprocess.Popen(command, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    alone = solve(search.Mirrored(population=22))
    first, second = (ffbjax.load(tmp_path / f"result-{rank}.npz") for rank in range(2))
    assert_identical(first, second)
    assert_identical(first[1:], (first[0], np.int32(50)))
    assert_close(first[0], alone)
    assert [path.name for path in tmp_path.glob("disk-*")] == ["disk-0.npz"]
