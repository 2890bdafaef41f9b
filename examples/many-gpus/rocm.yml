# A GitHub Actions workflow for self-hosted runners, each with an AMD GPU and ROCm 6 or 7.
# It spreads a run over a matrix and joins the reports. Copy it to .github/workflows/.
name: kernels-rocm

# Not on pull requests: a fork's code would run on your machines.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  shard:
    runs-on: [self-hosted, rocm]
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          source tools/packages.sh && install_build_packages
          cmake --preset default -DRADIANCE_HIP=ON -DCMAKE_HIP_ARCHITECTURES=gfx1201
          cmake --build build --target radiance-diff
      # --backend makes a missing GPU an error, where the default would fall back on the emulator.
      - name: Run one shard
        run: >-
          build/bin/radiance-diff run --backend hip --cases 1000
          --shard ${{ matrix.shard }}/${{ strategy.job-total }} --json shard-${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}.json

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          merge-multiple: true
      - run: tools/run.sh merge shard-*.json --html report.html --junit report.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report.*
