# One image for every pod: the operator, the gateway, both kinds of worker, and Redis.
#
#   docker build -t kvferry:0.1.0 .                                                         NVIDIA GPUs and CPUs
#   docker build -t kvferry:0.1.0 --build-arg TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu .    CPUs only
#   The same with the address of PyTorch's ROCm index                                       AMD GPUs and CPUs

# Debian or Ubuntu, with a python3 of 3.11 or later in its package list.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE}

# Triton builds its launcher with a C compiler when a worker starts.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev libgomp1 python3-dev python3-venv redis-server tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --create-home --skel /dev/null kvferry \
    && python3 -m venv /opt/kvferry
ENV PATH=/opt/kvferry/bin:$PATH PIP_NO_CACHE_DIR=1

# Dependencies get layers of their own, so that a change to the source rebuilds only the last.
WORKDIR /opt/kvferry/source
COPY constraints.txt pyproject.toml ./
# A GPU build of torch brings a Triton of its own, which for ROCm is only on that index and goes by another name. It is
# for torch.compile, which kvferry does not use, and gives way to the one that the kernels were checked with.
ARG TORCH_INDEX_URL=
RUN pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$(grep '^torch==' constraints.txt)" \
    && python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        >requirements.txt \
    && grep -v '^triton==' constraints.txt >any-triton.txt \
    && pip install --constraint any-triton.txt --requirement requirements.txt \
    && pip uninstall --yes triton triton-rocm \
    && pip install --constraint constraints.txt --no-deps triton

# RDMA. NIXL brings UCX and NVIDIA's driver; these add the drivers' configuration, EFA's library and ibv_devinfo.
# The copy of setpriv lets a user other than root lock memory, and does nothing in a container that was not granted
# IPC_LOCK. No other program in the image can gain a privilege.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ibverbs-providers ibverbs-utils libcap2-bin \
    && rm -rf /var/lib/apt/lists/* \
    && cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock \
    && find /usr -xdev -type f -perm /6000 -exec chmod a-s {} +

COPY . .
RUN pip install --no-deps .

# Everything that is written at run time goes under /cache. USER is for libraries that look up a UID that has no name.
ENV HOME=/cache HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/triton \
    USER=kvferry PYTHONUNBUFFERED=1
WORKDIR /cache
USER 10001:10001
EXPOSE 8000
# As process 1, Python would ignore SIGTERM while it loads a model.
ENTRYPOINT ["tini", "--", "kvferry"]
