# This image is untested: it has never been built. See docs/hosts.md. To build and run it:
#   docker build -t kvbaton:0.7.0 .
#   docker run --gpus all --shm-size 1g -p 8000:8000 -e KVBATON_API_KEY kvbaton:0.7.0 \
#     cluster up deploy/2p1d-gpu.yaml --set router.host=0.0.0.0
FROM python:3.12-slim-bookworm

# The image keeps the compiler, because Triton builds its launcher at run time.
# Mooncake needs the libraries, and older releases of KubeRay probe with wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ ibverbs-providers libcurl4 libibverbs1 libnuma1 wget \
    && rm -rf /var/lib/apt/lists/*

# A package index to take torch from, for a build other than the default CUDA one.
ARG TORCH_INDEX=
# Mooncake's build follows torch's, unless this names an extra.
ARG EXTRA=
COPY . /tmp/source
RUN options="--no-cache-dir --constraint /tmp/source/constraints.txt" \
    && pip install $options --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install $options /tmp/source "ray[default]" \
    && python /tmp/source/scripts/install_extras.py --assume-driver ${EXTRA:+--extra "$EXTRA"} $options \
    && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 kvbaton
USER kvbaton
WORKDIR /home/kvbaton
COPY --chown=kvbaton deploy deploy
# When KubeRay starts Ray from this image, this file and this variable stop Ray from querying cloud
# metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
CMD ["cluster", "up", "deploy/2p1d.yaml", "--set", "router.host=0.0.0.0"]
