# shellcheck shell=bash
# Messages and paths that all scripts share.

say() { echo "${0##*/}: $*" >&2; }

die() {
    say "$@"
    exit 1
}

# Prints the comment at the top of the running script. Scripts work from the repository's root.
usage() { exec sed -n '2,/^set /s/^# \?//p' "scripts/${0##*/}"; }

need_cargo() { command -v cargo >/dev/null || die "cargo is not on the PATH: install Rust 1.95 or later"; }

# Where the lab keeps its programs and its state. tests/lab/src/tools.rs must agree.
lab_home() { realpath -m "${TOMBOLO_LAB_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/tombolo}"; }

# missing_packages PACKAGE...: prints those that dpkg has not installed.
missing_packages() {
    local installed package
    installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p')
    for package; do
        [[ $'\n'$installed$'\n' == *$'\n'"$package"$'\n'* ]] || echo "$package"
    done
}
