"""The README's scripts, up to where they would run Python, with a pip that only notes what it is asked for."""

import importlib.metadata
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT

# It has this environment's PyTorch, and lacks one other module.
PYTHON = f"""#!/bin/sh
case "$*" in *tqdm*) exit 1;; esac
exec "{sys.executable}" "$@"
"""


@pytest.mark.parametrize(("script", "extra"), [("demo", "interpreter"), ("test", "dev")])
def test_a_script_installs_what_it_uses_and_keeps_a_pytorch_that_will_do(tmp_path, script, extra):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    texts = {"python": PYTHON, "python3": PYTHON, "pip": '#!/bin/sh\necho "pip $*"', "activate": "exit 0"}
    for name, text in texts.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    command = ["bash", "-c", f"PATH=.venv/bin:$PATH scripts/{script}"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    installs = [line for line in output.splitlines() if line.startswith("pip")]
    assert installs == [f"pip install --quiet --editable .[{extra}] torch=={importlib.metadata.version('torch')}"]
