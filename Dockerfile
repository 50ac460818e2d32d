# This image is untested: it has never been built. See docs/hosts.md. To build and run it:
#   docker build -t kvbaton .
#   docker run --gpus all --shm-size 1g -p 8000:8000 -e KVBATON_API_KEY kvbaton \
#     cluster up deploy/2p1d-gpu.yaml --set router.host=0.0.0.0
FROM python:3.12-slim-bookworm

# The image keeps the compiler, because Triton builds its launcher at run time.
# KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 wget \
    && rm -rf /var/lib/apt/lists/*

# For RDMA between GPUs, build with EXTRA=mooncake.
ARG EXTRA=mooncake-cpu
COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[$EXTRA]" "ray[default]" \
    && rm -rf /tmp/source

RUN useradd --create-home kvbaton
USER kvbaton
WORKDIR /home/kvbaton
COPY --chown=kvbaton deploy deploy
# When KubeRay starts Ray from this image, this file and this variable stop Ray from querying cloud
# metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
CMD ["cluster", "up", "deploy/2p1d.yaml", "--set", "router.host=0.0.0.0"]
