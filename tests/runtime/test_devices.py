import socket

import numpy as np
import pytest
import runs

import jaxadapt as ja


def assert_same_runs(found, expected, count):
    """Other blocks may round otherwise, but every restart takes the same course."""
    assert found.params.shape == (count, 3)
    assert found.history["loss"].shape[0] == count
    for name in ("status", "steps", "evaluations"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name)[:count])
    np.testing.assert_allclose(found.params, expected.params[:count], atol=1e-5)
    assert found.best_index == np.argmin(expected.loss[:count])


def test_any_number_of_restarts_on_four_devices(tmp_path):
    with runs.child(runs.on_four_devices, tmp_path / "out", JAX_NUM_CPU_DEVICES="4") as child:
        expected = runs.minimize(restarts=101)
        assert child.wait(120) == 0
    results, resumed, devices = ja.load(tmp_path / "out")
    assert devices == [1, 4, 4]
    for count in (1, 6, 101):
        assert_same_runs(results[count], expected, count)
    runs.assert_identical(resumed, results[101])


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="JAX has no CPU collectives on Windows")
def test_two_processes_share_the_runs_and_both_get_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        runs.child(runs.as_one_of_two_hosts, 0, port, tmp_path / "out") as first,
        runs.child(runs.as_one_of_two_hosts, 1, port, tmp_path / "out") as second,
    ):
        assert (first.wait(120), second.wait(120)) == (0, 0)
    (study, result), other = ja.load(tmp_path / "out.0"), ja.load(tmp_path / "out.1")
    runs.assert_identical(study, other[0])
    runs.assert_identical(result, other[1])
    assert_same_runs(result, runs.minimize(restarts=71), 71)
    assert_same_runs(study["fixed (step_size=0.1)"], runs.minimize(), 20)
    (share,) = ja.load(tmp_path / "out.checkpoint.0").runs
    assert len(share.state[0]) == 20  # Of two cells of 20.
