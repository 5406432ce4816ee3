import json
import logging
import math

import jax
import numpy as np
import pytest
from scipy import stats

import jaxadapt as ja
from jaxadapt import bench
from jaxadapt.bench import command, device, reports, workloads
from jaxadapt.bench.measure import Measurement, measure
from jaxadapt.bench.workloads import Workload
from jaxadapt.engines import choice

TINY = Workload("weight_search", (2, 3, 1), 8, 8, 20, 50)
CEILINGS = device.Ceilings(1e11, 1e10)
SETUP = {
    "device": "a test",
    "versions": {"jax": "1"},
    "precision": {"dtype": "float32", "matmul": "highest"},
}


def made_up(seconds=(1.0, 1.0), loss=0.5):
    return Measurement(TINY, "lanes", 64, list(seconds), 1.0, 1e3, 2**20, 0.1, 0.2, 1.0, loss)


def report(path, change=lambda content: None, **measured):
    reports.write(path, SETUP, [made_up(**measured)])
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return str(path)


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as exit:
        bench.main(argv)
    assert exit.value.code == 2
    return capsys.readouterr().err


def test_a_run_reports_what_fit_did(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "QUICK", (TINY,))
    out = str(tmp_path / "report.json")
    assert bench.main(["--quick", "--out", out]) == 0
    assert "| weight_search 2-3-1 x20 | lanes |" in capsys.readouterr().out

    content = json.loads((tmp_path / "report.json").read_text())
    (entry,) = content["measurements"]
    key, net, method = jax.random.key(0), ja.mlp(TINY.sizes), ja.weight_search()
    run = ja.fit(key, net, *TINY.data(), steps=50, method=method, restarts=20)
    assert entry["loss"] == np.median(run.loss) < entry["first_loss"]
    assert len(entry["seconds"]) == 5
    rate = 20 * 50 / np.median(entry["seconds"])
    assert entry["steps_per_second"] == pytest.approx(rate)
    flops = content["ceilings"]["flops_per_second"]
    assert entry["arithmetic_share"] == pytest.approx(rate * 2 * 8 * (6 + 3) / flops)
    assert 20 * 13 * 4 < entry["memory_bytes"] < 2**20
    assert content["versions"]["jax"] == jax.__version__
    assert content["precision"] == SETUP["precision"]

    assert bench.main(["--compare", out, out]) == 0
    assert "| lanes, lanes | 1x |" in capsys.readouterr().out


def test_a_named_engine_is_recorded_and_logging_is_left_alone(caplog):
    logger = logging.getLogger("jaxadapt")
    level = logger.level
    assert measure(TINY, CEILINGS, 2, "vmap").engine == "vmap"
    assert (logger.level, logger.filters, caplog.records) == (level, [], [])


