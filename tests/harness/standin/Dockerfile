# The stand-in as an engine image. BASE needs only python3; the build context is this folder.
ARG BASE
FROM ${BASE}
COPY . /opt/standin
RUN python3 -m compileall -q /opt/standin
ENV PATH=/opt/standin/bin:$PATH PYTHONPATH=/opt/standin/modules
# As in vLLM's image: a launcher that does not set the entry point has its command appended to this.
ENTRYPOINT ["vllm", "serve"]
