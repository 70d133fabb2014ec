# From the repository's root:
#   docker build --file docker/Dockerfile --target core --tag packtrain .
#   docker build --file docker/Dockerfile --tag packtrain-runpod .

# BASE can be any Debian or Ubuntu image with Python 3.15 and its headers. torch's wheels include the CUDA libraries.
ARG BASE=docker.io/library/python:3.15-slim-trixie

FROM ${BASE} AS core
ARG EXTRAS=deepspeed,export,mistral,torchao,trackers
# The NVIDIA container runtime reads these to mount the driver. Some hosts mount it under /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
# Triton and DeepSpeed's optimizer offload compile against Python.h at run time.
# Without ibverbs-providers, NCCL finds no InfiniBand or RoCE device and uses TCP between nodes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ ibverbs-providers procps \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -c 'import sys; sys.version_info[:2] == (3, 15) or sys.exit("error: python3 in BASE must be 3.15.")' \
    && echo '#include <Python.h>' \
    | gcc -x c -fsyntax-only -I "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')" -
ENV PATH=/opt/packtrain/bin:${PATH}
COPY constraints.txt /opt/constraints.txt
RUN python3 -m venv /opt/packtrain && pip install --no-cache-dir --constraint /opt/constraints.txt torch
COPY pyproject.toml README.md /tmp/packtrain/
COPY src /tmp/packtrain/src
COPY examples /tmp/packtrain/examples
COPY deepspeed_configs /tmp/packtrain/deepspeed_configs
RUN DS_ACCELERATOR=cpu pip install --no-cache-dir --constraint /opt/constraints.txt "/tmp/packtrain[${EXTRAS}]" \
    && rm -rf /tmp/packtrain \
    && packtrain --help
COPY docker/entrypoint.sh /opt/entrypoint.sh
# Shells from docker exec bypass the entrypoint, so this is also set here. It determines the model cache's location.
ENV XDG_CACHE_HOME=/workspace/.cache
WORKDIR /workspace
ENTRYPOINT ["/opt/entrypoint.sh"]

FROM core AS runpod
# Host keys are generated per volume, so that the image does not share them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-server rsync tmux \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && pip install --no-cache-dir --constraint /opt/constraints.txt jupyterlab
EXPOSE 22 8888
