"""One of two hosts with two CPU devices each. Usage: multi_host_run.py PORT HOST_INDEX DIRECTORY MODE"""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import bayesjax as bj
from tests.batch.problems import GridSum, build_model


def compute_results(mode, devices=None, checkpoint=None):
    """With `mode` "auto", run the built-in methods, in a batch and on a single model."""
    key, y, model = jax.random.key(0), np.random.default_rng(0).normal(size=(70, 12)), build_model()
    plan = None if mode == "auto" else bj.Plan([GridSum()])
    batch = bj.evidence_batch(key, model, {"y": y}, checkpoint, plan=plan, chunk_size=40)
    single = [bj.evidence(key, model, devices=devices).log_z] if mode == "auto" else []
    return [*batch.log_z, *batch.stderr, *single]


def assert_hosts_match_one_device(mode, directory):
    """Run both hosts on the loopback interface. Return the number of collectives that each traced."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command, root = [sys.executable, "-m", __name__, str(port)], Path(__file__).parents[2]
    hosts = [
        subprocess.Popen([*command, str(index), str(directory), mode], stdout=subprocess.PIPE, cwd=root)
        for index in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    expected = compute_results(mode)
    for output in outputs:
        values, axis_sizes = json.loads(output.splitlines()[-1])
        np.testing.assert_allclose(values, expected, rtol=1e-9, equal_nan=False)
        assert set(axis_sizes) == {4}
    assert len(list(directory.iterdir())) == 2
    return len(axis_sizes)


def run_host(port, host_index, directory, mode):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, int(host_index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    axis_sizes, all_gather = [], jax.lax.all_gather

    def record_all_gather(array, axis, **options):
        axis_sizes.append(jax.lax.axis_size(axis))
        return all_gather(array, axis, **options)

    jax.lax.all_gather = record_all_gather
    print(json.dumps([compute_results(mode, jax.devices(), directory), axis_sizes]))


if __name__ == "__main__":
    run_host(*sys.argv[1:])
