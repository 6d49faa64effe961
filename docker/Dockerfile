# Build from the top of the checkout: docker build -f docker/Dockerfile -t nextwatch .
FROM python:3.14-slim AS build
RUN pip install --no-cache-dir uv && python -m venv /opt/nextwatch
COPY . /source
RUN uv pip install --no-cache --compile-bytecode --python /opt/nextwatch/bin/python --torch-backend cpu /source

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 nextwatch && install -d -o nextwatch /data
COPY --from=build /opt/nextwatch /opt/nextwatch
ENV PATH=/opt/nextwatch/bin:$PATH
# The demo compiles the hot loops into the install, so that a container need not, whatever its user.
RUN nextwatch demo > /dev/null
USER 10001
WORKDIR /data
ENTRYPOINT ["nextwatch"]
CMD ["--help"]
