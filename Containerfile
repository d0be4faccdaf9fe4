# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Builds a container image with Ferry installed. The build context is an unpacked bundle:
#
#   docker build --file Containerfile --tag ferry build/ferry-0.1.0-x86_64
#
# `ferry run` needs nothing from the base image. CI services and --package need the image's shell.
FROM docker.io/library/debian:trixie-slim
COPY . /usr/local/
# This fails the build if the context is not a bundle.
RUN ["ferry", "--version"]
WORKDIR /work
