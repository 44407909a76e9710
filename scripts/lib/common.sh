# shellcheck shell=bash
# Messages and paths that all scripts share.

say() { echo "${0##*/}: $*" >&2; }

die() {
    say "$@"
    exit 1
}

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
