#!/usr/bin/env bash
# Gathers into .gpu-wheels/ what launch/gpu_check.sh needs on a machine that has torch and transformers but no network.
# Usage, where there is a network: launch/gpu_wheels.sh [PYTHON_VERSION]
# PYTHON_VERSION is that of the GPU machine, 3.12 by default. $MACHINE is its processor, x86_64 by default.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:-3.12}
if (($# > 1)) || [[ ! $version =~ ^3\.[0-9]+$ ]]; then
    echo "Usage: launch/gpu_wheels.sh [PYTHON_VERSION], such as 3.12" >&2
    exit 2
fi
folder=.gpu-wheels
limit_mib=60

# Never torch, transformers, numpy or their compiled dependencies: the check is of the machine's own.
packages=(
    # dstrainer's. Of tensorboard's own, only those that writing a log needs.
    bitsandbytes filelock fsspec hjson psutil xxhash
    jsonargparse docstring_parser typeshed_client
    tensorboard absl-py protobuf
    # DeepSpeed's.
    einops msgpack ninja py-cpuinfo
    pydantic pydantic_core annotated-types typing-inspection typing_extensions
    # The tests'.
    pytest iniconfig pluggy peft accelerate
    # To install them and build the kernel. torch refuses a later setuptools.
    pip 'setuptools<82'
)

# pip takes each of these literally, and infers no older one from a newer.
platforms=(--platform "manylinux2014_${MACHINE:-x86_64}")
for glibc in {17..28}; do
    platforms+=(--platform "manylinux_2_${glibc}_${MACHINE:-x86_64}")
done

gathered=$(mktemp -d)
trap 'rm -rf "$gathered"' EXIT
pip=("${PYTHON:-python3}" -m pip --quiet --disable-pip-version-check)
"${pip[@]}" download --no-deps --constraint constraints.txt --dest "$gathered" --only-binary :all: \
    --implementation cp --python-version "$version" "${platforms[@]}" "${packages[@]}"
# DeepSpeed is published as source. Without its ops, which it compiles on first use, the wheel is pure Python.
DS_BUILD_OPS=0 DS_ACCELERATOR=cpu "${pip[@]}" wheel --no-deps --use-pep517 --wheel-dir "$gathered" \
    "$(grep '^deepspeed==' constraints.txt)"
if ! compgen -G "$gathered/deepspeed-*-none-any.whl" >/dev/null; then
    echo "DeepSpeed's wheel has compiled ops. Unset the DS_BUILD_* variables and run 'pip cache remove deepspeed'." >&2
    exit 1
fi

bytes=$(cat "$gathered"/*.whl | wc -c)
size=$(awk -v bytes="$bytes" 'BEGIN { printf "%.1f", bytes / 2^20 }')
if ((bytes > limit_mib * 2 ** 20)); then
    echo "The wheels come to $size MiB, more than $limit_mib MiB. In KiB:" >&2
    (cd "$gathered" && du -k -- *.whl | sort -rn) >&2
    exit 1
fi
rm -rf "$folder"
mkdir "$folder"
mv "$gathered"/*.whl "$folder"
echo "$folder/ holds $size MiB of wheels for Python $version. Take it to the GPU machine with the checkout."
