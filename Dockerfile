# docker build -t lorakit .
# docker run --rm -it -v "$PWD:/data" -v lorakit-cache:/cache lorakit fit my-text.txt
#
# On Linux, add --user "$(id -u)" so that the adapter is yours, and --gpus all for an NVIDIA GPU.
FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY lorakit /src/lorakit
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && useradd --create-home lorakit \
    && install -d -m 1777 /cache /data

ENV HF_HOME=/cache/huggingface LORAKIT_CACHE=/cache/lorakit USER=lorakit
USER lorakit
WORKDIR /data
ENTRYPOINT ["lorakit"]
CMD ["--help"]
