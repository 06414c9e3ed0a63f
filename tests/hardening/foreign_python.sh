#!/usr/bin/env bash
# Unpack Debian's Python for another architecture, with its headers and the tests' packages.
# Nothing is installed on this machine, and no root is needed.
# Usage: foreign_python.sh aarch64|x86_64 FOLDER
set -euo pipefail
architecture=$1
root=$(realpath -m "$2.partial")
rm -rf "$root"
mkdir -p "$root"/apt/{lists,archives}/partial
debian=$([ "$architecture" = aarch64 ] && echo arm64 || echo amd64)

apt=(
    apt-get -qq -o "APT::Architecture=$debian" -o "APT::Architectures=$debian"
    -o "Dir::State=$root/apt" -o "Dir::State::status=$root/apt/status" -o "Dir::Cache=$root/apt"
    -o "APT::Sandbox::User=$(id -un)"
)
touch "$root/apt/status"
# A third-party source that fails is no obstacle; a missing package stops the next command.
"${apt[@]}" update || true
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"
# Absolute links, such as the loader's, would lead out of the folder.
find "$root" -type l -lname '/*' -printf '%l\0%p\0' |
    xargs -0 -r -n 2 sh -c 'ln -sfnr "$0$1" "$2"' "$root"
for folder in lib lib64; do
    [ -e "$root/$folder" ] || ln -s "usr/$folder" "$root/$folder"
done

version=$(readlink "$root/usr/bin/python3")
"${PYTHON:-python3}" -m pip install --quiet --no-warn-conflicts --target "$root/usr/lib/python3/dist-packages" \
    --python-version "${version#python}" --only-binary :all: \
    --platform "manylinux2014_$architecture" --platform "manylinux_2_28_$architecture" \
    numpy scipy onnx pytest hypothesis
"${PYTHON:-python3}" -m compileall -qq "$root/usr/lib/$version" || true # only saves time
mv "$root" "$2"
