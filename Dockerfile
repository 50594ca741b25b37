# docker build --tag oddflow:cpu .
# docker build --tag oddflow:cuda --target cuda .
ARG PYTHON=python:3.11-slim-bookworm
ARG TORCH=torch==2.13.0
# Older ones tie a compiled kernel to its source file's time stamp, which image layers round.
ARG NUMBA="numba>=0.68"

FROM ${PYTHON} AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM ${PYTHON} AS base
# curl is for the health check, and libpcap compiles --filter.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl libpcap0.8 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 oddflow \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home oddflow \
    && install -d -o oddflow -g oddflow -m 0700 /var/lib/oddflow \
    && install -d /opt/kernels \
    && python -m venv --upgrade-deps /opt/oddflow
COPY --chmod=0755 deploy/docker/oddflow deploy/docker/oddflow-tap /usr/local/bin/
ENV HOME=/tmp \
    PIP_NO_CACHE_DIR=1 \
    ODDFLOW_HOST=0.0.0.0 \
    ODDFLOW_STATE=/var/lib/oddflow
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD curl -fsS --noproxy '*' "http://$ODDFLOW_HOST:${ODDFLOW_METRICS_PORT:-${ODDFLOW_PORT:-8000}}/readyz"
ENTRYPOINT ["oddflow"]
CMD ["serve"]

FROM base AS installed
ARG TORCH
ARG NUMBA
RUN /opt/oddflow/bin/pip install "$TORCH" --index-url https://download.pytorch.org/whl/cpu \
    || /opt/oddflow/bin/pip install "$TORCH"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    /opt/oddflow/bin/pip install "$(ls /wheel/*.whl)[cpu]" "$NUMBA"

# For the build machine's own CPU, and for any with AVX-512 or AVX2, as far as it can run those.
FROM installed AS kernels
COPY samples/normal.pcap.gz /normal.pcap.gz
RUN oddflow compile /normal.pcap.gz \
    && for level in $(ld.so --help | grep '(supported' | grep -o 'x86-64-v[34]'); do \
        NUMBA_CPU_NAME=$level NUMBA_CPU_FEATURES= oddflow compile /normal.pcap.gz || exit; \
    done

# PyTorch's wheels bring CUDA, and the container runtime brings the driver.
FROM base AS cuda
ARG TORCH
ARG NUMBA
# Triton compiles the GPU's kernels at start, and their launcher with a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN /opt/oddflow/bin/pip install "$TORCH"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    /opt/oddflow/bin/pip install "$(ls /wheel/*.whl)[gpu]" "$NUMBA"
COPY --from=kernels /tmp/kernels /opt/kernels
# Some Kubernetes device plugins mount the driver in that folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM installed AS cpu
COPY --from=kernels /tmp/kernels /opt/kernels
USER 10001:10001
