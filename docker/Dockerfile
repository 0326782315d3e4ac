# Two images that serve the repository mounted at /models:
#   gpu (the default)  NVIDIA's Triton image, plus the backend and the CLI
#   cpu                Debian, with Triton from NVIDIA's wheel
# To pack a dist/ that `make dist licenses` has built, and compile nothing, add --build-context dist=dist.
ARG TRITON_RELEASE=26.08
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3
ARG DEBIAN_IMAGE=docker.io/library/debian:bookworm-slim
# What is linked on Debian 12 runs on glibc 2.34, and so in every Triton image from 24.10 on.
ARG RUST_IMAGE=docker.io/library/rust:1.95-slim-bookworm

FROM ${RUST_IMAGE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3-venv
WORKDIR /src
COPY Makefile ./
COPY tools/requirements tools/requirements
RUN make toolchain
COPY . .
RUN make dist licenses

FROM scratch AS dist
COPY --from=build /src/dist /

FROM ${DEBIAN_IMAGE} AS triton-wheel
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
COPY tools/requirements/triton.txt /
RUN pip install --no-deps --target /wheel --requirement /triton.txt \
 && mkdir -p /triton/share/licenses/triton \
 && mv /wheel/pytriton/tritonserver/bin /wheel/pytriton/tritonserver/caches /triton \
 && mv /wheel/nvidia_pytriton.libs /triton/lib \
 && find /wheel/*.dist-info -name 'LICENSE*' -exec cp {} /triton/share/licenses/triton \;

FROM ${DEBIAN_IMAGE} AS cpu
# For repositories in the cloud. Triton's curl was built on Ubuntu, and looks for them where Debian puts them.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists/*
COPY --from=triton-wheel /triton /opt/tritonserver
COPY --from=dist / /opt/tritonserver
COPY --chmod=755 docker/healthcheck /usr/local/bin/
RUN install -d /models
ENV PATH=/opt/tritonserver/bin:${PATH} RUSTOPS_HOST=0.0.0.0 ORT_DISABLE_TELEMETRY=1
USER 1000:1000
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=5m CMD ["healthcheck"]
CMD ["rustops", "serve", "/models"]

FROM ${TRITON_IMAGE} AS gpu
# No ONNX Runtime is copied: the backend uses the stock backend's, which has CUDA and TensorRT.
COPY --from=dist /backends/rustops/libtriton_rustops.so /opt/tritonserver/backends/rustops/
COPY --from=dist /bin /opt/tritonserver/bin
COPY --from=dist /lib /opt/tritonserver/lib
COPY --from=dist /share /opt/tritonserver/share
COPY --chmod=755 docker/healthcheck /usr/local/bin/
RUN install -d /models
ENV PATH=/opt/tritonserver/bin:${PATH} RUSTOPS_HOST=0.0.0.0 ORT_DISABLE_TELEMETRY=1
USER 1000:1000
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=5m CMD ["healthcheck"]
CMD ["rustops", "serve", "/models"]
