# LMCache for ROCm, which vLLM's images lack, at the versions that InferenceX installs. The wheel on the
# package index is for CUDA, so this one is named by its release page. Never built on a real vLLM image.
ARG BASE
FROM ${BASE}
ARG LMCACHE=0.5.3
RUN python3 -m pip install --no-cache-dir --no-deps \
        sortedcontainers==2.4.0 opentelemetry-exporter-prometheus==0.61b0 cupy-rocm-7-0==14.1.1 \
    && python3 -m pip install --no-cache-dir --no-deps --no-index "lmcache==${LMCACHE}" \
        --find-links "https://github.com/LMCache/LMCache/releases/expanded_assets/v${LMCACHE}-rocm"
