# A CPU image:  docker build -t rotdet .
# A CUDA image: docker build -t rotdet --build-arg BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04 .
# Then:         docker run --rm --shm-size 2g -v "$PWD:/workspace" --user "$(id -u)" rotdet
ARG BASE=ubuntu:24.04
FROM ${BASE}
ENV UV_PYTHON_INSTALL_DIR=/opt/python

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ git make python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN cd /src && scripts/create-venv.sh python3 "$(cat .python-version)" /opt/rotdet \
    && /opt/rotdet/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src
ENV PATH=/opt/rotdet/bin:$PATH HOME=/home/rotdet USER=rotdet

# HOME is writable by any --user. ray_bootstrap_config.yaml stops a Ray head from probing cloud metadata addresses.
RUN useradd --uid 10001 rotdet \
    && install -d -o rotdet /workspace \
    && install -d -m 1777 /home/rotdet \
    && echo '{}' > /home/rotdet/ray_bootstrap_config.yaml \
    && echo 'export PATH=/opt/rotdet/bin:$PATH' > /etc/profile.d/rotdet.sh
USER 10001
WORKDIR /workspace
CMD ["sh", "-c", "test -e params.yaml || rotdet init . ; exec dvc repro"]
