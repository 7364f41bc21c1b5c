# The released wheels of vLLM and SGLang. Nothing is installed: a test reads their request models out of the archives.
export NEXTSTATE_SERVER_WHEELS="${XDG_CACHE_HOME:-$HOME/.cache}/nextstate-server-wheels"
.venv/bin/pip download --quiet --no-deps --only-binary :all: --python-version 3.11 --dest "$NEXTSTATE_SERVER_WHEELS" \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 vllm==0.36.0 sglang==1.0.1
