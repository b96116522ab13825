"""Studies under signals, concurrent processes, multiple devices and a Dask cluster."""

import contextlib
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time

import cloudpickle
import numpy as np
import pytest
lazy import distributed

import markovbounds_jax as mb
from markovbounds_jax.cli.main import main

# Saves after every block, and sends itself `signal_number` at the call to fsync with index `fsync_index`.
DRIVER = """
import gc, itertools, os, signal, sys
gc.disable()
from markovbounds_jax.cli.main import main
from markovbounds_jax.engine import layouts
from markovbounds_jax.studies.execution import scheduler
from markovbounds_jax.studies.execution.work_items import SimulationWork

scheduler._MIN_BATCH_WORK_STEPS = 1
for name in ("MIN_WORK_SECONDS", "WORK_SECONDS_PER_SLOT", "WORK_SECONDS_PER_SCENARIO", "MAX_SAVE_SECONDS"):
    setattr(scheduler, name, 0)
layouts._CPU_SWEEP_BLOCK_BYTES = 2**18  # enough blocks to outlast three interruptions
signal.signal(signal.SIGINT, signal.default_int_handler)
study, out, signal_number, fsync_index = sys.argv[1:]
calls, devices, evaluate = itertools.count(), set(), SimulationWork.evaluate
os.fsync = lambda descriptor: next(calls) == int(fsync_index) and os.kill(os.getpid(), int(signal_number))
SimulationWork.evaluate = lambda work, device: devices.add(device) or evaluate(work, device)
status = main(["run", study, "--out", out, "--json"])
print(len(devices))
sys.exit(status)
"""


@pytest.fixture(scope="module")
def cache_environment(tmp_path_factory):
    """An environment in which processes reuse each other's compiled programs."""
    directory = str(tmp_path_factory.mktemp("programs"))
    return os.environ | {"JAX_COMPILATION_CACHE_DIR": directory, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def start_study_process(environment, study, out, signal_number=0, fsync_index=-1):
    command = [sys.executable, "-c", DRIVER, study, out, str(int(signal_number)), str(fsync_index)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.slow
@pytest.mark.many_blocks
def test_killed_runs_resume(cache_environment, study_file, tmp_path, reference_results, assert_same_tables):
    # An even index interrupts before a new file is renamed; an odd index, before the superseded file is removed.
    for signal_number, fsync_index, status in (
        (signal.SIGKILL, 6, -9),
        (signal.SIGKILL, 7, -9),
        (signal.SIGINT, 4, 130),
    ):
        with start_study_process(cache_environment, study_file, tmp_path, signal_number, fsync_index) as process:
            assert process.wait() == status
    results = mb.run_study(study_file, tmp_path)
    assert 0 < results.activity.reused < 1_500_000 and not results.activity.damaged
    assert_same_tables(results, reference_results)
    assert not list(tmp_path.glob("checkpoints/*.parquet"))


@pytest.mark.slow
@pytest.mark.many_blocks
def test_concurrent_runs_with_different_device_counts_share_a_directory(
    study_file, tmp_path, reference_results, assert_same_tables, small_work_items
):
    output_lines = []
    two_devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}

    def run_second_process(count):
        if count and not output_lines:  # this run is then inside its first scenario, with blocks in flight
            with start_study_process(os.environ | two_devices, study_file, tmp_path) as process:
                output_lines.extend(process.stdout)
            assert process.returncode == 0
            assert_same_tables(mb.load_study(tmp_path), reference_results)

    assert_same_tables(mb.run_study(study_file, tmp_path, progress=run_second_process), reference_results)
    assert json.loads(output_lines[0])["simulated"] > 0 and int(output_lines[1]) == 2


@pytest.fixture(scope="module")
def dask_cluster(cache_environment, tmp_path_factory):
    """The address of a scheduler, its process and those of two workers, on the loopback interface only."""
    directory = tmp_path_factory.mktemp("dask")
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def launch_dask(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *loopback_flags]
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, env=cache_environment))
            stack.callback(process.kill)
            return process

        scheduler = launch_dask("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        scheduler_file = directory / "scheduler.json"
        while not (scheduler_file.exists() and scheduler_file.read_text().rstrip().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(scheduler_file.read_text())["address"]
        workers = [launch_dask("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=300)
        yield address, scheduler, workers


@pytest.mark.slow
@pytest.mark.many_blocks
def test_a_run_tolerates_worker_loss_and_saves_progress_on_scheduler_loss(
    dask_cluster,
    study_file,
    build_study,
    tmp_path,
    reference_results,
    assert_same_tables,
    small_work_items,
    monkeypatch,
):
    address, scheduler, workers = dask_cluster
    progress_counts = []
    monkeypatch.setattr("markovbounds_jax.studies.execution.run.LocalWorkers", None)

    def kill_on_third_update(process):
        progress_counts.clear()
        return lambda count: progress_counts.append(count) or (len(progress_counts) == 3 and process.kill())

    assert_same_tables(
        mb.run_study(study_file, tmp_path, scheduler=address, progress=kill_on_third_update(workers[0])),
        reference_results,
    )
    assert workers[0].wait() != 0

    with pytest.raises(ConnectionError, match="run again to resume"):
        mb.run_study(build_study(seed=4), tmp_path, scheduler=address, progress=kill_on_third_update(scheduler))
    assert mb.load_study(tmp_path).failures.empty
    assert mb.estimate_study(build_study(seed=4), tmp_path).remaining < 1_500_000


def test_an_unusable_address_is_bad_input(study_file, tmp_path):
    assert main(["run", str(study_file), "--out", str(tmp_path / "out"), "--scheduler", "tpc://127.0.0.1:1"]) == 2
    assert not (tmp_path / "out").exists()


def test_unpickling_keeps_constants_and_rejects_changed_operations(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text("SLOPE = 0.5\nPOWER = 1\ndef drift(t, x):\n    return SLOPE * x**POWER\n")
    monkeypatch.syspath_prepend(tmp_path)
    users_model = importlib.import_module("users_model")

    chain = mb.Autoregression(users_model.drift, 0.9, mb.Gaussian()).bind(5)
    payload = cloudpickle.dumps(chain)
    assert pickle.loads(payload).f == chain.f
    users_model.SLOPE = 0.6
    assert pickle.loads(payload).f(np.int32(1), np.float32(2)) == 1
    users_model.POWER = 3
    with pytest.raises(mb.InputError, match="different trace on a worker"):
        pickle.loads(payload)
