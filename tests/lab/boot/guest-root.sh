#!/usr/bin/env bash
# guest-root.sh FOLDER [IMAGE...]: adds the images and FOLDER/files to FOLDER/initrd.
set -euo pipefail
folder=$1
shift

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
(cd "$folder/root" && find . | busybox cpio -o -H newc) >>"$folder/initrd"
rm -r "$folder/root"
