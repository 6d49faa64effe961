# Build from the top of the checkout: docker build -f docker/Dockerfile -t nextwatch .

# Any image with Python 3.14 and pip.
ARG BASE=python:3.14-slim
FROM $BASE
# The build of torch, as uv's --torch-backend names it: cpu, cu130 and so on. Leave it empty for pip's own choice.
ARG TORCH=cpu

COPY . /tmp/source
RUN pip install --no-cache-dir --target /tmp/uv uv \
    && /tmp/uv/bin/uv pip install --system --no-cache --compile-bytecode ${TORCH:+--torch-backend $TORCH} \
        '/tmp/source[cloud,protobuf]' \
    && rm -r /tmp/uv /tmp/source

# The demo leaves compiled code in the install, which any user can load on the same kind of processor.
RUN nextwatch demo > /dev/null && install -d -m 1777 /data

# A container may have any user id and a read-only root. Caches then go to /tmp, which must be writable.
ENV HOME=/tmp
USER 10001
WORKDIR /data
ENTRYPOINT ["nextwatch"]
CMD ["--help"]
