# SGLang on CPU, for the cell smollm2-sglang and servegate's own tests. PyPI's wheel serves unchanged, with
# plain PyTorch in place of its compiled kernels.
#
# Base: Debian with CA certificates. Input `micromamba`: that program's binary.
ARG BASE
FROM ${BASE}
COPY micromamba/ /usr/local/bin/
ENV PATH=/opt/sglang/bin:$PATH

# The wheel asks for CUDA packages, so what it needs on CPU is listed here. Its three processes each
# import all of this at every start, hence the byte code.
RUN micromamba create -q -y -r /tmp/mamba -p /opt/sglang -c conda-forge \
        python=3.11 pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*' \
    && pip install -q --no-cache-dir uv \
    && export UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON=/opt/sglang/bin/python \
    && uv pip install -q --no-deps sglang==1.0.1 \
    && uv pip install -q torch==2.13.0 \
        aiohttp==3.14.5 anthropic==2.25.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 compressed-tensors==0.18.0 \
        dill==0.4.1 distro==1.9.0 easydict==1.15 einops==0.8.2 fastapi==0.168.4 gguf==0.19.0 \
        interegular==0.3.3 ipython==9.19.1 jsonschema==4.26.0 llguidance==1.9.1 meteorjson==3.13.0 \
        msgspec==0.23.0 nvidia-ml-py==13.620.70 openai==2.8.0 openai-harmony==0.0.4 \
        partial-json-parser==0.2.1.1.post7 prometheus-client==0.27.0 protobuf==7.37.1 psutil==7.2.2 \
        py-spy==0.4.4 pybase64==1.5.3 pydantic==2.14.4 python-dateutil==4.0.0 python-multipart==0.0.37 \
        pyzmq==27.3.0 requests==2.34.2 scipy==1.17.1 sentencepiece==0.2.1 setproctitle==1.3.8 \
        soundfile==0.13.1 tiktoken==0.14.0 tokenizers==0.23.2 transformers==5.19.0 triton==3.9.0 \
        uvicorn==0.58.0 uvloop==0.24.0 watchfiles==1.3.0 xgrammar==0.2.9 xxhash==4.1.0 zstandard==0.26.0 \
    && rm -rf /tmp/* /opt/sglang/include

# SGLang imports from sgl_kernel as it loads, and on CPU calls nothing of it.
RUN printf '%s\n' \
        'def __getattr__(name):' \
        '    if name.startswith("__"):' \
        '        raise AttributeError(name)' \
        '    def missing(*args, **kwargs):' \
        '        raise NotImplementedError(f"sgl_kernel.{name} is not built in this image")' \
        '    return missing' \
        > /opt/sglang/lib/python3.11/site-packages/sgl_kernel.py

# For prefill and decode: the router, and Mooncake, which loads the verbs library even where it uses TCP.
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && UV_NO_CACHE=1 uv pip install -q --python /opt/sglang/bin/python --no-deps \
        sglang-router==0.3.2 orjson==3.13.0 mooncake-transfer-engine-non-cuda==0.3.13.post1
