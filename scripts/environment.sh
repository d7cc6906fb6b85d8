# Sourced by the other scripts. `use_environment EXTRA MODULE...` leaves a `python` that can import the modules.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

has_gpu() { python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; }

has_modules() {
    "$1" -c '
import importlib.metadata, importlib.util, sys
release = lambda name: tuple(map(int, importlib.metadata.version(name).split(".")[:2]))
sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])) or release("torch") < (2, 11))
' torch "${@:2}" 2>/dev/null
}

# `install_beside_pytorch ENVIRONMENT EXTRA`. Naming the installed release stops any package from swapping it.
install_beside_pytorch() {
    local release
    release=$("$1/bin/python" -c 'import importlib.metadata; print(importlib.metadata.version("torch"))')
    "$1/bin/pip" install --quiet --editable ".[$2]" "torch==$release"
}

use_environment() {
    local modules=(numpy $([ "$(uname)" != Linux ] || echo triton) "${@:2}")
    export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
    if has_modules python3 "${modules[@]}"; then
        python() { python3 "$@"; }
        return
    fi
    if ! has_modules .venv/bin/python "${modules[@]}"; then
        echo "Setting up .venv, which takes a few minutes the first time."
        [ -x .venv/bin/pip ] || python3 -m venv .venv
        # Without a GPU, the release that the suite is developed on.
        has_modules .venv/bin/python ||
            .venv/bin/pip install --quiet "$(nvidia-smi >/dev/null 2>&1 && echo 'torch>=2.11' || echo torch==2.13.0)"
        install_beside_pytorch .venv "$1"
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
