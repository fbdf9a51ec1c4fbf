# How a pull request to ATOM is tested: an aiter wheel and an ATOM checkout, on one of ATOM's images.
# Inputs: `aiter`, the wheel; `atom`, the checkout. Never built on a real ATOM image.
ARG BASE
FROM ${BASE}
COPY aiter/ /opt/overlay/aiter/
RUN python3 -m pip install --no-cache-dir --no-deps --force-reinstall /opt/overlay/aiter/*.whl
COPY atom/ /opt/overlay/atom/
# The copy has no .git to take a version from; the commit is in the results.
RUN SETUPTOOLS_SCM_PRETEND_VERSION=0 \
    python3 -m pip install --no-cache-dir --no-deps --force-reinstall --editable /opt/overlay/atom
# Out of any source tree that the base image has, which would be imported first.
WORKDIR /tmp
