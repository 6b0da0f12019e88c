# For CPUs. docs/deploying.md says how to run it.
FROM python:3.12-bookworm AS build
RUN python -m venv /opt/foveal
ENV PATH=/opt/foveal/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install "torch<3" --index-url https://download.pytorch.org/whl/cpu
COPY . /source
RUN pip install /source

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home foveal && install -d -o foveal /models
COPY --from=build /opt/foveal /opt/foveal
ENV PATH=/opt/foveal/bin:$PATH HF_HOME=/models
USER 1000
EXPOSE 8000
ENTRYPOINT ["foveal"]
CMD ["serve", "HuggingFaceTB/SmolVLM-256M-Instruct", "--host", "0.0.0.0", "--require-api-key"]
