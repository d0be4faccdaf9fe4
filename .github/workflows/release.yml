# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# For each version tag, builds and tests the bundle, and publishes it as a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag names this version
        run: |
          version=$(scripts/version)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but Ferry's version is $version"
            exit 1
          fi
      # The tests make namespaces, which Ubuntu allows only to root.
      - run: sudo make bundle
      - run: sudo make test
      - uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: build/ferry-*-x86_64.tar.zst*
          compression-level: 0
          if-no-files-found: error

  # Only this job can write to the repository, and it runs none of the project's code.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: bundle
      - name: Publish the bundle and its checksum
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check ferry-*.sha256
          gh release create "$GITHUB_REF_NAME" ferry-*.tar.zst ferry-*.sha256 \
            --verify-tag --title "Ferry ${GITHUB_REF_NAME#v}" --notes "SHA-256: $(cat ferry-*.sha256)"
