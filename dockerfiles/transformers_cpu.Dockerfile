# `transformers serve` on CPU, for the smoke cell. Base: any image with python3 and its venv module.
ARG BASE
FROM ${BASE}
ARG TRANSFORMERS
ENV PATH=/opt/transformers/bin:$PATH
RUN python3 -m venv /opt/transformers \
    && pip install -q --no-cache-dir uv \
    && uv pip install -q --no-cache --python /opt/transformers/bin/python "transformers[serving]==${TRANSFORMERS}"
