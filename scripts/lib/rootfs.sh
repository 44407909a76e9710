# shellcheck shell=bash
# Assembles root file systems from this machine's programs. deploy/Containerfile uses it too.

# The Debian packages that tombolo_rootfs copies from.
# shellcheck disable=SC2034
IMAGE_PACKAGES=(ca-certificates iptables netbase nftables wireguard-tools)

# add_libraries ROOT FILE...: copies the shared libraries that the files need.
add_libraries() {
    local root=$1 library
    shift
    # ldd fails on a static program, which needs nothing.
    { ldd "$@" 2>/dev/null || true; } | sed -nE 's|^\s(.* => )?(/\S+) \(0x.*|\2|p' | sort -u |
        while read -r library; do install -D "$library" "$root$library"; done
}

# add_program ROOT FILE PATH: copies a program to PATH in ROOT, with its libraries.
add_program() {
    install -D "$2" "$1$3"
    add_libraries "$1" "$2"
}

# add_notices ROOT: the licences of Tombolo, of its crates, and of the packages that ROOT has files from.
add_notices() {
    local root=$1 libraries package
    install -Dm 644 LICENSE "$root/usr/share/doc/tombolo/LICENSE"
    scripts/notices >"$root/usr/share/doc/tombolo/THIRD-PARTY-NOTICES"
    cp -r /usr/share/common-licenses "$root/usr/share"
    mapfile -t libraries < <(find "$root" -name 'lib*.so.*' -printf '*-linux-gnu/%f\n')
    for package in "${IMAGE_PACKAGES[@]}" $(dpkg-query -S "${libraries[@]}" | cut -d: -f1 | sort -u); do
        install -Dm 644 "/usr/share/doc/$package/copyright" "$root/usr/share/doc/$package/copyright"
    done
}

# tombolo_rootfs ROOT BINARY: all that the Tombolo image holds.
tombolo_rootfs() (
    local root=$1 binary=$2 backend extensions extension
    umask 022
    mkdir -p "$root"/{etc,run,tmp,var}
    chmod 1777 "$root/tmp"
    ln -s ../run "$root/var/run"

    add_program "$root" "$binary" /usr/bin/tombolo
    add_program "$root" /usr/bin/wg /usr/bin/wg
    add_program "$root" /usr/sbin/nft /usr/sbin/nft
    for backend in nft legacy; do
        add_program "$root" "/usr/sbin/xtables-$backend-multi" "/usr/sbin/xtables-$backend-multi"
        ln -s "xtables-$backend-multi" "$root/usr/sbin/iptables-$backend"
        ln -s "xtables-$backend-multi" "$root/usr/sbin/ip6tables-$backend"
    done

    # All extensions, because iptables must parse the rules that others put in a chain to search it.
    extensions=$(dirname /usr/lib/*/xtables/libxt_standard.so)
    mkdir -p "$root$extensions"
    for extension in "$extensions"/lib{xt,ipt,ip6t}_*.so; do cp -P "$extension" "$root$extensions/"; done
    add_libraries "$root" "$root$extensions"/*.so

    add_notices "$root"

    # nft and iptables look up the names of protocols here.
    install -m 644 /etc/protocols "$root/etc/protocols"
    # The package's own authorities: the machine's bundle may hold private ones as well.
    mkdir -p "$root/etc/ssl/certs"
    LC_ALL=C
    awk 1 /usr/share/ca-certificates/mozilla/*.crt >"$root/etc/ssl/certs/ca-certificates.crt"
)
