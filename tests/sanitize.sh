#!/bin/sh
# Runs the kernels' tests on a build with AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and g++.
set -eu
cd "$(dirname "$0")/.."
lib=$(python -c 'from rotdet.geometry.native import load_cpu_kernels; print(load_cpu_kernels().path.parent)')
mv "$lib" "$lib.original"
trap 'rm -rf "$lib"; mv "$lib.original" "$lib"' EXIT
mkdir "$lib"
g++ -std=c++17 -O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fopenmp-simd -pthread \
    -shared -fPIC rotdet/csrc/cpu_*.cpp -o "$lib/librotdet_cpu.so"
ln -s librotdet_cpu.so "$lib/librotdet_avx2.so"
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
pytest --capture=sys -k 'not compiles and not opcheck and not fused_layers and not clang' tests/geometry tests/ops tests/nn/test_fused.py
