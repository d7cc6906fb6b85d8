# Sourced by the other scripts. `use_environment EXTRA MODULE...` leaves a `python` that can import the modules.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

has_gpu() { python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; }

has_modules() {
    "$1" -c '
import importlib.metadata, importlib.util, sys
release = lambda name: tuple(map(int, importlib.metadata.version(name).split(".")[:2]))
sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])) or release("torch") < (2, 11))
' torch numpy $([ "$(uname)" != Linux ] || echo triton) "${@:2}" 2>/dev/null
}

use_environment() {
    export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
    if has_modules python3 "${@:2}"; then
        python() { python3 "$@"; }
        return
    fi
    if ! has_modules .venv/bin/python "${@:2}"; then
        echo "Setting up .venv, which takes a few minutes the first time."
        python3 -m venv .venv
        # The release that the suite is developed on. With a GPU, pip chooses.
        nvidia-smi >/dev/null 2>&1 || .venv/bin/pip install --quiet torch==2.13.0
        .venv/bin/pip install --quiet --editable ".[$1]"
    fi
    source .venv/bin/activate
}

# torchvision pins a PyTorch of its own, so it and timm go beside the environment. See tests/support/fusing.py.
provide_vision_models() {
    local directory
    directory=$(python -c 'import sys; print(sys.prefix)')/vision
    has_modules python timm torchvision || [ -d "$directory/timm" ] ||
        python -m pip install --quiet --no-deps --target "$directory" timm torchvision
}

run_tests() { python -m pytest -q -n auto --maxprocesses 16 --dist worksteal "$@"; }

# Builds the native replayer, and meanwhile compiles both of its halves with warnings as errors.
build_strictly() {
    python scripts/compile_strictly.py &
    python -m gems_dropout build
    wait $!
}
