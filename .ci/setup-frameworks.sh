# OpenEnv and verifiers, each in an environment of its own: both need another MCP SDK than the server does.
# Neither needs torch. The tests find them by their commands, `openenv` and `vf-eval`.
for framework in openenv==0.10.0 verifiers==0.4.0; do
    framework_prefix="${XDG_CACHE_HOME:-$HOME/.cache}/nextstate-${framework/==/-}"
    if [ ! -e "$framework_prefix/.installed" ]; then
        python3 -m venv "$framework_prefix"
        "$framework_prefix/bin/pip" install --quiet uv==0.14.0 # it installs in seconds, and verifiers runs its agents with it
        "$framework_prefix/bin/uv" pip install --quiet --system-certs --python "$framework_prefix" "$framework"
        touch "$framework_prefix/.installed"
    fi
    export PATH="$PATH:$framework_prefix/bin"
done
