"""A real cluster of two processes on 127.0.0.1, from Python and from the command."""

import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import zarr
from recurrent_reference import Net
from reference import assert_same_bits
from scaffold import ROOT, chain, noise

import rowband as rb
from rowband import _cli
from rowband._cli import cluster

DENOISER = ROOT / "examples/denoiser.onnx"


@pytest.fixture(scope="module")
def client():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # in which the cluster sets OMP_NUM_THREADS
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as local,
        distributed.Client(local, set_as_default=False) as connected,
    ):
        yield connected


def stored(path, values, chunks):
    array = zarr.open_array(path, mode="w", shape=values.shape, dtype=values.dtype, chunks=chunks)
    array[...] = values
    return path


def test_the_model_travels_once_to_each_worker(client, tmp_path):
    log = str(tmp_path / "arrivals")

    def arrive(kind):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return kind()

    class Counted:
        """An activation that notes each process in which it is unpickled."""

        def __call__(self, values):
            return np.sin(values)

        def __reduce__(self):
            return arrive, (type(self),)

    net, x = rb.Pipeline([chain(), rb.Activation(Counted())]), noise(3, 400, 400)
    y = net(da.from_array(x, (3, 50, 50)))
    assert y.npartitions == 64
    assert_same_bits(y.compute(scheduler=client), net(x))
    arrivals = (tmp_path / "arrivals").read_text().split()
    assert max(arrivals.count(str(pid)) for pid in client.run(os.getpid).values()) == 1


def test_a_recurrent_layer_runs_on_the_workers(client):
    layer, x = Net("lstm", 8, 40, layers=2, way="both").build(), noise(20, 37, 8)
    y, state = layer(da.from_array(x, (5, 9, 8)))
    whole, last = layer(x)
    results = dask.compute(y, *state, scheduler=client)
    for result, expected in zip(results, (whole, *last), strict=True):
        assert_same_bits(result, expected)


def test_a_worker_killed_in_a_task_loses_nothing(client, tmp_path):
    folder, caller = str(tmp_path), os.getpid()

    def fatal(values):
        """Kills the first worker to get here once some of the output is written."""
        written = sum(len(files) for _, _, files in os.walk(f"{folder}/out.zarr"))
        if os.getpid() != caller and written > 12:
            try:
                os.mkdir(f"{folder}/killed")
            except FileExistsError:
                return values
            os.kill(os.getpid(), signal.SIGKILL)
        return values

    net, x = rb.Pipeline([chain(), rb.Activation(fatal), chain()]), noise(3, 600, 600)
    y = net(da.from_zarr(str(stored(tmp_path / "in.zarr", x, (3, 75, 75)))))
    out = zarr.open_array(stored(tmp_path / "out.zarr", np.zeros_like(x), y.chunksize))
    before = set(client.run(os.getpid).values())
    da.store(y, out, lock=False, scheduler=client)
    assert_same_bits(out[...], net(x))
    assert (tmp_path / "killed").exists()
    deadline = time.monotonic() + 60
    while len(after := set(client.run(os.getpid).values())) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(before - after) == 1


@pytest.fixture
def job(tmp_path):
    """The command's arguments, and the result of one process."""
    net = rb.load(DENOISER)
    x = noise(600, 530, net.get_inputs()[0].shape[1])
    source = stored(tmp_path / "in.zarr", x, (100, 300, 1))
    arguments = ["run", str(DENOISER), str(source), "-o", str(tmp_path / "out.zarr")]
    return [*arguments, "--channels-last"], net(x[None], channels_last=True)[0]


def test_the_command_uses_a_running_cluster(client, job, tmp_path, capsys):
    arguments, expected = job
    assert _cli.main([*arguments, "--scheduler", client.scheduler.address, "--progress"]) == 0
    assert "100%" in capsys.readouterr().err
    assert_same_bits(zarr.open_array(tmp_path / "out.zarr")[...], expected)
    assert sorted(os.listdir(tmp_path)) == ["in.zarr", "out.zarr"]


@pytest.mark.parametrize("chunks", [(512, 512, 1), (700, 300, 3)])
def test_the_command_shares_large_chunks_among_its_tasks(client, chunks, tmp_path):
    x = (noise(1100, 1060, 3) * 40 + 128).clip(0, 255).astype(np.uint8)
    common = ["run", "-q", str(DENOISER), str(stored(tmp_path / "in.zarr", x, chunks))]
    common += ["--channels-last", "--white", "255", "-o"]
    assert _cli.main([*common, str(tmp_path / "one.zarr")]) == 0
    cluster_options = ["--scheduler", client.scheduler.address]
    assert _cli.main([*common, str(tmp_path / "two.zarr"), *cluster_options]) == 0
    assert_same_bits(*(zarr.open_array(tmp_path / f"{n}.zarr")[...] for n in ("one", "two")))


def test_the_command_starts_its_own_workers(job, tmp_path):
    arguments, expected = job
    command = [sys.executable, "-m", "rowband", *arguments, "--workers", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_bits(zarr.open_array(tmp_path / "out.zarr")[...], expected)


def test_a_failed_task_leaves_the_old_output(client, job, tmp_path, capsys):
    old = stored(tmp_path / "out.zarr", np.arange(5), 5)
    max(path for path in (tmp_path / "in.zarr/c").rglob("*") if path.is_file()).write_bytes(b"torn")
    assert _cli.main([*job[0], "--scheduler", client.scheduler.address]) == 1
    assert capsys.readouterr().err.count("rowband: ") == 1
    assert zarr.open_array(old)[...].tolist() == list(range(5))
    assert sorted(os.listdir(tmp_path)) == ["in.zarr", "out.zarr"]


def test_a_worker_that_cannot_see_the_files_says_so(tmp_path):
    with pytest.raises(OSError, match="cannot see"):
        cluster._write({}, [str(tmp_path / "elsewhere")], np.ones(3))


def test_a_scheduler_that_does_not_answer_is_one_line(job, tmp_path, capsys):
    with socket.socket() as own, dask.config.set({"distributed.comm.timeouts.connect": "300ms"}):
        own.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{own.getsockname()[1]}"
        assert _cli.main([*job[0], "--scheduler", address]) == 1
    assert address in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["in.zarr"]


@pytest.mark.parametrize(
    "options",
    [["--workers", "0"], ["--workers", "99999"], ["--scheduler="], ["--workers=2", "--scheduler="]],
)
def test_misuse_is_refused(options, tmp_path):
    assert (
        _cli.main(["run", str(DENOISER), "in.zarr", "-o", str(tmp_path / "o.zarr"), *options]) == 2
    )