@pytest.mark.parametrize("loss", [1.0, math.nan])
def test_a_loss_that_does_not_fall_fails_the_run(loss, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(device, "measure_ceilings", lambda: CEILINGS)
    monkeypatch.setattr(command, "measure", lambda *_: made_up(loss=loss))
    assert bench.main(["--out", str(tmp_path / "a")]) == 1
    assert "did not fall" in capsys.readouterr().err
    assert "NaN" not in (tmp_path / "a").read_text()
    np.testing.assert_equal(reports.read(tmp_path / "a").workloads[TINY].loss, loss)


def test_the_workloads_are_those_of_their_version():
    """If this fails, old reports no longer compare: raise VERSION, and update these sums."""
    sums = np.sum([(sum(one.sizes), *one[2:]) for one in workloads.FULL], 0).tolist()
    assert (workloads.VERSION, sums) == (1, [5205, 24944, 2160, 33975, 104310])
    x, y = TINY.data()
    assert (x[0, 0], y.sum()) == pytest.approx((1.7640524, -4.5327439))


@pytest.mark.parametrize("method", workloads.METHODS)
def test_each_method_is_swept_over_restarts_and_size(method):
    swept = [one for one in workloads.FULL if one.method == method]
    assert len({one.name for one in swept}) == len(swept) > len({one.sizes for one in swept}) > 1
    assert set(swept) & set(workloads.QUICK)


def test_arithmetic_is_counted_as_the_compiler_counts_it():
    workload = Workload("backprop", (300, 200, 100), 64, 64, 1, 1)
    net, (x, y) = ja.mlp(workload.sizes), workload.data()
    gradient = jax.jit(jax.grad(lambda params: ((net.apply(params, x) - y) ** 2).sum()))
    cost = gradient.lower(jax.eval_shape(net.init, jax.random.key(0))).cost_analysis()
    assert workload.step_flops == pytest.approx(cost["flops"], rel=0.02)


def test_the_interval_is_welchs():
    before, after = [2.0, 2.2, 1.9, 2.6], [1.0, 1.05, 0.98]
    truth = stats.ttest_ind(np.log(before), np.log(after), equal_var=False).confidence_interval()
    expected = stats.gmean(before) / stats.gmean(after), *np.exp(truth)
    assert reports.speed_up(before, after) == pytest.approx(expected)


def test_a_comparison_favours_the_quicker_report(tmp_path, capsys):
    slow, quick = report(tmp_path / "a", seconds=[3, 3]), report(tmp_path / "b", seconds=[1, 1])
    assert bench.main(["--compare", slow, quick]) == 0
    assert "| 3x | 3 to 3 |" in capsys.readouterr().out


def entry(content):
    return content["measurements"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda c: c.update(version=0), "versions 1 and 0"),
        (lambda c: c["precision"].update(dtype="float64"), "float32 and float64"),
        (lambda c: entry(c)["workload"].update(steps=51), "differ in their workloads"),
        (lambda c: c.update(format="other"), "other JSON"),
        (lambda c: c.update(measurements=[]), "no measurements"),
        (lambda c: c.update(measurements=[3]), "not a benchmark report"),
        (lambda c: c.pop("device"), "lacks 'device'"),
        (lambda c: entry(c).update(seconds=[1.0]), "two or more"),
        (lambda c: entry(c).update(seconds=[1.0, 0.0]), "positive"),
        (lambda c: entry(c).update(seconds=[1.0, math.nan]), "positive"),
        (lambda c: entry(c).update(seconds="12"), "not a benchmark report"),
        (lambda c: entry(c)["workload"].update(steps=[]), "not a benchmark report"),
    ],
)
def test_unlike_or_damaged_reports_are_refused(change, words, tmp_path, capsys):
    files = report(tmp_path / "a"), report(tmp_path / "b", change)
    assert words in refusal(capsys, "--compare", *files)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 10**5], ids=len)
def test_other_files_are_refused_by_name(content, tmp_path, capsys):
    (tmp_path / "b").write_bytes(content)
    message = refusal(capsys, "--compare", report(tmp_path / "a"), str(tmp_path / "b"))
    assert f"{tmp_path / 'b'} is not a benchmark report" in message


def test_bad_options_are_refused_before_any_work(tmp_path, capsys):
    missing = str(tmp_path / "nowhere" / "a")
    assert "cannot read" in refusal(capsys, "--compare", missing, missing)
    assert "no other option" in refusal(capsys, "--compare", missing, missing, "--quick")
    assert "--out must name a file" in refusal(capsys, "--out", missing)
    assert "--out must name a file" in refusal(capsys, "--out", str(tmp_path))


def test_a_workload_that_the_engine_cannot_run_is_reported_and_the_rest_go_on(monkeypatch, capsys):
    monkeypatch.setattr(workloads, "QUICK", (TINY, TINY._replace(method="backprop")))
    monkeypatch.setattr(device, "measure_ceilings", lambda: CEILINGS)
    monkeypatch.setattr(choice, "_HOPPER", math.inf)
    assert bench.main(["--quick", "--engine", "fused"]) == 0
    printed = capsys.readouterr().out
    assert "| weight_search 2-3-1 x20 | not run: " in printed
    assert "| backprop 2-3-1 x20 | vmap |" in printed
