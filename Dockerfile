FROM python:3.13-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY bq_lineage bq_lineage
# The virtual environment omits pip, because nothing is installed at run time.
RUN python -m venv --without-pip /opt/bq-lineage
RUN python -m pip --python /opt/bq-lineage/bin/python install --no-cache-dir -c constraints.txt ".[gcs]"

FROM python:3.13-slim
RUN useradd --uid 10001 --create-home lineage
COPY --from=build /opt/bq-lineage /opt/bq-lineage
ENV PATH=/opt/bq-lineage/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/lineage
# The exec form starts no shell, so the process receives Cloud Run's SIGTERM directly.
ENTRYPOINT ["bq-lineage"]
CMD ["--help"]
