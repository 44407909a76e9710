#!/usr/bin/env bash
# guest-root.sh FOLDER BASE_ARCHIVE [IMAGE...]: makes FOLDER/initrd of the base, the images and FOLDER/files.
set -euo pipefail
folder=$1 base=$2
shift 2

blob() { tar -xOf "$1" "blobs/${2/://}"; }

mkdir "$folder/root"
for image; do
    manifest=$(tar -xOf "$image" index.json | jq -r '.manifests[0].digest')
    for layer in $(blob "$image" "$manifest" | jq -r '.layers[].digest'); do
        blob "$image" "$layer" | gzip -dcf | tar -xC "$folder/root"
    done
done
cp -a "$folder/files/." "$folder/root"
# The kernel unpacks one archive after the other.
{ cat "$base" && cd "$folder/root" && find . | busybox cpio -o -H newc; } >"$folder/initrd"
rm -r "$folder/root"
