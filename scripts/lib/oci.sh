# shellcheck shell=bash
# Makes OCI archives with tar, gzip and jq, so that no registry or container engine is needed.

# The same files always give the same bytes.
stable_tar() { tar --format=gnu --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }

# store_blob LAYOUT MEDIA_TYPE: stores standard input and prints its descriptor.
store_blob() {
    local blob=$1/incoming sum
    cat >"$blob"
    read -r sum _ < <(sha256sum "$blob")
    jq -nc --arg type "application/vnd.oci.image.$2" --arg sum "$sum" --argjson size "$(stat -c %s "$blob")" \
        '{mediaType: $type, digest: "sha256:\($sum)", size: $size}'
    mv "$blob" "$1/blobs/sha256/$sum"
}

# oci_archive ROOT NAME:TAG ARCHIVE [ENTRYPOINT...]: an image whose one layer is the folder ROOT.
# GZIP_LEVEL trades size for time; with 0 the layer is a plain tar.
oci_archive() (
    local root=$1 name=$2 archive=$3 work layout architecture unpacked_sum layer config manifest
    shift 3
    umask 022
    work=$(mktemp -d "$archive.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    layout=$work/layout
    mkdir -p "$layout/blobs/sha256"
    architecture=$(dpkg --print-architecture)

    stable_tar -C "$root" -cf "$work/layer" .
    read -r unpacked_sum _ < <(sha256sum "$work/layer")
    if [[ ${GZIP_LEVEL:-} == 0 ]]; then
        layer=$(store_blob "$layout" layer.v1.tar <"$work/layer")
    else
        layer=$(gzip -n "-${GZIP_LEVEL:-6}" <"$work/layer" | store_blob "$layout" layer.v1.tar+gzip)
    fi
    config=$(jq -nc --arg architecture "$architecture" --arg sum "$unpacked_sum" '{
        architecture: $architecture, os: "linux",
        config: {Entrypoint: $ARGS.positional, Env: ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]},
        rootfs: {type: "layers", diff_ids: ["sha256:\($sum)"]}
    }' --args "$@" | store_blob "$layout" config.v1+json)
    manifest=$(jq -nc --argjson config "$config" --argjson layer "$layer" '{
        schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json",
        config: $config, layers: [$layer]
    }' | store_blob "$layout" manifest.v1+json)
    # containerd reads the first annotation; skopeo, buildah and podman read the second.
    jq -nc --argjson manifest "$manifest" --arg name "$name" '{
        schemaVersion: 2,
        manifests: [$manifest + {annotations: {
            "io.containerd.image.name": $name, "org.opencontainers.image.ref.name": $name
        }}]
    }' >"$layout/index.json"
    echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"

    stable_tar -C "$layout" -cf "$work/archive" oci-layout index.json blobs
    mv "$work/archive" "$archive"
)
