# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
# The GitHub action with which another project's workflow installs a released bundle of Ferry.
name: Set up Ferry
description: Downloads a bundle of Ferry, checks it, and puts ferry on the PATH

inputs:
  url:
    description: The URL of ferry-VERSION-x86_64.tar.zst
    required: true
  sha256:
    description: The archive's SHA-256, as 64 hexadecimal digits
    required: true

runs:
  using: composite
  steps:
    # The inputs go through the environment, so that the shell never reads them as code.
    - name: Download and unpack the bundle
      shell: bash
      env:
        BUNDLE_URL: ${{ inputs.url }}
        BUNDLE_SHA256: ${{ inputs.sha256 }}
      run: |
        bundle=$(mktemp -d "$RUNNER_TEMP/ferry.XXXXXX")
        "$GITHUB_ACTION_PATH/scripts/fetch-bundle" "$BUNDLE_URL" "$BUNDLE_SHA256" "$bundle"
        echo "$bundle/bin" >>"$GITHUB_PATH"

    # GitHub's runners reserve /dev/kvm for a group that the job's user is not in. A self-hosted
    # runner outlasts the job, so it is left as its owner has set it up.
    - name: Open /dev/kvm to the job
      if: runner.environment == 'github-hosted'
      shell: bash
      run: |
        if ! "$GITHUB_ACTION_PATH/scripts/open-kvm"; then
          echo "::notice::Cannot open /dev/kvm, so Ferry will emulate the guests' CPUs"
        fi
