import json
import os
import shutil
import sys

from benchmark import report
from helpers import ROOT, output_of, run_python

RESULTS = ROOT / "docs/benchmark/results.json"


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    result = run_python("-m", "benchmark", "--output", tmp_path, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1 and "needs a GPU" in result.stderr and not any(tmp_path.iterdir())


def test_the_manuals_tables_and_plots_come_from_the_stored_results(tmp_path):
    shutil.copy(RESULTS, tmp_path)
    printed = output_of("-m", "benchmark", "--redraw", "--output", tmp_path, cwd=ROOT)
    manual = (ROOT / "docs/performance.md").read_text()
    results = json.loads(RESULTS.read_text())
    runs = results.pop("runs")
    assert len(runs) == 10 and runs.keys() == results.keys()
    assert all(run["commit"] in manual and run["GPU"] in manual for run in runs.values())
    assert [line for line in printed.splitlines() if line.startswith("|") and line not in manual] == []
    assert {plot.name for plot in tmp_path.glob("*.png")} == {plot.name for plot in RESULTS.parent.glob("*.png")}


def test_a_step_whose_loss_is_not_stocks_is_a_failure():
    results = json.loads(RESULTS.read_text())
    assert not report.failures({"steps": results["steps"]})
    next(row for row in results["steps"] if row["variant"] == "+ fuse")["equals_stock"] = False
    assert "gems_dropout (+ fuse) failed on lora 8x1024: its loss is not stock's" in report.markdown(results)


def test_a_call_of_sdpa_whose_results_are_not_stocks_is_a_failure():
    rows = json.loads(RESULTS.read_text())["sdpa_calls"]
    assert not report.failures({"sdpa_calls": rows})
    rows[1]["equals_stock"] = False
    assert [each["case"] for each in report.failures({"sdpa_calls": rows})] == [rows[1]["case"]]


KEYS_IN_BOTH_ORDERS = """
from benchmark import processes
from gems_dropout.ops.attention import backward_kernels

def keys(order):
    return {name: each.cache_key for name, each in order(vars(backward_kernels).items()) if hasattr(each, "arg_names")}

if __name__ == "__main__":
    with processes.compilers(1) as pool:
        assert pool.submit(keys, reversed).result() == keys(list) != {}
"""


def test_the_pool_and_the_measuring_process_give_a_kernel_one_cache_key(tmp_path):
    (script := tmp_path / "keys.py").write_text(KEYS_IN_BOTH_ORDERS)
    path = os.pathsep.join([str(ROOT), *sys.path])
    output_of(script, env={"TRITON_INTERPRET": None, "PYTHONPATH": path})
