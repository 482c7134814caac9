# docker build -t lorakit .                      (for an NVIDIA GPU: --target cuda, and run with --gpus all)
# docker run --rm -it -v "$PWD:/data" -v lorakit-cache:/cache lorakit fit my-text.txt
#
# For a GTX 9, a GTX 10, a V100 or a driver before 580, also add --build-arg CUDA=cu126.
# On Linux, add --user "$(id -u):$(id -g)" so that the adapter is yours.
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 HF_HOME=/cache/huggingface LORAKIT_CACHE=/cache/lorakit
# torch asks for the user's name, and one given with --user has none.
ENV USER=lorakit
RUN useradd --create-home --uid 1000 lorakit && install -d -m 1777 /cache /data
COPY constraints.txt /src/
VOLUME ["/data", "/cache"]
WORKDIR /data
ENTRYPOINT ["lorakit"]
CMD ["--help"]

# torch brings its own CUDA libraries, so the host needs only the driver. They come with the second command.
FROM base AS cuda
ARG CUDA=cu130
ARG TORCH_INDEX=https://download.pytorch.org/whl/$CUDA
RUN pip install --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --constraint /src/constraints.txt torch
COPY . /src/
RUN pip install --constraint /src/constraints.txt "/src[gguf]"
USER 1000

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY . /src/
RUN pip install --constraint /src/constraints.txt "/src[gguf]"
USER 1000
