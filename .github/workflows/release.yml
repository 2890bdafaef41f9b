# Builds the wheels of a tag, tries each, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    # A wheel runs where glibc is no older than where it was built, and vLLM's ROCm image is Ubuntu 22.04.
    runs-on: ${{ matrix.system }}
    strategy:
      matrix:
        system: [ubuntu-22.04, ubuntu-22.04-arm]
        # The last one's wheel serves every later Python.
        python: ["3.10", "3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: tools/wheel.sh
      - name: Try it where none of the libraries is installed
        run: >-
          docker run --rm --volume "$PWD:/source:ro" python:${{ matrix.python }}-slim sh -ec
          'pip install /source/dist/*.whl; python -c "import radiance_oracle";
          radiance-diff golden verify --dir /source/golden/data; radiance-diff run --cases 10'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}-${{ matrix.python }}
          path: dist/*.whl

  release:
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
