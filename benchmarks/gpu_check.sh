#!/bin/sh
# Builds fastdp for this machine's GPU, tests it and times it, offline and in under 8 minutes.
# Usage: benchmarks/gpu_check.sh [--out FOLDER] [--rehearse] [STAGE ...]. See docs/gpu.md.
cd "$(dirname "$0")/.." && exec "${PYTHON:-python3}" -u benchmarks/gpu_check.py "$@"
